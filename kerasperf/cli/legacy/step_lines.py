"""Measures single steps for the old scripts' lines."""

import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from kerasperf.backend.adapter import Adapter
from kerasperf.cli.legacy.lines import Lines, Losses
from kerasperf.distribute import job
from kerasperf.runs.forward_only import ForwardOnly

Logs = dict[str, Any]


class StepLines(keras.callbacks.Callback):
    """Gives `lines` each step's time, and the losses of the steps that it shows.

    Every worker needs one. Keras logs the mean loss of the epoch so far, from which a step's own
    cannot be recovered: the float32 sum is too coarse, and one NaN stays in it. So the sum is set
    aside while a shown step runs.
    """

    def __init__(self, lines: Lines) -> None:
        super().__init__()
        self._lines = lines

    def set_model(self, model: Any) -> None:
        """An evaluation comes after `fit` and gets no callbacks, so this hook stays."""
        super().set_model(model)
        self._trained = model  # on JAX, each use of `self.model` copies all state
        model.make_test_function()
        Adapter.of(model).add_hook(self, self._measure_evaluation, "test")

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._steps_run = 0
        self._lines.begin()
        Adapter.of(self.model).add_hook(self, self._measure)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._step = self._epoch * self.params["steps"] + batch

    def on_train_end(self, logs: Logs | None = None) -> None:
        Adapter.of(self.model).remove_hook(self)

    def _measure(self, run: Callable[..., Logs], *arguments: Any) -> Logs:
        lines, model = self._lines, self._trained
        self._steps_run += 1
        if self._steps_run <= lines.display.warmup_steps:
            return run(*arguments)
        is_shown = lines.shows(self._step)
        has_losses = is_shown and not isinstance(model, ForwardOnly)
        if has_losses:
            Adapter.of(model).sync()
            l2_loss, earlier = self._l2_loss(), self._sums()
            rate = float(keras.ops.convert_to_numpy(model.optimizer.learning_rate))
            self._trained.metrics[0].reset_state()
        logs = _timed(lines.seconds, run, *arguments)
        if is_shown:
            losses = Losses(float(logs["loss"]), l2_loss, rate) if has_losses else None
            lines.show(self._epoch, self._step, losses)
        if has_losses:
            logs["loss"] = self._mean_with(earlier)
        return logs

    def _measure_evaluation(self, run: Callable[..., Logs], *arguments: Any) -> Logs:
        return _timed(self._lines.evaluation_seconds, run, *arguments)

    def _sums(self) -> list[float]:
        """The total and the count behind Keras's mean loss."""
        return [float(variable.numpy()) for variable in self._trained.metrics[0].variables]

    def _mean_with(self, earlier: list[float]) -> Any:
        """Puts the earlier steps back, and returns the job's mean loss as Keras would have."""
        Adapter.of(self._trained).sync()
        for variable, value in zip(self._trained.metrics[0].variables, earlier, strict=True):
            variable.assign_add(value)
        total, count = np.sum(job.engine().gather_objects(self._sums(), "mean loss"), axis=0)
        return keras.ops.convert_to_tensor(total / count, "float32")

    def _l2_loss(self) -> float:
        """The term that the old scripts add to the loss. kerasperf's optimizer applies it."""
        if not self._lines.display.weight_decay:
            return 0.0
        decayed = [w for w in self._trained.trainable_weights if w.name not in ("gamma", "beta")]
        wide = (weight.numpy().astype("float32", copy=False) for weight in decayed)
        total = sum(np.vdot(values, values) / 2 for values in wide)
        return self._lines.display.weight_decay * float(total)


def _timed(seconds: list[float], run: Callable[..., Logs], *arguments: Any) -> Logs:
    start = time.perf_counter()
    logs = run(*arguments)
    np.asarray(keras.tree.flatten(logs)[0])  # waits for the device
    seconds.append(time.perf_counter() - start)
    return logs
