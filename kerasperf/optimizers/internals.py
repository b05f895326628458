"""The private names of Keras by which shards and masters go under an optimizer's own code.

An optimizer stays built for the model's weights, so its variables keep their order and their
names. Only their shapes and types change. The tests of both fail when a name moves.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras.optimizers import Optimizer

from kerasperf import backend
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.tensors import Variable

TAKES_AVERAGES = "_overwrite_model_variables_with_average_value"
# The methods of `SwapEMAWeights` for TensorFlow, which need one type, and those for any backend.
SWAPS = {
    "_tf_swap_variables": "_backend_swap_variables",
    "_tf_finalize_ema_values": "_backend_finalize_ema_values",
}
# The methods of an optimizer that see one weight at a time.
BY_WEIGHT = ("build", "update_step", "_apply_weight_decay")


def refill(variable: Variable, value: np.ndarray) -> None:
    """Gives it a value of another shape or type. A step that is traced already has the old."""
    variable._shape, variable._dtype = value.shape, value.dtype.name
    with backend.tensors.untraced():
        variable._initialize(keras.ops.convert_to_tensor(value))


def own_value(variable: Variable) -> Any:
    """Whatever scope is open. None while it is away in the state of JAX's step."""
    return variable._value


def take_path(stand_in: Variable, weight: Variable) -> None:
    """Some optimizers choose what to do with a weight by its path."""
    stand_in._path = getattr(weight, "path", weight.name)


def unconstrained(weight: Variable) -> contextlib.AbstractContextManager[None]:
    return replaced(weight, _constraint=None)


@contextlib.contextmanager
def as_float32(weights: Sequence[Variable]) -> Iterator[None]:
    """Within this, a slot that is made after one of these is float32."""
    with contextlib.ExitStack() as stack:
        for weight in weights:
            is_keras = isinstance(weight, keras.Variable)
            dtype = "float32" if is_keras else keras.ops.zeros((), "float32").dtype
            stack.enter_context(replaced(weight, _dtype=dtype))
        yield


@contextlib.contextmanager
def taken_for(
    optimizers: Sequence[Optimizer], pairs: Sequence[tuple[Variable, Variable]]
) -> Iterator[None]:
    """Within this they take the first of each pair for the second, which they were built for."""

    def key_of(stock: Callable[[Variable], Any], keys: dict[Any, Any], variable: Variable) -> Any:
        return keys.get(key := stock(variable), key)

    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stock = optimizer._var_key
            keys = {stock(stand_in): stock(weight) for stand_in, weight in pairs}
            stack.enter_context(
                replaced(optimizer, _var_key=functools.partial(key_of, stock, keys))
            )
        yield


def own_attributes(optimizer: Optimizer) -> list[Any]:
    """Their values, but for the lists in which Keras and TensorFlow keep track of the rest."""
    attributes = vars(optimizer).items()
    return [v for name, v in attributes if name != "_variables" and not name.startswith("_self_")]


def key_in(optimizer: Optimizer, weight: Variable) -> Any:
    """What the optimizer knows a weight by."""
    return optimizer._var_key(weight)


def averages_of(optimizer: Optimizer) -> list[Variable]:
    """Its EMA of each weight, if it keeps one."""
    return list(getattr(optimizer, "_model_variables_moving_average", ()))


def common_variables(optimizer: Optimizer) -> list[Variable]:
    """Those that no gradient goes into, so that they stay the same on all workers."""
    found = [optimizer._iterations, optimizer._learning_rate]
    found += [optimizer._u_product] if isinstance(optimizer, keras.optimizers.Nadam) else []
    return [variable for variable in found if isinstance(variable, keras.Variable)]


def step_with_no_weights(optimizer: Optimizer) -> None:
    """Moves the `common_variables` on as an update does."""
    if isinstance(optimizer, keras.optimizers.Nadam):
        optimizer._backend_update_step([], [], optimizer.learning_rate)
    optimizer._iterations.assign_add(1)


def rate_of(optimizer: keras.optimizers.Optimizer) -> object:
    """Its schedule, or else the variable or function that has its rate."""
    return vars(optimizer).get("_learning_rate")
