"""Finds out whether what a model makes of one example depends on the others in its batch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.backend.dataflow import Dataflow
from kerasperf.backend.interface.steps import Batch, without_mark

_PRIMES = (1009, 1013, 1019, 1021, 1031)
_ROUNDING, _ROUNDING_OF_SUM = 1e-4, 1e-3  # of the largest value


class _Seen(NamedTuple):
    """A pass over three rows: the middle one's outputs and losses, and the whole loss."""

    of_row: list[np.ndarray]
    loss: float
    has_drawn: bool


def couples_rows(model: keras.Model, batch: Batch, flow: Dataflow) -> bool:
    """Apart from batch norm. `flow` is the step's trace."""
    Adapter.of(model).sync()
    try:
        return _depends_on_neighbours(model, without_mark(batch)) or _has_pairs(model, batch, flow)
    except Exception:  # it has taken the whole batch, and so needs its rows as they come
        return True
    finally:
        internals.forget_losses(model)


def _has_pairs(model: keras.Model, batch: Batch, flow: Dataflow) -> bool:
    """As a contrastive loss has. On n rows it then makes a tensor of a multiple of n² values."""
    rows = min(_PRIMES, key=lambda prime: sum(size % prime == 0 for size in flow.sizes))
    Adapter.of(model).remake()  # or TensorFlow would trace for any number of rows
    need = backend.memory.need_of(model, batch, rows)
    return need is None or any(size and size % rows**2 == 0 for size in need.flow.sizes)


def _depends_on_neighbours(model: keras.Model, batch: Batch) -> bool:
    """Puts the first row between copies of itself, and between the rows least like it."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    others = [_least_like_first(x), _least_like_first(x if y is None else y)]
    seen = functools.partial(_seen, model, batch)
    alone = seen([0, 0, 0], training := True)
    if _differ(alone, seen([0, 0, 0], training)):  # it draws past Keras's seeds
        alone = seen([0, 0, 0], training := False)
        if _differ(alone, seen([0, 0, 0], training)):
            return False
    if _differ(alone, seen([others[0], 0, others[1]], training)):
        return True
    # A loss that is one number, such as one over a running sum, may show it by the rows' order.
    forth, back = (seen(rows, False) for rows in ([0, 0, others[1]], [others[1], 0, 0]))
    is_same = np.isclose(forth.loss, back.loss, _ROUNDING_OF_SUM, equal_nan=True)
    return not (is_same or forth.has_drawn)


def _least_like_first(tensors: Any) -> int:
    arrays = [np.asarray(leaf) for leaf in keras.tree.flatten(tensors) if hasattr(leaf, "shape")]
    if arrays[0].dtype.kind in "OSU":
        return len(arrays[0]) - 1
    first = arrays[0][0].astype("f4")
    return int(np.argmax([np.abs(row.astype("f4") - first).sum() for row in arrays[0]]))


def _differ(one: _Seen, other: _Seen) -> bool:
    return not all(
        np.allclose(a, b, 0, _ROUNDING * np.abs(a).max(initial=0, where=np.isfinite(a)), True)
        for a, b in zip(one.of_row, other.of_row, strict=True)
    )


def _seen(model: keras.Model, batch: Batch, rows: Sequence[int], training: bool) -> _Seen:
    """It changes no variable, so each pass draws the same."""

    def chosen(leaf: Any) -> Any:
        return ops.convert_to_tensor(np.asarray(leaf)[rows]) if hasattr(leaf, "shape") else None

    def noting(call: Callable[..., Any], *given: Any) -> Any:
        found.append(call(*given))
        return found[-1]

    x, y, weights = keras.utils.unpack_x_y_sample_weight(keras.tree.map_structure(chosen, batch))
    with contextlib.ExitStack() as stack:
        for layer in internals.layers_of(model):
            if isinstance(layer, keras.layers.BatchNormalization):
                call = functools.wraps(layer.call)(functools.partial(_not_training, layer.call))
                stack.enter_context(replaced(layer, call=call))
        for loss, *_ in internals.compiled_losses(model):
            if loss is not None and not hasattr(loss, "batch_weight"):
                stack.enter_context(replaced(loss, call=functools.partial(noting, loss.call)))
        stack.enter_context(backend.steps.eagerly())
        scope = stack.enter_context(keras.StatelessScope(collect_losses=True))
        outputs = model(x, training=training)
        found, has_drawn = keras.tree.flatten(outputs), bool(scope.state_mapping)
        total = float(ops.sum(model.compute_loss(x, y, outputs, weights)))
    of_rows = [one for one in found if tuple(getattr(one, "shape", ()))[:1] == (len(rows),)]
    return _Seen([np.asarray(ops.cast(one[1], "float32")) for one in of_rows], total, has_drawn)


def _not_training(call: Callable[..., Any], *given: Any, **named: Any) -> Any:
    return call(*given, **{**named, "training": False})
