"""Layers for which it matters that a batch is cut up, or that one has gone wrong."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import replaced, wrap_class
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.optimizers.batch.part import Part, worker


def synchronized_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    return [
        layer
        for layer in internals.layers_of(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized
    ]


def _create(
    run: Callable[..., None], norm: Any, *given: Any, synchronized: bool = False, **named: Any
) -> None:
    """Keras refuses `synchronized=True` on JAX, where it could not do it."""
    run(norm, *given, **named)
    norm.synchronized |= synchronized


def _own_moments(run: Callable[..., Any], norm: Any, *given: Any) -> Any:
    """Outside a step there is only the batch at hand."""
    with replaced(norm, synchronized=False):
        return run(norm, *given)


if not backend.steps.SYNCHRONIZES_NORMS:
    wrap_class(keras.layers.BatchNormalization, "__init__", _create)
    wrap_class(keras.layers.BatchNormalization, internals.MOMENTS, _own_moments)


@contextlib.contextmanager
def synchronizing(model: keras.Model, part: Part) -> Iterator[None]:
    """Within this, `BatchNormalization(synchronized=True)` sees the batches of all workers."""
    with contextlib.ExitStack() as stack:
        for norm in synchronized_norms(model):
            moments = {internals.MOMENTS: functools.partial(_moments, norm, part)}
            stack.enter_context(replaced(norm, **moments))
        yield


@contextlib.contextmanager
def with_moving_moments(model: keras.Layer) -> Iterator[None]:
    """Within this, no batch norm makes one example's output depend on the others."""
    with contextlib.ExitStack() as stack:
        for norm in internals.layers_of(model):
            if isinstance(norm, keras.layers.BatchNormalization):
                moving = {internals.MOMENTS: lambda *_, n=norm: (n.moving_mean, n.moving_variance)}
                stack.enter_context(replaced(norm, **moving))
        yield


def _moments(
    norm: keras.layers.BatchNormalization, part: Part, inputs: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    rank = len(inputs.shape)
    axes = [axis for axis in range(rank) if axis != norm.axis % rank]
    is_real = ops.ones_like(inputs, "bool")
    if mask is not None:
        is_real = ops.logical_and(is_real, ops.cast(ops.expand_dims(mask, -1), "bool"))
    count = ops.sum(ops.cast(is_real, inputs.dtype), axes, keepdims=True)
    mean = ops.sum(ops.where(is_real, inputs, 0), axes, keepdims=True) / ops.maximum(count, 1)
    squares = ops.sum(ops.square(ops.where(is_real, inputs - mean, 0)), axes)
    table = ops.stack([ops.reshape(count, [-1]), ops.reshape(mean, [-1]), squares])[:, None]
    if job.workers() > 1:
        # A row for each worker, since sums of squares would lose a small variance to rounding.
        is_own = ops.equal(ops.arange(job.workers()), worker(table))[:, None]
        table = part.total(ops.where(is_own, table, 0))
    counts, means, squares = ops.unstack(table)
    count = ops.maximum(ops.sum(counts, 0), 1)
    mean = ops.sum(counts * means, 0) / count
    return mean, ops.sum(squares + counts * ops.square(means - mean), 0) / count


def recurrent_states(model: keras.Model) -> list[Variable]:
    """Those that stateful layers carry from one batch to the next."""
    layers = [layer for layer in internals.layers_of(model) if isinstance(layer, keras.layers.RNN)]
    return [s for s in keras.tree.flatten([layer.states for layer in layers]) if s is not None]


@contextlib.contextmanager
def guarding_states(model: keras.Model, part: Part) -> Iterator[None]:
    """Puts a recurrent layer's state back after a filler, and wherever it is no longer finite."""
    before = [(state, backend.tensors.value_of(state)) for state in recurrent_states(model)]
    yield
    for state, old in before:
        new = old if part.is_filler else backend.tensors.value_of(state)
        state.assign(ops.where(ops.isfinite(new), new, ops.where(ops.isfinite(old), old, 0)))
