"""Updates only the rows of a big table that a step has looked up.

That is the whole update where a row with no gradient stays as it is: under SGD without momentum,
Adagrad and LazyAdam. Weight decay, EMA and constraints touch every row, and so rule it out.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras import ops
from keras.optimizers import SGD, Adagrad, Optimizer

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.tensors import Rows, Rule, Tensor, Variable
from kerasperf.backend.stock_optimizers import is_special
from kerasperf.optimizers.lazy_adam import LazyAdam

FEWEST_VALUES = 2**18  # a smaller table is updated whole in less time than its rows take to find


def takes_rows(optimizer: Optimizer, variable: Variable) -> bool:
    """Whether this variable's update can be made from the rows of its gradient."""
    if optimizer.weight_decay or optimizer.use_ema or variable.constraint is not None:
        return False
    if len(variable.shape) < 2 or math.prod(variable.shape) < FEWEST_VALUES:
        return False
    if type(optimizer) is LazyAdam:
        return "update_step" not in vars(optimizer)
    is_idle = type(optimizer) is Adagrad or (type(optimizer) is SGD and not optimizer.momentum)
    return is_idle and not is_special(optimizer)


@contextlib.contextmanager
def globally_clipped(
    optimizer: Optimizer, gradients: Mapping[int, Tensor], squares: Tensor
) -> Iterator[dict[int, Tensor]]:
    """The gradients within `global_clipnorm`, which the optimizer then leaves to us."""
    if limit := optimizer.global_clipnorm:
        factor = limit / ops.maximum(ops.sqrt(squares), limit)
        gradients = {place: g * ops.cast(factor, g.dtype) for place, g in gradients.items()}
    with replaced(optimizer, global_clipnorm=None):
        yield dict(gradients)


def apply_rows(optimizer: Optimizer, variable: Variable, rows: Rows, is_wanted: Tensor) -> None:
    """One step, ahead of the optimizer's own on the other variables.

    It adds zeros unless `is_wanted`. A branch, or a choice between tables, would copy them.
    """
    gradient = _clipped(optimizer, rows.values)
    state, rule = _step_of(optimizer, variable)
    old = [backend.rows.read(part, rows.indices) for part in state]
    axes = tuple(range(1, len(gradient.shape)))
    moves = ops.logical_and(is_wanted, ops.any(ops.not_equal(gradient, 0), axes, keepdims=True))
    for part, before, after in zip(state, old, rule(old, gradient), strict=True):
        backend.rows.add(part, Rows(rows.indices, ops.where(moves, after - before, 0)))


def _clipped(optimizer: Optimizer, values: Tensor) -> Tensor:
    if limit := optimizer.clipnorm:
        return values * (limit / ops.maximum(ops.sqrt(backend.tensors.squared_norm(values)), limit))
    limit = optimizer.clipvalue
    return ops.clip(values, -limit, limit) if limit else values


def _step_of(optimizer: Any, variable: Variable) -> tuple[list[Variable], Rule]:
    if isinstance(optimizer, LazyAdam):
        return optimizer.step_of(variable, optimizer.learning_rate)
    rate = ops.cast(optimizer.learning_rate, keras.backend.standardize_dtype(variable.dtype))

    def adagrad(state: list[Tensor], gradient: Tensor) -> list[Tensor]:
        squares = state[1] + ops.square(gradient)
        return [state[0] - rate * gradient / ops.sqrt(squares + optimizer.epsilon), squares]

    if isinstance(optimizer, Adagrad):
        return [variable, internals.accumulator_of(optimizer, variable)], adagrad
    return [variable], lambda state, gradient: [state[0] - rate * gradient]
