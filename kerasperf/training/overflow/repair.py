"""Around each step of `fit`: repairs a model that keeps overflowing, or says why it cannot."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals, promotion
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.optimizers.distributed import counters_of, distributed_in, driver_of
from kerasperf.optimizers.update import scalers
from kerasperf.runtime.errors import NonFiniteGradientsError
from kerasperf.runtime.notices import notice
from kerasperf.training.logs import spoiled
from kerasperf.training.overflow.diagnosis import (
    Diagnosis,
    Numbered,
    diagnose,
    is_widespread,
    some_rows,
)
from kerasperf.training.overflow.probe import seeds_of
from kerasperf.training.overflow.report import listed
from kerasperf.training.overflow.skips import FIRST_LOOK, Skips
from kerasperf.training.overflow.stillness import Stillness

Run = Callable[[Iterator[Batch]], Logs]
_MOST_KEPT = 8  # batches
_TO_MOVE = 3  # updates, within which every weight should
_FEW_CALLS = 2  # an epoch of so many would end before there were grounds


def watch_overflow(model: keras.Model, on_overflow: str) -> None:
    """Installs the repair on a compiled model, after its optimizers have been bound."""
    watch, adapter = _Watch(model, promotes=on_overflow == "promote"), Adapter.of(model)
    adapter.wrap("fit", _Watch, watch.fit)
    adapter.wrap("evaluate", _Watch, watch.evaluate)
    adapter.wrap("make_train_function", _Watch, watch.make)
    adapter.wrap(internals.EPOCH_LOGS, _Watch, watch.end_epoch)
    adapter.keep("overflow", watch.get_state, watch.set_state)


class _Watch:
    """Is attached to the model, and hands each `fit` to a `_Fit`."""

    def __init__(self, model: keras.Model, *, promotes: bool) -> None:
        self._model, self._promotes = model, promotes
        self._fit: _Fit | None = None
        self._stored: list[promotion.Place] | None = None  # of a checkpoint that is being restored

    def fit(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        fit = _Fit(self._model, promotes=self._promotes)
        history = self._within(fit, functools.partial(run, *given, **named))
        if fit.error is not None:
            raise fit.error
        return history

    def evaluate(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        return self._within(None, functools.partial(run, *given, **named))

    def make(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        made = run(*given, **named)
        Adapter.of(self._model).add_hook(_Watch, self._call)
        return made

    def end_epoch(self, run: Callable[[Logs], Logs], logs: Logs) -> Logs:
        return run(logs) if self._fit is None else self._fit.end_epoch(run(logs))

    def get_state(self) -> dict[str, Any]:
        batch = 0 if self._fit is None else self._fit.batch
        return {"promoted": promotion.places_of(self._model), "batch": batch}

    def set_state(self, state: dict[str, Any]) -> None:
        """A step follows whose effects are thrown away. It may be what builds the layers."""
        self._stored = state["promoted"]
        if self._fit is not None:
            self._fit.batch = state["batch"]
        if all(layer.built for layer in internals.layers_of(self._model)):
            self._restore()

    def _restore(self) -> None:
        promotion.promote(self._model, promotion.parts_at(self._model, self._stored or ()))

    def _within(self, fit: "_Fit | None", run: Callable[[], Any]) -> Any:
        outer, self._fit = self._fit, fit
        try:
            return run()
        finally:
            self._fit = outer

    def _call(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        if self._stored is None:
            return run(iterator) if self._fit is None else self._fit.call(run, iterator)
        logs = run(iterator)
        Adapter.of(self._model).sync()
        self._restore()
        self._stored = None
        return logs


class _Fit:
    """Attributes:
    batch: The number in the epoch of the next one.
    error: One that came while no batch was at hand, and waits for the next call.
    """

    def __init__(self, model: keras.Model, *, promotes: bool) -> None:
        self._model, self._promotes = model, promotes
        self._optimizers = distributed_in(model)
        self._may_run_again = len(self._optimizers) == 1  # another may have applied the batch
        self._micro_batches = max((o.accumulation_steps for o in self._optimizers), default=1)
        states = [counters_of(optimizer)[0] for optimizer in self._optimizers]
        self._skips = Skips(model, states, self._micro_batches)
        self._width, self._is_in_job = model.steps_per_execution, job.workers() > 1
        most = min(self._micro_batches * self._width, _MOST_KEPT)
        self._kept: collections.deque[Numbered] = collections.deque(maxlen=most)
        self._spoiled: list[Numbered] = []  # the latest that was seen to be
        self._seeds: list[tuple[Variable, Tensor]] = []  # from before the call, if it is checked
        self._epoch_steps: int | None = None
        self._stillness: Stillness | None = None
        self._has_told = self._is_still = False
        self.batch = self._calm_until = 0
        self.error: NonFiniteGradientsError | None = None

    def call(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        skips = self._skips
        if skips.steps >= self._calm_until:
            logs = self._call_with_care(run, iterator)
            is_calm = self._width == 1 and not (self._is_still or skips.is_alert)
            self._calm_until = skips.calm_until if is_calm else 0
            return logs
        # Nearly all steps of a healthy run come here, so this does no more than it must.
        self._kept.clear()
        self._kept.append((self.batch, batch := next(iterator)))
        self.batch += 1
        try:
            logs = run(iter((batch,)))
        except NonFiniteGradientsError as error:
            self._calm_until, self._seeds = 0, []
            return self._after_error(run, error, 1)
        skips.passed(1, logs)
        return logs

    def _call_with_care(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        skips, is_first = self._skips, self.batch == 0
        if self._is_still and self._kept:
            self._look_into_stillness()
        is_alert = skips.is_alert
        checks = (is_alert and not skips.is_resting) or not skips.steps or self.error is not None
        checks = checks or (is_first and self._lasts(FIRST_LOOK) and self._may_promote)
        if not is_alert:
            self._kept.clear()
            self._spoiled = []
        # Reading several batches ahead would take them out of the backend's own loop.
        takes = self._width == 1 or self._is_in_job or is_alert
        steps = self._width
        if takes or (not skips.steps and self._lasts(self._width) and self._may_promote):
            batches = backend.steps.take(self._model, iterator)
            if not (steps := len(batches)):
                raise StopIteration
            self._kept.extend(enumerate(batches, self.batch))
            iterator = self._feed(batches)
        self.batch += steps
        self._seeds = []
        if checks:
            skips.catch_up()
            # A job's first step is what gives each worker seeds of its own.
            if steps == 1 and self._may_promote and (skips.steps or not self._is_in_job):
                self._note_seeds()
        try:
            logs = run(iterator)
        except NonFiniteGradientsError as error:
            return self._after_error(run, error, steps)
        if not checks:
            if skips.passed(steps, logs):
                self._ask_if_still()
            return logs
        if not skips.steps and self._may_promote:
            self._stillness = Stillness(self._model)
        waiting, self.error = self.error, None
        if not skips.checked(steps, logs):
            return logs
        if waiting is not None:
            return self._after_error(run, waiting, 0)
        return self._after_skip(run, logs, is_first)

    def end_epoch(self, logs: Logs) -> Logs:
        """The host waits for the device here anyway. A repair now is in time for validation."""
        skips = self._skips
        skips.catch_up()
        logs = spoiled.of_epoch(self._model, logs, skips.latest)
        if (
            skips.has_grounds
            and self._kept
            and skips.latest
            and spoiled.is_spoiled(skips.latest[-1], self._model)
        ):
            self._try_repair([self._kept[-1]], is_run_again=False)
        self._ask_if_still()
        skips.latest.clear()
        self._epoch_steps, self.batch, self._calm_until = self.batch, 0, 0
        return logs

    @functools.cached_property
    def _may_promote(self) -> bool:
        return self._promotes and bool(self._optimizers and promotion.narrow_parts(self._model))

    def _lasts(self, most: int) -> bool:
        """Whether an epoch is known to have no more steps than that."""
        planned = getattr(getattr(self._model, "history", None), "params", None) or {}
        # A worker's own plan may differ from the others'.
        steps = self._epoch_steps or (None if self._is_in_job else planned.get("steps"))
        return steps is not None and steps <= most

    def _feed(self, batches: list[Batch]) -> Iterator[Batch]:
        return iter(batches) if self._width == 1 else backend.steps.feed(self._model, batches)

    def _note_seeds(self) -> None:
        seeds = seeds_of(self._model)
        values = map(backend.tensors.snapshot, Adapter.of(self._model).read(seeds))
        self._seeds = list(zip(seeds, values, strict=True))

    def _ask_if_still(self) -> None:
        """Once, at a time when the host reads anyway."""
        if self._stillness is None or self._skips.applied < _TO_MOVE:
            return
        self._is_still, self._stillness = self._stillness.has_still_weight(), None
        if self._is_still and self._kept:
            self._look_into_stillness()
        elif self._is_still:
            self._skips.be_alert(1)

    def _look_into_stillness(self) -> None:
        self._is_still = False
        Adapter.of(self._model).sync()
        number, batch = self._kept[-1]
        found = diagnose(self._model, [(number, some_rows(self._model, batch))])
        if found.cure:
            self._repair(found, is_run_again=False)

    def _after_skip(self, run: Run, logs: Logs, is_first: bool) -> Logs:
        if not self._kept:
            return logs
        is_spoiled, last = spoiled.is_spoiled(logs, self._model), self._kept[-1]
        if is_spoiled:
            self._spoiled = [last]
        is_due = self._skips.has_grounds
        if is_spoiled and is_first and self._may_promote and not (is_due or self._skips.is_resting):
            Adapter.of(self._model).sync()
            is_due = self._lasts(_FEW_CALLS * self._width) or is_widespread(self._model, last[1])
        batches = [last] if is_spoiled else list(reversed(self._kept))
        if is_due and self._try_repair(batches, is_run_again=is_spoiled) and is_spoiled:
            return self._run_again(run) if self._may_run_again else logs
        return logs

    def _after_error(self, run: Run, error: NonFiniteGradientsError, steps: int) -> Logs:
        self._skips.steps += steps
        if not self._kept:
            self.error = error
            self._skips.be_alert(1)
            return self._spoiled_logs()
        found = self._diagnose([*self._spoiled, *reversed(self._kept)])
        if found.cure and self._promotes:
            self._repair(found, is_run_again=True)
            return self._run_again(run) if self._may_run_again else self._spoiled_logs()
        if found.cure:
            names = listed(promotion.names_of(found.cure) or [self._model.name])
            found.cause = (
                f'{found.fault} Give {names} dtype="float32", or let fit do that with '
                'on_overflow="promote".'
            )
        if not found.cause:
            raise error
        raise error.because(found.cause.strip()) from None

    def _spoiled_logs(self) -> Logs:
        return dict.fromkeys(self._skips.latest[-1] if self._skips.latest else ["loss"], math.nan)

    def _diagnose(self, batches: Sequence[Numbered]) -> Diagnosis:
        Adapter.of(self._model).sync()
        return diagnose(self._model, list({id(one): one for one in batches}.values()))

    def _try_repair(self, batches: Sequence[Numbered], *, is_run_again: bool) -> bool:
        if not self._promotes:
            self._skips.rest()
            return False
        found = self._diagnose(batches)
        if found.cure:
            self._repair(found, is_run_again=is_run_again)
            return True
        if found.cause and not self._has_told:
            notice(f"updates keep being skipped. {found.cause}")
            self._has_told = True
        self._skips.rest()
        return False

    def _repair(self, found: Diagnosis, *, is_run_again: bool) -> None:
        """The weights are the last good ones. An open window holds gradients that are not."""
        promotion.promote(self._model, found.cure)
        for one in self._optimizers:
            state, _ = counters_of(one)
            rule = scalers.create(
                one.loss_scale, one.min_loss_scale, one.max_loss_scale, one.initial_scale
            )
            state.scale.assign(max(min(found.scale, rule.initial), rule.floor))
            state.scaler_memory.assign(ops.zeros(state.scaler_memory.shape))
            if is_run_again and self._may_run_again and int(state.steps):  # the batch counts once
                state.steps.assign_sub(1)
                state.skipped.assign_sub(min(int(state.skipped), not int(state.micro_steps)))
            state.skipped_in_a_row.assign(0)
            driver_of(one).resume(keep_window=False)
        self._skips.forget()
        names = listed(promotion.names_of(found.cure) or [self._model.name])
        notice(f"moved {names} to float32, as 16 bits were too few. {found.fault}".strip())

    def _run_again(self, run: Run) -> Logs:
        """So that even an epoch of one batch has a loss. It draws what the failed step drew."""
        for seed, value in self._seeds:
            seed.assign(value)
        logs = run(self._feed([self._kept[-1][1]]))
        self._skips.latest.append(logs)
        return logs
