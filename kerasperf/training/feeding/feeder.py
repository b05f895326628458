"""Attaches the feeding to a model's `fit` and `evaluate`. They still run Keras's loops."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend import epochs as keras_epochs
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.epochs import Epochs, call_of
from kerasperf.backend.interface.steps import Batch, Logs, Phase
from kerasperf.callbacks.checkpoint.callback import before_reading_generator
from kerasperf.distribute import job
from kerasperf.distribute.sharding import parts
from kerasperf.distribute.sharding.fingerprints import gather
from kerasperf.optimizers.batch.layers import recurrent_states
from kerasperf.runtime.errors import JobError
from kerasperf.training.arguments import Arguments
from kerasperf.training.feeding import dividing
from kerasperf.training.feeding.dividing import Plan
from kerasperf.training.feeding.lending import pattern_from
from kerasperf.training.feeding.lockstep import Lockstep


@dataclasses.dataclass
class _Running:
    """A call of `fit` or `evaluate`. `during` closes with the one that owns the data."""

    plan: Plan
    during: contextlib.ExitStack
    validation: Plan


class Feeder:
    """Gives each worker every example of its part once an epoch, on any number of workers."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._running: list[_Running] = []

    def install(self) -> None:
        adapter = Adapter.of(self._model)
        adapter.wrap("fit", Feeder, self._fit)
        adapter.wrap("evaluate", Feeder, self._evaluate)
        adapter.wrap(keras_epochs.BUILD, Feeder, self._build)
        adapter.wrap("make_train_function", Feeder, self._making("train"))
        adapter.wrap("make_test_function", Feeder, self._making("test"))

    def _fit(self, fit: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        plan, validation = Plan(trains=True), Plan(trains=False)
        given = Arguments(keras.Model.fit, arguments, options)
        if isinstance(given.get("x"), types.GeneratorType):
            before_reading_generator(given.callbacks(), given.get("x"))
        if job.workers() > 1:
            data = given.get("validation_data")
            is_split = bool(given.get("validation_split")) and data is None
            is_split, validates = map(all, zip(*gather([is_split, data is not None]), strict=True))
            _prepare(given, plan, is_split=is_split)
            if is_split:
                validation.is_same = plan.is_same
            if validates:
                members = tuple(data) if isinstance(data, list | tuple) else (data,)
                members = dividing.before_keras(members, validation)
                given.set(
                    "validation_data", members if isinstance(data, list | tuple) else members[0]
                )
            arguments = tuple(given.arguments)
        with contextlib.ExitStack() as during, self._run(_Running(plan, during, validation)):
            return fit(*arguments, **options)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with contextlib.ExitStack() as during:
            plan = Plan(trains=False)
            if keras_epochs.is_validating(options) and self._running:
                plan, during = self._running[-1].validation, self._running[-1].during
            elif job.workers() > 1:
                given = Arguments(keras.Model.evaluate, arguments, options)
                _prepare(given, plan)
                arguments = tuple(given.arguments)
            with self._run(_Running(plan, during, plan)):
                return evaluate(*arguments, **options)

    @contextlib.contextmanager
    def _run(self, running: _Running) -> Iterator[None]:
        self._running.append(running)
        try:
            yield
        finally:
            self._running.pop()

    def _build(
        self, build: Callable[..., None], iterator: Any = None, data_batch: Any = None
    ) -> None:
        """Keras has made the iterator, and has not yet used it."""
        if iterator is None or not self._running:
            return build(iterator=iterator, data_batch=data_batch)
        epochs, running = Epochs(iterator), self._running[-1]
        if not epochs.notes.get("is fed"):
            epochs.notes["is fed"] = True
            running.during.callback(epochs.release)
            if running.plan.trains:
                self._note_rows(epochs.peeked_rows, running.plan)
            if job.workers() > 1:
                self._share(epochs, running)
            else:
                epochs.follow_length()
        if job.workers() == 1:
            return build(iterator=iterator)
        refusal = None
        try:
            with parts.reading():
                build(iterator=iterator)
        except ValueError as error:
            if not backend.steps.says_no_data(error):
                raise
            refusal = error
        if any(gather(refusal is not None)):
            pattern = pattern_from(epochs.first_batches())
            if refusal and not pattern:
                raise refusal
            if refusal:
                build(data_batch=pattern[0])

    def _note_rows(self, rows: int | None, plan: Plan) -> None:
        """A resumed script may divide the global batch among the processes by itself."""
        Adapter.of(self._model).first_rows = rows
        if (virtual := job.virtual()) and virtual.rows and not plan.is_dealt:
            others = virtual.for_batch_size(virtual.rows, gather(rows)[0])
            job.set_virtual(others if others.count == job.size() else virtual)

    def _share(self, epochs: Epochs, running: _Running) -> None:
        plan = running.plan
        stream = dividing.divide(epochs, plan, running.during)
        Adapter.of(self._model).batch_specs["train" if plan.trains else "test"] = epochs.specs
        if job.is_virtual() and recurrent_states(self._model):
            raise JobError(
                f"{self._model.name} has a stateful layer, whose state virtual workers cannot "
                f"share. Start {job.virtual_size()} processes, and leave virtual_workers out."
            )
        if plan.is_divided and recurrent_states(self._model):
            raise JobError(
                f"{self._model.name} has a stateful layer, for which each batch continues the one "
                "before, so the batches cannot be dealt out to the workers. Give each worker "
                "sequences of its own, or pass kp.as_shard(data) for each to read them all."
            )

        def check() -> None:
            for one in plan.checks:
                one()

        Lockstep(
            self._model,
            epochs,
            stream or (lambda: dividing.length_of(epochs)),
            is_divided=plan.is_divided and not plan.is_left_whole,
            trains=plan.trains,
            after_epoch=check,
        )

    def _making(self, phase: Phase) -> Callable[..., Any]:
        def make(run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            made = run(*arguments, **options)
            if job.workers() > 1:
                Adapter.of(self._model).add_hook(Feeder, self._step, phase)
            return made

        return make

    def _step(self, run: Callable[[Iterator[Batch]], Logs], iterator: Iterator[Batch]) -> Logs:
        with parts.reading():
            if (call := call_of(iterator)) is None:
                return run(iterator)
            if not (batches := call.complete(backend.steps.take(self._model, iterator))):
                raise StopIteration
            return run(backend.steps.feed(self._model, batches))


def _prepare(given: Arguments, plan: Plan, *, is_split: bool = False) -> None:
    names = ("x", "y", "sample_weight")
    ready = dividing.before_keras(tuple(map(given.get, names)), plan, is_split=is_split)
    for name, value in zip(names, ready, strict=True):
        given.set(name, value)
