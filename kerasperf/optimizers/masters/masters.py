"""The float32 copy of a 16-bit weight, which keeps the updates that are too small for that."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
from keras import ops
from keras.optimizers import Optimizer

from kerasperf import backend
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute.replicas import spec_of
from kerasperf.optimizers import internals
from kerasperf.optimizers.masters.averages import let_averages_be_swapped, move_averages
from kerasperf.optimizers.masters.stand_ins import standing_in
from kerasperf.runtime.precision import NARROW


def is_narrow(variable: Variable) -> bool:
    return spec_of(variable)[1] in NARROW


def update_dtype(weight: Variable) -> str:
    """That in which its gradient is summed and applied."""
    return "float32" if is_narrow(weight) else spec_of(weight)[1]


def add_master(optimizer: Optimizer, weight: Variable) -> Variable:
    """It starts as zeros, and so is stale until an update has run `refresh`."""
    let_averages_be_swapped()
    master = optimizer.add_variable(spec_of(weight)[0], "zeros", "float32", name=own_name(weight))
    master.constraint = weight.constraint
    internals.take_path(master, weight)
    return master


def own_name(weight: Variable) -> str:
    """Its name, in a form that another Keras variable can have."""
    return weight.name.rpartition("/")[2].partition(":")[0]


@contextlib.contextmanager
def float32_slots(inner: Optimizer, weights: Sequence[Variable]) -> Iterator[None]:
    """For the time in which `inner` is built. One that is built already has its slots widened."""
    narrow = list(filter(is_narrow, weights))
    with internals.as_float32(narrow):
        yield
    for variable in inner.variables if narrow else ():
        widen(variable)


def widen(variable: Variable) -> None:
    """Makes a 16-bit Keras variable float32, with the same value."""
    if isinstance(variable, keras.Variable) and is_narrow(variable):
        with backend.tensors.untraced():
            internals.refill(variable, variable.numpy().astype("float32"))


def refresh(master: Variable, weight: Tensor) -> None:
    """Takes each value of `weight` that is not the master's own, rounded.

    Something else has assigned those: a load, a callback or the user. It need tell nobody.
    """
    own = backend.tensors.value_of(master)
    is_current = backend.tensors.same_bits(ops.cast(own, spec_of(weight)[1]), weight)
    master.assign(ops.where(is_current, own, ops.cast(weight, "float32")))


def apply_to_masters(
    inner: Optimizer,
    gradients: Sequence[Tensor],
    weights: Sequence[Variable],
    masters: Sequence[Variable | None],
) -> None:
    """`inner.apply`. A weight that has a master becomes that one's new value, rounded."""
    pairs = [(m, w) for m, w in zip(masters, weights, strict=True) if m is not None]
    for master, weight in pairs:
        refresh(master, backend.tensors.value_of(weight))
    with standing_in(inner, pairs):
        inner.apply(
            gradients, [w if m is None else m for m, w in zip(masters, weights, strict=True)]
        )
    for master, weight in pairs:
        weight.assign(ops.cast(backend.tensors.value_of(master), spec_of(weight)[1]))
    move_averages(inner, weights)
