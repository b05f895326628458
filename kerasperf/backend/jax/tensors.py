"""`interface.tensors.Tensors`, for JAX."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import jax
import jax.numpy as jnp
import keras

from kerasperf.backend import internals
from kerasperf.backend.interface.tensors import Action, Function, Rule, Tensor, Variable
from kerasperf.backend.jax import staging
from kerasperf.backend.jax.scopes import Scope, assignments_of
from kerasperf.backend.jax.sparse import are_sparse as are_sparse, rows_looked_up as rows_looked_up
from kerasperf.backend.jax.staging import outside as outside
from kerasperf.backend.jax.whole_batch import (
    of_joined_rows as of_joined_rows,
    reduction_of as reduction_of,
)
from kerasperf.runtime.errors import NonFiniteGradientsError

WIDEST_FLOAT = jax.dtypes.canonicalize_dtype(jnp.float64).name
_WORTH_A_BRANCH = 2**19  # values, by experiments/stock_models.py


def is_tracing() -> bool:
    return staging.is_traced(jax.lax.add(0, 0))


def is_compiling() -> bool:
    return False  # not known before lowering, where `staging` refuses a collective


def in_trace(value: Tensor) -> Tensor:
    return jax.lax.add(value, jnp.zeros_like(value))


def belongs_to(value: Any, other: Tensor) -> bool:
    value = detached(value)
    return not staging.is_traced(value) or value._trace is getattr(other, "_trace", None)


def detached(value: Tensor) -> Tensor:
    while isinstance(value, jax.core.Tracer) and "primal" in dir(type(value)):
        value = value.primal
    return value


def untraced() -> AbstractContextManager[object]:
    return jax.ensure_compile_time_eval() if is_tracing() else contextlib.nullcontext()


def without_assigning() -> AbstractContextManager[object]:
    return Scope()


def as_written(function: Function) -> Function:
    return function


def traced(function: Function, *, xla: bool = False) -> Function:
    return cast(Function, staging.staged(function))


def compiled_alike(function: Function) -> Function:
    return traced(function, xla=True)


def on_host(
    function: Callable[[list[Tensor]], list[Tensor]],
    tensors: list[Tensor],
    like: list[Tensor],
) -> list[Tensor]:
    return outside(lambda given: list(map(jnp.asarray, function(given))), tensors, like)


def spec(shape: tuple[int | None, ...], dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def select(condition: Tensor, then: Action, otherwise: Action) -> None:
    """On a GPU a branch would have the host wait for `condition`.

    On a CPU it saves a copy of the variables, but keeps their gradients from being made side by
    side with the rest of the backward pass.
    """
    if not staging.is_traced(condition):
        (then if condition else otherwise)()
    elif jax.default_backend() == "cpu":
        _choose(condition, _Traced(then), _Traced(otherwise), both_below=_WORTH_A_BRANCH)
    else:
        sides = assignments_of(then), assignments_of(otherwise)
        for key, (variable, _) in (sides[0] | sides[1]).items():
            values = (side[key][1] if key in side else variable.value for side in sides)
            variable.assign(jnp.where(condition, *values))


def branch(condition: Tensor, then: Action, foretold: Callable[[], bool]) -> None:
    if not staging.is_traced(condition):
        if condition:
            then()
        return
    side = _Traced(then)
    if not staging.has_outside(side.trace):
        _choose(condition, side, _Traced(lambda: None))
        return
    before = [variable.value for variable in side.variables.values()]
    after = staging.branch_on_host(foretold, side.trace, before)
    for variable, value in zip(side.variables.values(), after, strict=True):
        variable.assign(value)


class _Traced:
    """An action, as a trace whose results are the new values of `variables`."""

    def __init__(self, action: Action) -> None:
        self.variables: dict[int, Variable] = {}

        def results() -> list[Tensor]:
            assigned = assignments_of(action)
            self.variables.update({key: variable for key, (variable, _) in assigned.items()})
            return staging.distinct([value for _, value in assigned.values()])

        self.trace = jax.make_jaxpr(results)()


def _choose(condition: Tensor, *sides: _Traced, both_below: int = 0) -> None:
    variables = sides[0].variables | sides[1].variables

    def run(side: _Traced) -> list[Tensor]:
        results = jax.core.eval_jaxpr(side.trace.jaxpr, side.trace.consts)
        new = dict(zip(side.variables, results, strict=True))
        return [new.get(key, variable.value) for key, variable in variables.items()]

    has_effects = any(side.trace.effects for side in sides)
    if sum(math.prod(v.shape) for v in variables.values()) < both_below and not has_effects:
        after = [jnp.where(condition, *pair) for pair in zip(*map(run, sides), strict=True)]
    else:
        after = jax.lax.cond(condition, lambda: run(sides[0]), lambda: run(sides[1]))
    for variable, value in zip(variables.values(), after, strict=True):
        variable.assign(value)


def require(condition: Tensor, messages: Sequence[str], choice: Tensor) -> None:
    def fail(place: Tensor) -> None:
        raise NonFiniteGradientsError(messages[int(place)])

    jax.lax.cond(condition, lambda: None, lambda: jax.debug.callback(fail, choice))


def key_of(variable: Variable) -> int:
    return id(variable)


def value_of(variable: Variable) -> Tensor:
    return variable.value


def has_value(variable: Variable) -> bool:
    return not (internals.is_empty(variable) or staging.is_traced(variable.value))


def is_frozen_in_trace(variable: Variable) -> bool:
    return is_tracing() and has_value(variable)


def written_among(variables: Sequence[Variable]) -> list[Variable]:
    return []  # a step hands new values back, and assigns to nothing


def vacant(shape: tuple[int, ...], dtype: str, name: str) -> Variable:
    variable = keras.Variable("zeros", (0,), dtype, trainable=False, name=name)
    variable._shape = shape
    return variable


@contextlib.contextmanager
def lent(variables: Sequence[Variable], values: Sequence[Tensor]) -> Iterator[None]:
    """They are no part of the step's state, so only what else was assigned leaves the scope."""
    with Scope() as scope:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        yield
    keys = set(map(id, variables))
    for key, variable in scope.written.items():
        if key not in keys:
            variable.assign(scope.get_current_value(variable))


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    return first.view(jnp.uint16) == second.view(jnp.uint16)


def checksums(values: Sequence[Tensor]) -> Tensor:
    return snapshot(_checksums(list(values)))


@jax.jit
def _checksums(values: list[jax.Array]) -> jax.Array:
    sums = []
    for value in values:
        unit = jnp.dtype(f"uint{8 * min(4, value.dtype.itemsize)}")
        words = value.ravel().view(unit).astype(jnp.uint32)
        # The high bits are folded down, or two signs that flip would cancel. An odd factor
        # loses no bit, and tells the places apart.
        odd = jnp.arange(words.size, dtype=jnp.uint32) * jnp.uint32(0x9E3779B2) + 1
        sums.append(jnp.sum((words ^ (words >> 16)) * odd, dtype=jnp.uint32))
    return jnp.array(sums, jnp.uint32)


def snapshot(value: Tensor) -> Tensor:
    copy = jnp.copy(value)
    copy.copy_to_host_async()
    return copy


def came_through_float16(loss: Tensor) -> bool | None:
    return None


def dense(gradient: Tensor, variable: Variable, dtype: str | None = None) -> Tensor:
    return jnp.asarray(gradient, dtype or variable.dtype)


def squared_norm(gradient: Tensor, dtype: str | None = None) -> Tensor:
    return jnp.sum(jnp.square(jnp.asarray(gradient, dtype)))


# XLA fuses an optimizer's operations by itself.


def fused_steps(optimizer: Any) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


def fused_adam(optimizer: Any, gradient: Tensor, variable: Variable, rate: Tensor) -> bool:
    return False


def fused_momentum(
    variable: Variable, slot: Variable, direction: Tensor, rate: Tensor, momentum: float
) -> bool:
    return False


def update_rows(optimizer: Any, state: Sequence[Variable], gradient: Tensor, rule: Rule) -> bool:
    return False
