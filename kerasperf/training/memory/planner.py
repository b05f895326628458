"""Looks at each batch before its step, and has all workers take the plan under which it fits."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.memory import Sizes
from kerasperf.backend.interface.steps import Batch, Logs, is_filler, turns_of
from kerasperf.distribute import job
from kerasperf.distribute.agreement import poll
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.memory import Budget, describe_bytes
from kerasperf.runtime.notices import notice
from kerasperf.training.logs.hook import as_filler
from kerasperf.training.memory import pieces
from kerasperf.training.memory.plan import Follower, Plan
from kerasperf.training.memory.room import measure
from kerasperf.training.memory.search import Refusal, Search

Run = Callable[[Iterator[Batch]], Logs]
_KEY = "memory_plan"


def plan_memory(model: keras.Model, budget: Budget) -> None:
    """Its hook must lie around that of the logs, and within that of the optimizer."""
    is_traced = not model.run_eagerly and (model.jit_compile or not backend.setup.NEEDS_XLA)
    if isinstance(budget, int) and not is_traced:
        raise InputError(
            "`memory_budget` needs a traced step. Leave out run_eagerly=True, and on JAX "
            "jit_compile=False."
        )
    if budget is not None and is_traced:
        _Planner(model, budget).install()


def plan_of(model: keras.Model) -> dict[str, Any] | None:
    """What has been chosen, for a run's record. None without a budget."""
    kept = Adapter.of(model).kept.get(_KEY)
    return kept[0]()["chosen"] if kept else None


class _Planner:
    def __init__(self, model: keras.Model, budget: Budget) -> None:
        self._model, self._budget, self._follower = model, budget, Follower(model)
        self._search = Search(model, budget, self._follower)
        self._seen: set[Sizes] = set()  # of the calls that fit
        self._elements = 1  # of the iterator, in a call
        self._is_first, self._is_idle, self._polls = True, False, False

    def install(self) -> None:
        adapter = Adapter.of(self._model)
        adapter.wrap("make_train_function", self, self._make)
        adapter.wrap("make_test_function", self, self._make_test)
        for method in ("fit", "train_on_batch"):
            adapter.wrap(method, self, self._begin)
        adapter.keep(_KEY, self._stored, self._resume)

    def _make(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        made = run(*given, **named)
        if not self._is_first:  # layers may have moved to float32
            self._seen.clear()
            self._search.start_anew()
        self._elements = self._model.steps_per_execution if backend.measuring.READS_IN_GRAPH else 1
        Adapter.of(self._model).add_hook(self, self._call)
        return made

    def _make_test(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        made = run(*given, **named)
        if Adapter.of(self._model).test_pieces > 1:
            Adapter.of(self._model).add_hook(self, self._test_call, "test")
        return made

    def _test_call(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        """Where a batch had to be split, its outputs alone may be too large."""
        if not (batches := backend.steps.take(self._model, iterator)):
            raise StopIteration
        for batch in batches:
            logs = self._in_pieces(run, batch, Adapter.of(self._model).test_pieces)
        return logs

    def _in_pieces(self, run: Run, batch: Batch, count: int) -> Logs:
        for piece in pieces.cut_turns(batch, count):
            logs = run(backend.steps.feed(self._model, [piece]))
        return logs

    def _begin(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._is_first, self._is_idle = True, False
        with self._follower.training():
            return run(*given, **named)

    def _call(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        if self._is_idle:
            return run(iterator)
        elements = list(itertools.islice(iterator, self._elements))
        if not elements:
            raise StopIteration
        model, sizes = self._model, backend.memory.sizes_of(elements)
        is_seen = sizes in self._seen and not self._is_first
        if self._polls or not is_seen:
            run = self._fit(backend.steps.take(model, iter(elements)), is_seen=is_seen) or run
            self._seen.add(sizes)
        if (count := self._follower.plan.pieces) == 1:
            return run(iter(elements))
        for batch in backend.steps.take(model, iter(elements)):
            logs = self._in_pieces(run, batch, count)
        return logs

    def _fit(self, batches: list[Batch], *, is_seen: bool) -> Run | None:
        """Tightens the plan until they fit. If it has changed, returns the hook's new `run`."""
        is_together = job.size() > 1 and (self._is_first or self._polls)
        batches = [own for batch in batches for own in turns_of(batch).values()]
        if job.workers() > 1:
            batches = [b if is_filler(b) or pieces.rows_of(b) else as_filler(b) for b in batches]
        before = self._follower.plan
        while True:
            found = None if is_seen else self._next_plan(batches, is_together)
            found = _agreed(found) if is_together else found
            if found is None:
                break
            if isinstance(found, Refusal):
                self._follow(dataclasses.replace(before, shards=self._follower.plan.shards))
                raise InputError(found.message)
            self._follow(found)
            is_seen = False
        if self._is_first:
            self._choose_watch()
        if self._follower.plan == before:
            return None
        self._announce(is_together)
        return self._model.train_function.within(self)

    def _next_plan(self, batches: list[Batch], is_together: bool) -> Plan | Refusal | None:
        options = {"is_first": self._is_first, "is_alone": job.size() > 1 and not is_together}
        found = (self._search.next_plan(b, **options) for b in batches if pieces.rows_of(b))
        return next(filter(None, found), None)

    def _follow(self, plan: Plan, fitting: Sizes = ()) -> None:
        if plan != self._follower.plan:
            self._follower.follow(plan)
            self._search.start_anew(fitting)

    def _choose_watch(self) -> None:
        """A look at each batch costs microseconds, and a poll of the workers more."""
        is_near = self._search.is_near or self._follower.plan != Plan()
        is_near = any(poll("memory is near", is_near)) if job.size() > 1 else is_near
        is_asked, may_grow = self._budget != "auto", not pieces.has_fixed_shapes(self._model)
        is_watched = is_near + is_asked + may_grow >= 2
        self._polls = is_watched and job.size() > 1
        self._is_idle = not (is_near or is_watched or (may_grow and self._elements == 1))
        self._is_first = False

    def _announce(self, is_together: bool) -> None:
        follower, room = self._follower, self._search.room
        if is_together:
            follower.blocks = max(poll("recomputed blocks", follower.blocks))
        if room is not None and (means := follower.describe()):
            line = f"to fit into {describe_bytes(room.budget)}, the step {means}."
            notice(line, every_rank=not is_together)

    def _stored(self) -> dict[str, Any]:
        follower, room = self._follower, self._search.room
        chosen = {
            "budget_bytes": int(room.budget) if room and math.isfinite(room.budget) else None,
            "recomputed_blocks": follower.blocks,
            "shard_optimizer": follower.is_sharded(),
            "micro_batches": follower.plan.pieces,
        }
        return {"plan": dataclasses.asdict(follower.plan), "chosen": chosen}

    def _resume(self, stored: dict[str, Any]) -> None:
        """What else is in memory differs a little from run to run, and must not change the plan."""
        plan, was = Plan.from_json(stored["plan"]), stored["chosen"]["budget_bytes"]
        is_as_large = measure(self._model, self._budget, exactly=False).budget >= (was or 0)
        self._follow(plan, plan.sizes if is_as_large else ())
        self._follower.blocks = stored["chosen"]["recomputed_blocks"]


def _agreed(own: Plan | Refusal | None) -> Plan | Refusal | None:
    """The plan that meets the needs of all workers."""
    if not any(poll("memory plan", own is not None)):
        return None
    offer = dataclasses.asdict(own) if isinstance(own, Plan) else own and own.message
    offers = job.engine().gather_objects(offer, "memory plans")
    for rank, refused in enumerate(offers):
        if isinstance(refused, str):
            return Refusal(f"Rank {rank}: {refused}")
    plans = [Plan.from_json(offer) for offer in offers if offer]
    tightest = max(
        plans, key=lambda plan: (plan.pieces, plan.shards, -(plan.allowance or math.inf))
    )
    return dataclasses.replace(tightest, shards=any(plan.shards for plan in plans))
