"""Keras's moving average of the weights, for an update that has gone through stand-ins.

The average is whole on every worker and is float32, so that callbacks can swap it in on any rank.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers import Optimizer

from kerasperf import backend
from kerasperf.backend.adapter import replaced, wrap_class
from kerasperf.backend.interface.tensors import Variable
from kerasperf.distribute.replicas import spec_of
from kerasperf.optimizers import internals
from kerasperf.optimizers.masters.stand_ins import constrained_late, layers_of_optimizer
from kerasperf.optimizers.saving.internals import trained_by


def averaging_in(optimizer: Optimizer) -> list[Optimizer]:
    """Those that keep an EMA."""
    return [o for o in layers_of_optimizer(optimizer) if o.use_ema and internals.averages_of(o)]


def move_averages(optimizer: Optimizer, updated: Sequence[Variable]) -> None:
    """Is called when these weights have their new values, and the update has been counted."""
    keys = set(map(backend.tensors.key_of, updated))
    for one in averaging_in(optimizer):
        if keys.isdisjoint(map(backend.tensors.key_of, trained_by(one))):
            continue
        count = backend.tensors.value_of(one.iterations)
        for weight, average in zip(trained_by(one), internals.averages_of(one), strict=True):
            value = backend.tensors.value_of(weight)
            kept = ops.cast(ops.not_equal(count, 1), average.dtype) * one.ema_momentum
            moved = kept * average.value + (1 - kept) * ops.cast(value, average.dtype)
            average.assign(moved)
            if every := one.ema_overwrite_frequency:
                is_due = ops.equal(ops.mod(count, every), 0)
                weight.assign(ops.where(is_due, ops.cast(moved, spec_of(weight)[1]), value))
        for weight in constrained_late(one):
            if backend.tensors.key_of(weight) in keys:
                weight.assign(weight.constraint(weight))


@contextlib.contextmanager
def rounding_averages(optimizer: Optimizer) -> Iterator[None]:
    """Within this, it can assign its float32 averages to weights of another type."""

    def take(one: Optimizer, weights: Sequence[Variable]) -> None:
        for weight, average in zip(weights, internals.averages_of(one), strict=True):
            weight.assign(ops.cast(backend.tensors.value_of(average), spec_of(weight)[1]))

    with contextlib.ExitStack() as stack:
        for one in filter(_has_wider_averages, averaging_in(optimizer)):
            methods = {internals.TAKES_AVERAGES: functools.partial(take, one)}
            stack.enter_context(replaced(one, **methods))
        yield


@functools.cache
def let_averages_be_swapped() -> None:
    """On TensorFlow, `SwapEMAWeights` adds a weight and its average, which must be of one type."""

    def swap(other: str, run: Callable[..., Any], callback: Any, optimizer: Optimizer) -> Any:
        if _has_wider_averages(optimizer):
            return getattr(callback, other)(optimizer)
        return run(callback, optimizer)

    for method, other in internals.SWAPS.items():
        wrap_class(keras.callbacks.SwapEMAWeights, method, functools.partial(swap, other))


def _has_wider_averages(optimizer: Optimizer) -> bool:
    pairs = zip(trained_by(optimizer), internals.averages_of(optimizer), strict=False)
    return any(a is not None and spec_of(w)[1] != spec_of(a)[1] for w, a in pairs)
