"""`interface.memory.Memory`, for JAX."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.extend import core

from kerasperf.backend.dataflow import Dataflow, Node
from kerasperf.backend.interface.memory import Need, Sizes
from kerasperf.backend.interface.steps import Batch, Logs, Step
from kerasperf.backend.jax import staging
from kerasperf.backend.jax.compiled_step import step_of
from kerasperf.backend.jax.staging import variables_among
from kerasperf.backend.jax.steps import State, state_of

_VIEWS = ("reshape", "squeeze", "stop_gradient", "name")
_LARGE_FUNCTION = 100  # equations: such a function may hold both a forward and a backward pass


def gpu_bytes() -> tuple[int, int] | None:
    found = jax.local_devices()[0].memory_stats() or {}
    return (found["bytes_in_use"], found["bytes_limit"]) if "bytes_limit" in found else None


def pooled_host_bytes() -> int:
    return 0


def sizes_of(batch: Batch) -> Sizes:
    return tuple(getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(batch))


def need_of(model: keras.Model, batch: Batch, rows: int | None = None) -> Need | None:
    if rows is not None:
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), batch)
    step = step_of(model)
    if isinstance(step, jax.stages.Wrapped):
        traced = step.trace(state_of(model), batch)
        return Need(_flow_of(traced.jaxpr.jaxpr)[0], lambda: _compiled_bytes(traced))
    if not hasattr(step, "prepared"):
        return None
    closed, program = vars(step)["prepared"](state_of(model), batch)

    def of_segments() -> int:
        """What they hand on is exchanged, which takes as much again."""
        return max(_compiled_bytes(segment, results=2) for segment in program.segments())

    return Need(_flow_of(closed.jaxpr)[0], of_segments)


def _compiled_bytes(traced: jax.stages.Traced, results: int = 1) -> int:
    """JAX keeps the program for the call that follows."""
    found = traced.lower().compile().memory_analysis()
    assert found is not None
    new_results = max(found.output_size_in_bytes - found.alias_size_in_bytes, 0)
    return found.temp_size_in_bytes + results * new_results


def recomputing(
    step: Step, rewrite: Callable[[Dataflow], Dataflow], sizes: Sizes, *, xla: bool
) -> Step:
    def rewritten(state: State, batch: Batch) -> tuple[Logs, State]:
        closed, shapes = jax.make_jaxpr(step, return_shape=True)(state, batch)
        closed = staging.flattened(closed, _is_large)
        flow, numbers = _flow_of(closed.jaxpr)
        given = [*closed.consts, *jax.tree.leaves((state, batch))]
        results = _evaluate(closed.jaxpr, rewrite(flow), numbers, given)
        return jax.tree.structure(shapes).unflatten(results)

    return rewritten


def _is_large(closed: core.ClosedJaxpr) -> bool:
    inner = filter(None, map(staging.called, closed.jaxpr.eqns))
    return len(closed.jaxpr.eqns) > _LARGE_FUNCTION or any(map(_is_large, inner))


def _flow_of(jaxpr: core.Jaxpr) -> tuple[Dataflow, dict[core.Var, int]]:
    """With each variable's number. Results take no memory, as they are written over the state."""
    numbers = {v: n for n, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    sizes, nodes, results = [0] * len(numbers), [], set(variables_among(jaxpr.outvars))
    for place, equation in enumerate(jaxpr.eqns):
        inputs = tuple(numbers[v] for v in variables_among(equation.invars))
        outputs = tuple(range(len(sizes), len(sizes) + len(equation.outvars)))
        numbers.update(zip(equation.outvars, outputs, strict=True))
        sizes += [0 if v in results else _bytes_of(v.aval) for v in equation.outvars]
        is_pure = not (equation.effects or staging.goes_outside(equation))
        scratch = max((_flow_of(inner)[0].peak for inner in _within(equation)), default=0)
        is_view = equation.primitive.name in _VIEWS
        nodes.append(Node(place, inputs, outputs, is_pure, is_view, scratch))
    return Dataflow(nodes, sizes, frozenset(map(numbers.__getitem__, results))), numbers


def _within(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """The loop's body, the branches, or a large function. XLA fuses a small one."""
    if (inner := staging.called(equation)) and not _is_large(inner):
        return
    for value in equation.params.values():
        for one in value if isinstance(value, tuple) else (value,):
            if isinstance(one := getattr(one, "jaxpr", one), core.Jaxpr):
                yield one


def _bytes_of(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _evaluate(
    jaxpr: core.Jaxpr, flow: Dataflow, numbers: dict[core.Var, int], given: list[Any]
) -> list[Any]:
    values, copies = dict(enumerate(given)), set[int]()

    @functools.cache
    def never(waits_for: tuple[int, ...]) -> jax.Array:
        floats = [values[n] for n in waits_for if jnp.issubdtype(values[n].dtype, jnp.floating)]
        firsts = [value[(0,) * value.ndim] for value in floats if value.size]
        return functools.reduce(jnp.logical_or, ((x < 0) & (x > 0) for x in firsts), jnp.bool(0))

    @functools.cache
    def delayed(number: int, waits_for: tuple[int, ...]) -> jax.Array:
        """XLA would merge the second run with the first. On a CPU it schedules across barriers."""
        value = values[number]
        if jnp.issubdtype(value.dtype, jax.dtypes.extended):
            return jax.lax.optimization_barrier(value)
        return jax.lax.select(never(waits_for), jax.lax.full_like(value, 0), value)

    for node in flow.without_unused().nodes:
        equation, waits_for = jaxpr.eqns[node.operation], node.waits_for
        inputs = [
            values[n] if waits_for is None or n in copies else delayed(n, waits_for)
            for n in node.inputs
        ]
        values.update(zip(node.outputs, staging.run_equation(jaxpr, equation, inputs), strict=True))
        copies.update(() if waits_for is None else node.outputs)
    return [values[numbers[v]] if isinstance(v, core.Var) else v.val for v in jaxpr.outvars]
