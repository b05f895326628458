"""`interface.rows.RowOperations`, for JAX.

A table's gradient is a scatter-add of rows into zeros. `of` asks for those rows by searching the
result, which is right anywhere, but slow. `without_tables` then rewrites the step's trace to take
them from the scatter's operands, so that the table of zeros is never made.

Shapes are fixed, so indices are filled up: with 0 beside zeros, or with one past the table's end.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend import core

from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Rows, Tensor, Variable
from kerasperf.backend.jax import staging
from kerasperf.backend.jax.restaging import restaged as restaged
from kerasperf.backend.jax.sparse import is_lookup, is_watched as is_watched, rows_looked_up

NUMBER_MAY_VARY = False
_SAME = ("convert_element_type", "copy", "name")
Scatters = list[core.JaxprEqn]


def of(gradient: Tensor, variable: Variable) -> Rows:
    count = rows_looked_up(variable)
    indices, values = _kerasperf_rows(jnp.asarray(gradient, variable.dtype), count)
    distinct, places = jnp.unique(indices, return_inverse=True, size=count, fill_value=0)
    return Rows(distinct, jax.ops.segment_sum(values, places, count))


def read(variable: Variable, indices: Tensor) -> Tensor:
    return variable.value.at[indices].get(mode="fill", fill_value=0)


def add(variable: Variable, rows: Rows) -> None:
    variable.assign(variable.value.at[rows.indices].add(rows.values))


def clear(variable: Variable, indices: Tensor) -> None:
    variable.assign(variable.value.at[indices].set(0))


def whole(rows: Rows, variable: Variable) -> Tensor:
    return jnp.zeros(variable.shape, variable.dtype).at[rows.indices].add(rows.values)


def distinct(indices: Tensor, count: int, variable: Variable) -> Tensor:
    return jnp.unique(indices, size=count, fill_value=variable.shape[0])


def touched(micro_batches: int) -> "_Touched":
    return _Touched(micro_batches)


def looking_up(model: keras.Model, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
    return run(batch)  # nothing is copied here


class _Touched:
    """The host keeps each micro-batch's indices, which stay on the device."""

    def __init__(self, micro_batches: int) -> None:
        self._in_window, self._step = micro_batches, None
        self._noted: list[jax.Array] = []

    def note(self, indices: Tensor, step: Tensor, is_first: Tensor) -> None:
        def keep(given: list[jax.Array]) -> tuple[()]:
            indices, self._step = jax.tree.map(jnp.copy, given)  # the step may write over them
            self._noted = [*self._noted[1 - self._in_window :], indices]
            return ()

        more = (1 << (len(indices) - 1).bit_length()) - len(indices)  # few sizes, few programs
        staging.outside(keep, [jnp.pad(indices, (0, more)), step.value], ())

    def indices(self, step: Tensor, sums: list[Variable]) -> Tensor:
        raise NotImplementedError("JAX's shapes are fixed.")

    def take(self) -> Tensor | None:
        noted, self._noted = self._noted, []
        return jnp.concatenate(sorted(noted, key=len)) if len(noted) == self._in_window else None

    def catch_up(self, step: int, micro_step: int) -> None:
        if len(self._noted) != micro_step or self._step != step:
            self.forget()

    def forget(self) -> None:
        self._noted = []


@functools.partial(jax.jit, static_argnums=1)
def _kerasperf_rows(table: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    is_used = jnp.any(table != 0, axis=range(1, table.ndim))
    (indices,) = jnp.nonzero(is_used, size=count, fill_value=len(table))
    values = table.at[indices].get(mode="fill", fill_value=0)
    return jnp.minimum(indices, len(table) - 1).astype("int32"), values


def without_tables(traced: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The same function, where each search of `of` whose scatters are in sight is replaced."""
    shapes = {search.invars[0].aval.shape for search in _searches(traced.jaxpr)}
    if not shapes:
        return traced

    def makes_a_table(called: core.ClosedJaxpr) -> bool:
        return any(getattr(result, "shape", None) in shapes for result in called.out_avals)

    traced = staging.flattened(traced, makes_a_table)
    known: dict[core.Var, Scatters | None] = {}
    equations = []
    for equation in traced.jaxpr.eqns:
        inputs = [
            known.get(a) if isinstance(a, core.Var) else _of_literal(a) for a in equation.invars
        ]
        if equation.outvars:
            known[equation.outvars[0]] = _scatters_of(equation, inputs)
        is_replaced = _is_search(equation) and inputs[0]
        equations.append(_from_scatters(equation, inputs[0] or []) if is_replaced else equation)
    return traced.replace(jaxpr=traced.jaxpr.replace(eqns=equations))


def _is_search(equation: core.JaxprEqn) -> bool:
    return equation.params.get("name") == _kerasperf_rows.__name__


def _searches(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    inner = [found for e in jaxpr.eqns if (c := staging.called(e)) for found in _searches(c.jaxpr)]
    return [*filter(_is_search, jaxpr.eqns), *inner]


def _of_literal(literal: core.Literal) -> Scatters | None:
    return None if np.any(literal.val) else []


def _scatters_of(equation: core.JaxprEqn, inputs: list[Scatters | None]) -> Scatters | None:
    """Those whose sum its result is. None if it is anything else."""
    kind = equation.primitive.name
    if kind in _SAME:
        return inputs[0]
    if kind == "broadcast_in_dim":
        return [] if inputs[0] == [] else None
    if kind in ("add", "add_any") and inputs[0] is not None and inputs[1] is not None:
        return inputs[0] + inputs[1]
    if is_lookup(equation) and inputs[0] is not None:
        table, indices, values = (atom.aval.shape for atom in equation.invars)
        return [*inputs[0], equation] if values == (*indices[:-1], *table[1:]) else None
    return None


def _from_scatters(search: core.JaxprEqn, scatters: Scatters) -> core.JaxprEqn:
    table, operands = search.invars[0].aval, [a for one in scatters for a in one.invars[1:]]
    clips = [one.params["mode"] == jax.lax.GatherScatterMode.CLIP for one in scatters]

    def joined(*given: jax.Array) -> tuple[jax.Array, jax.Array]:
        parts = zip(given[::2], given[1::2], clips, strict=True)
        indices, values = zip(*(_in_range(*part, table.shape) for part in parts), strict=True)
        return jnp.concatenate(indices), jnp.concatenate(values, dtype=table.dtype)

    (call,) = jax.make_jaxpr(jax.jit(joined))(*(atom.aval for atom in operands)).jaxpr.eqns
    fits = [v.aval.shape for v in call.outvars] == [v.aval.shape for v in search.outvars]
    return call.replace(invars=operands, outvars=search.outvars) if fits else search


def _in_range(
    indices: jax.Array, values: jax.Array, clips: bool, shape: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """A scatter drops an index that is outside its table, unless it `clips`."""
    indices = indices.reshape(-1).astype("int32")
    values = values.reshape(math.prod(indices.shape), *shape[1:])
    inside = jnp.clip(indices, 0, shape[0] - 1)
    is_kept = jnp.expand_dims((inside == indices) | clips, range(1, len(shape)))
    return inside, jnp.where(is_kept, values, 0)
