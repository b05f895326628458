"""A user's function of a batch, of which this worker has only a part."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from kerasperf.backend.interface.reductions import Found, Output, Reduction, Role, classify
from kerasperf.backend.interface.tensors import Gather, Tensor
from kerasperf.backend.jax import staging

_ROLES: dict[str, Role] = {
    "reduce_sum": "sum",
    "dim_as_value": "size",
    **dict.fromkeys(("convert_element_type", "copy", "neg", "reshape", "squeeze"), "same"),
    "broadcast_in_dim": "same",
    **dict.fromkeys(("add", "sub"), "add"),
    "mul": "times",
    "div": "divide",
    "max": "guard",
    "select_n": "choose",
}


def reduction_of(
    function: Callable[[Any, Any], Tensor], y: Any, predicted: Any, *, trains: bool = True
) -> tuple[Reduction, Tensor | None]:
    leaves, layout = jax.tree.flatten(jax.lax.stop_gradient((y, predicted)))
    labels = len(jax.tree.leaves(y)) if trains else len(leaves)

    def analyse(rows: Any) -> tuple[core.ClosedJaxpr, Found]:
        specs = [jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        traced = jax.make_jaxpr(lambda *given: function(*layout.unflatten(given)))(*specs)
        traced = staging.flattened(traced, lambda _: True)
        given = {id(v): place >= labels for place, v in enumerate(traced.jaxpr.invars)}
        return traced, classify(_outputs(traced.jaxpr), given, id(traced.jaxpr.outvars[0]))

    try:
        (rows,) = jax.export.symbolic_shape("rows", constraints=["rows >= 2"])
        kind = analyse(rows)[1].kind
    except Exception:  # whatever a function raises that needs values, or the batch's size
        return Reduction.OTHER, None
    if kind is not Reduction.RATIO:
        return kind, None
    traced, found = analyse(len(leaves[0]))
    made = {id(v): v for equation in traced.jaxpr.eqns for v in equation.outvars}
    if found.divisor not in made:
        return Reduction.OTHER, None
    jaxpr = traced.jaxpr.replace(outvars=[made[found.divisor]])
    (divisor,) = jax.core.eval_jaxpr(jaxpr, traced.consts, *leaves)
    return kind, divisor.astype("float32").reshape(())


def _outputs(jaxpr: core.Jaxpr) -> Iterator[Output]:
    is_symbolic = any(jax.export.is_symbolic_dim(v.aval.shape[0]) for v in jaxpr.invars)
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, equation.invars
        for variable in equation.outvars:
            shape = variable.aval.shape
            has_rows = any(map(jax.export.is_symbolic_dim, shape)) if is_symbolic else bool(shape)
            yield Output(id(variable), _ROLES.get(name, "other"), list(map(id, inputs)), has_rows)


def of_joined_rows(
    function: Callable[[Any, Any], Tensor],
    predicted: Any,
    others: Any,
    gather: Gather,
    *,
    rank: Callable[[Tensor], Tensor],
    counts: bool,
) -> tuple[Tensor, Any]:
    """Between two segments of the step, since no trace knows how many rows the others have."""
    compiled = jax.jit(jax.value_and_grad(function))

    def of_all(own: Any) -> tuple[Tensor, Any]:
        leaves, layout = jax.tree.flatten(own)
        shape = [len(leaves[0]) * counts, *(size for leaf in leaves for size in leaf.shape[1:])]
        shapes = np.asarray(gather(np.array([shape]), None))
        rows = shapes[shapes[:, 0] > 0, 1:]
        if not len(rows) or (rows != rows[0]).any():
            return compiled(*own)
        sizes = iter(rows[0].tolist())
        for place, leaf in enumerate(leaves):
            empty = jnp.zeros([0, *(next(sizes) for _ in leaf.shape[1:])], leaf.dtype)
            leaves[place] = gather(leaf if counts else empty, shapes[:, 0].sum())
        value, gradients = compiled(*layout.unflatten(leaves))
        if not counts:
            return value, jax.tree.map(jnp.zeros_like, own[0])
        start = int(shapes[: int(rank(shapes)), 0].sum())
        return value, jax.tree.map(lambda gradient: gradient[start : start + shape[0]], gradients)

    own = jax.tree.map(jnp.asarray, (predicted, others))
    return staging.outside(of_all, own, jax.eval_shape(compiled, *own))
