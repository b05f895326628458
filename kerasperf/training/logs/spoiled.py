"""Keeps a training step whose loss is not finite out of the epoch's loss and metrics.

One such step would make every running mean NaN for the rest of the epoch. Its own logs stay as they
came, so a callback that looks at single batches still sees the NaN.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend.adapter import OUTSIDE_XLA, WITHIN_STEP, Adapter, is_stock, wrap_class
from kerasperf.backend.interface.steps import Batch, Logs, Phase
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.runtime.errors import NonFiniteGradientsError

_BEFORE = "kerasperf_before"  # in the logs, from within XLA to outside it
# The variables of metrics, with their values from before the step that is being traced.
_before: contextvars.ContextVar[list[tuple[Variable, Tensor]] | None] = contextvars.ContextVar(
    "before", default=None
)


def leave_out_spoiled(model: keras.Model) -> None:
    """Is called once the wrappers that merge the logs are in place, so that all workers agree."""
    undo, adapter = _Undo(model), Adapter.of(model)
    adapter.wrap_step(_Undo.noting, undo.noting, "train", WITHIN_STEP)
    adapter.wrap_step(_Undo.undoing, undo.undoing, "train", OUTSIDE_XLA)


def losses_in(logs: Logs, model: keras.Model | None = None, phase: Phase = "train") -> list[Any]:
    """The entries that are named as losses, or else all that are real numbers.

    Keras's own step logs the total as "loss". A "log_loss" beside that is only a metric.
    """
    logs = logs if isinstance(logs, dict) else {}
    if "loss" in logs and model is not None and is_stock(model, f"{phase}_step"):
        logs = {"loss": logs["loss"]}
    reals = {name: value for name, value in logs.items() if _is_real(value)}
    return [value for name, value in reals.items() if "loss" in name] or list(reals.values())


def is_sound(losses: Sequence[Tensor]) -> Tensor:
    """Whether all are finite, as a tensor."""
    tests = [ops.isfinite(loss) for loss in losses]
    return functools.reduce(ops.logical_and, [ops.all(t) if len(t.shape) else t for t in tests])


def is_spoiled(logs: Logs, model: keras.Model | None = None, phase: Phase = "train") -> bool:
    """Whether a loss in a step's logs is not finite. This waits for the step."""
    return not all(np.isfinite(loss).all() for loss in losses_in(logs, model, phase))


def of_epoch(model: keras.Model, logs: Logs, latest: Sequence[Logs]) -> Logs:
    """Corrects the `logs` that Keras has for an epoch, whose `latest` steps logged those."""
    if not latest or not is_spoiled(latest[-1], model):
        return logs
    if is_spoiled(logs, model):  # they are the last step's, as for some steps of the user's own
        return next((one for one in reversed(latest) if not is_spoiled(one, model)), logs)
    # If no step has counted, a loss of 0 would pass for the best of all.
    return logs if any(np.any(loss) for loss in losses_in(logs, model)) else latest[-1]


class _Undo:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._variables: list[Variable] = []

    def noting(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        tensors = backend.tensors
        before = [(v, tensors.value_of(v)) for v in self._model.metrics_variables]
        token = _before.set(before)
        try:
            logs = run(batch)
        except NonFiniteGradientsError:  # which only a step that is not traced raises itself
            for variable, value in before:
                variable.assign(value)
            raise
        finally:
            _before.reset(token)
        if not (losses := [loss for loss in losses_in(logs, self._model) if ops.is_tensor(loss)]):
            return logs
        own = set(map(id, self._model.metrics_variables))
        kept = [
            (v, old) for v, old in before if id(v) in own and tensors.belongs_to(old, losses[0])
        ]
        self._variables = [variable for variable, _ in kept]
        return {**logs, _BEFORE: [old for _, old in kept]}

    def undoing(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        logs = run(batch)
        if not (isinstance(logs, dict) and _BEFORE in logs):
            return logs
        logs = dict(logs)
        before = logs.pop(_BEFORE)

        def put_back() -> None:
            for variable, value in zip(self._variables, before, strict=True):
                variable.assign(value)

        backend.tensors.select(is_sound(losses_in(logs, self._model)), lambda: None, put_back)
        return logs


def _is_real(value: Any) -> bool:
    return isinstance(value, float) or "float" in str(getattr(value, "dtype", ""))


def _noted(add: Callable[..., Variable], *given: Any, **named: Any) -> Variable:
    """The first trace makes the metrics. It is used again, when they are no longer 0."""
    variable = add(*given, **named)
    if (before := _before.get()) is not None:
        before.append((variable, backend.tensors.value_of(variable)))
    return variable


wrap_class(keras.metrics.Metric, "add_variable", _noted)
