"""Runs a step for each of this process's virtual workers, and lets only their sum count.

Nothing is any worker's own. Its random draws follow from its number and the step's, and all else
is summed within the step. So a checkpoint suits any number of processes as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import derived
from kerasperf.backend.adapter import OUTSIDE_XLA, PHASES, Adapter, is_stock
from kerasperf.backend.interface.steps import Batch, Logs, Phase, filler, rows_in, turns_of
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.distribute.virtual import rounds
from kerasperf.optimizers.distributed import counters_of, distributed_in, driver_of
from kerasperf.optimizers.update.statistics import possible_statistics
from kerasperf.training.logs.hook import as_filler
from kerasperf.training.logs.merging import LATER
from kerasperf.training.logs.metrics import metrics_of
from kerasperf.training.memory.pieces import cut
from kerasperf.training.virtual.draws import Draws

Run = Callable[[Iterator[Batch]], Logs]


def take_turns(model: keras.Model) -> None:
    """Its hook must be the innermost."""
    adapter = Adapter.of(model)
    for phase in PHASES:
        turns = _Turns(model, phase)
        adapter.wrap(f"make_{phase}_function", _Turns, turns.make)
        adapter.wrap("reset_metrics", turns, turns.reset)
        adapter.wrap_step(_Turns, turns.as_one_worker, phase, OUTSIDE_XLA)
        if phase == "train":
            adapter.wrap("train_on_batch", _Turns, turns.on_one_batch)


class _Turns:
    def __init__(self, model: keras.Model, phase: Phase) -> None:
        self._model, self._phase = model, phase
        self._has_run = self._divides_rows = False
        self._steps = 0  # since the metrics were reset
        self._draws = Draws(model, phase)
        self._copied = backend.tensors.traced(lambda values: list(map(ops.copy, values)))

    def make(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        made = run(*given, **named)
        if job.is_virtual():
            self._draws.prepare()
            Adapter.of(self._model).add_hook(self, self._call, self._phase)
        return made

    def reset(self, run: Callable[[], None]) -> None:
        self._steps = 0
        run()

    def on_one_batch(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._divides_rows = True
        try:
            return run(*given, **named)
        finally:
            self._divides_rows = False

    # In the trace

    def as_one_worker(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        if not job.is_virtual():
            return run(batch)
        with self._draws.of_worker(self._index):
            logs = run(batch)
        for number, weight in enumerate(self._own_weights()):
            self._keep_that_of_first(weight, f"{self._phase}.own{number}")
        return logs

    def _index(self, anchor: Tensor) -> Tensor:
        """Tells this worker's batch from every other one of the run."""
        if self._phase == "test":
            step = rounds.step_number(anchor) + 1
        else:
            state = counters_of(distributed_in(self._model)[0])[0]
            step = ops.cast(state.steps, "int32") * state.pieces
            step += ops.cast(state.piece, "int32") if state.pieces > 1 else 0
        return step * job.workers() + rounds.worker(anchor)

    def _own_weights(self) -> list[Variable]:
        """Those that a step of the user's own may write, and that are no statistics."""
        model = self._model
        own = [] if is_stock(model) or self._phase == "test" else derived.own_weights(model)
        return [weight for weight in own if not weight.trainable and weight.dtype != "string"]

    def _keep_that_of_first(self, weight: Variable, name: str) -> None:
        wide = weight.dtype if weight.dtype[-2:] in ("32", "64") else "float32"
        value = ops.cast(backend.tensors.value_of(weight), wide.removeprefix("u"))
        own = ops.where(ops.equal(rounds.worker(value), 0), value, ops.zeros_like(value))
        weight.assign(ops.cast(rounds.total(own, name, is_awaited=False), weight.dtype))

    # Around the step

    def _call(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        if not (batches := backend.steps.take(self._model, iterator)):
            raise StopIteration
        for batch in batches:
            own = self._of_each_worker(batch)
            if not self._has_run:
                self._run_dry(run, own[0])
            logs = self._step(run, own)
            self._steps += 1
        return logs

    def _of_each_worker(self, batch: Batch) -> list[Batch]:
        if self._divides_rows:
            return [cut(batch, job.workers())[worker] for worker in job.own_workers()]
        given = turns_of(batch)
        real = {turn: one for turn, one in given.items() if rows_in(one)}
        count = len(job.own_workers())
        if len(real) == count:
            return [real[turn] for turn in range(count)]
        spare = filler(next(iter(real.values()))) if real else as_filler(batch)
        return [real.get(turn, spare) for turn in range(count)]

    def _step(self, run: Run, batches: list[Batch]) -> Logs:
        undo, put_off = self._mark() if len(batches) > 1 else None, {}
        with rounds.running(rounds.Rounds(self._steps)) as step:
            try:
                for number, turn in enumerate(step.turns()):
                    if undo and number:
                        undo()
                    logs = self._run(run, batches[turn])
                    if LATER in logs:
                        put_off[turn] = rows_in(batches[turn]), logs[LATER]["tensors"]
            except BaseException:
                if undo:
                    undo()
                raise
        if not put_off:
            return logs
        return {**logs, LATER: {**logs[LATER], "turns": [put_off[t] for t in sorted(put_off)]}}

    def _run(self, run: Run, batch: Batch) -> Logs:
        specs = None if self._divides_rows else Adapter.of(self._model).batch_specs[self._phase]
        logs = backend.steps.run_for_any_shape(self._model, self._phase, specs, batch)
        return run(backend.steps.feed(self._model, [batch])) if logs is None else logs

    def _run_dry(self, run: Run, batch: Batch) -> None:
        """The first call creates variables and starts the workers, which cannot be undone."""
        model, adapter = self._model, Adapter.of(self._model)
        undo, layers = self._mark(), len(model.variables)
        known = set(map(id, [*model.metrics_variables, *self._sums()]))
        with rounds.running(rounds.Rounds(is_dry=True)):
            run(backend.steps.feed(model, [batch]))
        undo()
        adapter.sync()
        for metric in metrics_of(model):
            if not known.issuperset(map(id, metric.variables)):
                metric.reset_state()
        for total in self._sums():
            if id(total) not in known:
                total.assign(ops.zeros(total.shape, total.dtype))
        for optimizer in distributed_in(model) if self._phase == "train" else ():
            driver_of(optimizer).workers.start(model)
            driver_of(optimizer).resume(keep_window=True)
        if len(model.variables) > layers:  # the trace has not seen their seeds
            adapter.remake()
        self._has_run = True

    def _mark(self) -> Callable[[], None]:
        """Returns what puts back all that a step may have changed since."""
        adapter, variables = Adapter.of(self._model), self._changing()
        before = self._copy(adapter.read(variables))
        drivers = list(map(driver_of, distributed_in(self._model))) * (self._phase == "train")

        def undo() -> None:
            adapter.write(variables, self._copy(before))
            for driver in drivers:
                driver.remember_statistics()

        return undo

    def _copy(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        """On JAX a step uses up what it is given."""
        return values if backend.steps.ASSIGNS_IN_PLACE else self._copied(list(values))

    def _changing(self) -> list[Variable]:
        model = self._model
        found = [*model.metrics_variables, *possible_statistics(model), *self._own_weights()]
        for optimizer in distributed_in(model) if self._phase == "train" else ():
            state = counters_of(optimizer)[0]
            found += [*state.shared, *state.scratch, *self._sums()]
            if not is_stock(model):  # it may write any weight, and apply before the last round
                found += [w for w in [*model.weights, *optimizer.variables] if w.dtype != "string"]
        if backend.steps.ASSIGNS_IN_PLACE:
            found = list(filter(backend.tensors.has_value, found))
        return list({id(variable): variable for variable in found}.values())

    def _sums(self) -> list[Variable]:
        optimizers = distributed_in(self._model) if self._phase == "train" else ()
        return [total for optimizer in optimizers for total in driver_of(optimizer).window()]
