"""Finds the gradients that come from looking rows up.

JAX has no type for them: such a gradient is a scatter-add of rows into zeros. So the step is traced
once ahead, with a name on each gradient, and the trace is read for that pattern.
"""

import contextvars
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from kerasperf.backend.interface.steps import Step
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.jax.staging import signature_of
from kerasperf.runtime.notices import notice

_PREFIX = "kerasperf_gradient_"
_KEEP_ROWS = ("convert_element_type", "copy", "name", "neg", "sharding_constraint")
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "checkpoint", "remat", "remat2")
Rows = int | None  # at most how many rows of an array are not zero; None for any number


# The rows of each sparse gradient, by its variable's `id`.
_found: contextvars.ContextVar[dict[int, int] | None] = contextvars.ContextVar(
    "found", default=None
)
# JAX keys its caches by this, so a function that the user has jitted is traced again afterwards.
_rehearsing = jax.make_user_context(default_value=False)


def finding_sparse(step: Step) -> Step:
    known: dict[Any, dict[int, int]] = {}

    def knowing(state: Any, data: Any) -> Any:
        if (shapes := signature_of(data)) not in known:
            known[shapes] = _rehearse(step, state, data) if all(known.values()) else {}
        token = _found.set(known[shapes])
        try:
            return step(state, data)
        finally:
            _found.reset(token)

    return knowing


def is_watched() -> bool:
    return _found.get() is not None


def is_rehearsing() -> bool:
    return _rehearsing.value


def are_sparse(gradients: Sequence[Tensor], variables: Sequence[Variable]) -> list[bool]:
    pairs = list(zip(gradients, variables, strict=True))
    for gradient, variable in pairs if is_rehearsing() else ():
        if gradient is not None:
            checkpoint_name(gradient, f"{_PREFIX}{id(variable)}")
    return [g is not None and rows_looked_up(v) is not None for g, v in pairs]


def rows_looked_up(variable: Variable) -> int | None:
    return (_found.get() or {}).get(id(variable))


def _rehearse(step: Step, state: Any, data: Any) -> dict[int, int]:
    try:
        with _rehearsing(True):
            traced = jax.make_jaxpr(step)(state, data)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # a step that only runs eagerly
        notice("the step cannot be traced, so the gradients of embeddings count as dense.")
        return {}
    named: dict[int, Rows] = {}
    _rows_of_results(traced.jaxpr, [None] * len(traced.jaxpr.invars), named)
    return {key: rows for key, rows in named.items() if rows}


def _rows_of_results(
    jaxpr: core.Jaxpr, given: Sequence[Rows], named: dict[int, Rows]
) -> list[Rows]:
    """Also notes in `named` those of the gradients, as the outermost optimizer got them."""
    known = dict(zip(jaxpr.invars, given, strict=True))

    def rows_of(atom: Any) -> Rows:
        if isinstance(atom, core.Literal):
            return None if np.any(atom.val) else 0
        return known.get(atom)

    for equation in jaxpr.eqns:
        kind, inputs = equation.primitive.name, [rows_of(atom) for atom in equation.invars]
        if kind in _CALLS:
            inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = _rows_of_results(getattr(inner, "jaxpr", inner), inputs, named)
            known.update(zip(equation.outvars, results, strict=True))
        elif equation.outvars:
            known[equation.outvars[0]] = _rows_of_result(equation, inputs)
        if kind == "name" and (name := equation.params["name"]).startswith(_PREFIX):
            named.setdefault(int(name.removeprefix(_PREFIX)), inputs[0])
    return [rows_of(atom) for atom in jaxpr.outvars]


def _rows_of_result(equation: core.JaxprEqn, inputs: list[Rows]) -> Rows:
    kind = equation.primitive.name
    if kind in _KEEP_ROWS:
        return inputs[0]
    if kind == "broadcast_in_dim":
        return 0 if inputs[0] == 0 else None
    if kind in ("add", "add_any"):
        first, second = inputs
        return None if first is None or second is None else first + second
    if is_lookup(equation) and inputs[0] is not None:
        return inputs[0] + math.prod(equation.invars[1].aval.shape)
    return None


def is_lookup(equation: core.JaxprEqn) -> bool:
    """Whether it adds whole rows to a table, as the gradient of a lookup does."""
    if equation.primitive.name != "scatter-add":
        return False
    numbers = equation.params["dimension_numbers"]
    return numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (0,)
