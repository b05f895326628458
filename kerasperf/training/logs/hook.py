"""Around the step, in Python: what needs the batch's shape, other batches, or the workers' rows."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend.adapter import OUTSIDE_XLA, PHASES, WITHIN_STEP, Adapter, is_stock
from kerasperf.backend.interface.steps import (
    Batch,
    Logs,
    Phase,
    filler,
    is_filler,
    rows_in,
    turns_of,
)
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job
from kerasperf.optimizers.binding import micro_batches_of
from kerasperf.optimizers.distributed import counters_of
from kerasperf.training.logs.losses import Row
from kerasperf.training.logs.merging import LATER, Merging, flat
from kerasperf.training.logs.metrics import as_tensor
from kerasperf.training.logs.replay import Window, replay
from kerasperf.training.logs.spoiled import is_sound, is_spoiled, leave_out_spoiled
from kerasperf.training.logs.validation import leave_out_of_validation

Run = Callable[[Iterator[Batch]], Logs]


def log_whole_batches(model: keras.Model) -> None:
    """Makes the model's logs and metrics those of each update's whole batch."""
    adapter = Adapter.of(model)
    hooks: dict[tuple[Phase, object], _Hook] = {}  # by the job's layout too, for `kp.alone()`

    def call(method: Callable[..., Any], phase: Phase, *given: Any, **named: Any) -> Any:
        if (phase, job.layout()) not in hooks:
            hooks[phase, job.layout()] = _Hook(model, phase)
        return method(hooks[phase, job.layout()], *given, **named)

    def reset(run: Callable[[], None]) -> None:
        for hook in hooks.values():
            hook.reset()
        run()

    adapter.wrap("reset_metrics", log_whole_batches, reset)
    for phase in PHASES:
        adapter.wrap(f"make_{phase}_function", _Hook, functools.partial(call, _Hook.make, phase))
        for method, place in ((_Hook.reported, WITHIN_STEP), (_Hook.merged, OUTSIDE_XLA)):
            adapter.wrap_step(method, functools.partial(call, method, phase), phase, place)
    leave_out_spoiled(model)
    leave_out_of_validation(model)


class _Hook:
    def __init__(self, model: keras.Model, phase: Phase) -> None:
        self._model, self._phase = model, phase
        self._merging = Merging(model, phase)
        self._window: list[Row] | None = None  # the losses of the open window, in this epoch
        self._of_metrics: dict[int, Window] = {}
        self._correct = backend.tensors.traced(self._corrected)
        self._logs: Logs = {}
        self._steps = 0  # since the metrics were reset
        self._is_in_job = job.workers() > 1
        self._accumulates = self._is_merged = False

    def make(self, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._accumulates = micro_batches_of(self._model, self._phase) > 1
        self._is_merged = self._is_in_job or self._accumulates
        if any(given[:1]) or named.get("force"):  # the open window may have been dropped
            self._window, self._of_metrics = None, {}
        made = run(*given, **named)
        if self._is_merged or self._model.steps_per_execution == 1:
            Adapter.of(self._model).add_hook(self, self._call, self._phase)
        return made

    def reset(self) -> None:
        self._window, self._of_metrics, self._logs, self._steps = None, {}, {}, 0

    def reported(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        return self._merging.reported(run, batch) if self._is_merged else run(batch)

    def merged(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        return self._merging.merged(run, batch) if self._is_merged else run(batch)

    def _call(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        model, merging = self._model, self._merging
        batches = backend.steps.take(model, iterator)
        if not batches:
            raise StopIteration
        if self._is_in_job:
            batches = [
                batch if is_filler(batch) or rows_in(batch) else as_filler(batch)
                for batch in batches
            ]
        else:
            batches = [batch for batch in batches if rows_in(batch) or is_filler(batch)]
        while batches:
            # A call of several steps gives only the last one's logs.
            is_wanted = merging.calls or (self._accumulates and merging.losses)
            count = 1 if self._is_merged and (is_wanted or not merging.is_traced) else len(batches)
            self._logs = run(backend.steps.feed(model, batches[:count]))
            self._steps += count
            if self._is_merged and LATER in self._logs:
                self._logs = self._finish(dict(self._logs), batches[0])
            batches = batches[count:]
        return self._logs

    def _finish(self, logs: Logs, batch: Batch) -> Logs:
        later, merging, adapter = logs.pop(LATER), self._merging, Adapter.of(self._model)
        if self._accumulates and later["losses"]:
            logs.update(self._correct_for_window(later["losses"]))
        if merging.calls and self._phase == "train" and is_spoiled(logs, self._model):
            self._of_metrics = self._of_metrics if int(self._position()) else {}
        elif merging.calls:
            adapter.sync()
            parts = later.get("turns") or [(rows_in(batch), later["tensors"])]
            replay(merging.calls, parts, self._of_metrics, f"{self._phase}.rows")
            if self._of_metrics and not int(self._position()):
                self._of_metrics = {}
            if is_stock(self._model, f"{self._phase}_step"):
                results = flat(self._model.get_metrics_result())
                return {key: as_tensor(result) for key, result in results.items()}
            logs.update(merging.results())
        return logs

    def _correct_for_window(self, rows: list[Row]) -> Logs:
        adapter, trackers = Adapter.of(self._model), self._merging.losses.trackers()
        totals = [tracker.total for tracker in trackers]
        counts = adapter.read([tracker.count for tracker in trackers])
        window = self._window or keras.tree.map_structure(ops.zeros_like, rows)
        self._window, new, means = self._correct(
            window, rows, adapter.read(totals), counts, self._position()
        )
        adapter.write(totals, new)
        found = {id(tracker): mean for tracker, mean in zip(trackers, means, strict=True)}
        sources = self._merging.sources.items()
        return {key: found[id(metric)] for key, (metric, _) in sources if id(metric) in found}

    def _position(self) -> Tensor:
        """0 unless the update's window is open."""
        if self._phase == "test":
            return ops.convert_to_tensor(self._steps % micro_batches_of(self._model, "test"))
        counters = counters_of(self._model.optimizer)[0].positions()
        return functools.reduce(ops.add, Adapter.of(self._model).read(counters))

    def _corrected(
        self,
        window: list[Row],
        rows: list[Row],
        totals: list[Tensor],
        counts: list[Tensor],
        position: Tensor,
    ) -> tuple[list[Row], list[Tensor], list[Tensor]]:
        """The window with this micro-batch, or empty if that has closed it; totals; and means.

        A micro-batch whose losses are not finite joins nothing, and makes its own means NaN.
        """
        table, counts_in = self._merging.losses, is_sound(keras.tree.flatten(rows))
        rows = keras.tree.map_structure(lambda value: ops.where(counts_in, value, 0.0), rows)
        grown = keras.tree.map_structure(ops.add, window, table.of_whole(rows))
        changes = zip(totals, table.corrections(grown), strict=True)
        totals = [total + ops.cast(change, total.dtype) for total, change in changes]
        keep = functools.partial(ops.where, position > 0, x2=0.0)
        window = keras.tree.map_structure(keep, table.of_whole(grown))
        means = map(ops.divide_no_nan, totals, counts)
        return window, totals, [ops.where(counts_in, mean, np.nan) for mean in means]


def as_filler(batch: Batch) -> Batch:
    """Many operations fail on no rows. Its values do not matter."""

    def filled(leaf: Any) -> Any:
        if leaf is None:
            return None
        values = np.asarray(leaf)
        shape = [max(size, 1) for size in values.shape]
        return (
            np.full(shape, b"", object) if values.dtype == object else np.zeros(shape, values.dtype)
        )

    first = next(iter(turns_of(batch).values()))
    return first if is_filler(first) else filler(keras.tree.map_structure(filled, first))
