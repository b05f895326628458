"""A user's function of a batch, of which this worker has only a part."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from kerasperf.backend.interface.reductions import Found, Output, Reduction, Role, classify
from kerasperf.backend.interface.tensors import Gather, Tensor

_ROLES: dict[str, Role] = {
    "Sum": "sum",
    "Mean": "mean",
    **dict.fromkeys(("Shape", "ShapeN", "Size"), "size"),
    **dict.fromkeys(("Cast", "Identity", "Neg", "Reshape", "Squeeze", "ExpandDims"), "same"),
    **dict.fromkeys(("Add", "AddV2", "AddN", "Sub"), "add"),
    "Mul": "times",
    **dict.fromkeys(("RealDiv", "DivNoNan"), "divide"),
    "Maximum": "guard",
    "SelectV2": "choose",
}


def reduction_of(
    function: Callable[[Any, Any], Tensor], y: Any, predicted: Any, *, trains: bool = True
) -> tuple[Reduction, Tensor | None]:
    leaves = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten((y, predicted))]
    specs = tuple(tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype) for leaf in leaves)
    labels = len(tf.nest.flatten(y)) if trains else len(leaves)
    kind, divide = _analyse(function, _Layout((y, predicted)), specs, labels)
    return kind, divide and tf.cast(tf.stop_gradient(divide(*leaves)), "float32")


class _Layout:
    """How tensors are nested, as a key of a cache."""

    def __init__(self, nest: Any) -> None:
        self.nest = tf.nest.map_structure(lambda _: 0, nest)

    def __hash__(self) -> int:
        return hash(repr(self.nest))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layout) and self.nest == other.nest


@functools.lru_cache(64)  # an eager step asks each time
def _analyse(
    function: Callable[[Any, Any], Tensor], layout: _Layout, specs: tuple[Any, ...], labels: int
) -> tuple[Reduction, Callable[..., Tensor] | None]:
    found: list[Found] = []

    def divisor(*leaves: Tensor) -> Tensor:
        result = tf.convert_to_tensor(function(*tf.nest.pack_sequence_as(layout.nest, leaves)))
        given = {leaf.name: place >= labels for place, leaf in enumerate(leaves)}
        found.append(classify(_outputs(result.graph), given, result.name))
        name = found[-1].divisor
        return (
            tf.ones(()) if name is None else tf.reshape(result.graph.get_tensor_by_name(name), [])
        )

    try:
        with tf.init_scope():
            traced = tf.function(divisor, autograph=False).get_concrete_function(*specs)
    except Exception:  # whatever a function raises that needs values, or the batch's size
        return Reduction.OTHER, None
    return found[-1].kind, traced if found[-1].kind is Reduction.RATIO else None


def _outputs(graph: tf.Graph) -> Iterator[Output]:
    for op in graph.get_operations():
        role = _ROLES.get(op.type, "other")
        inputs = list(op.inputs)
        if op.type in ("Sum", "Mean", "Reshape", "ExpandDims", "BroadcastTo"):
            inputs = inputs[:1]
        for output in op.outputs if op.type != "Placeholder" else ():
            # `Where` picks rows by their values, so that their number is not the examples'.
            has_rows = not output.shape.is_fully_defined() and op.type != "Where"
            read = [tensor for tensor in inputs if not (has_rows and _is_shape(tensor))]
            yield Output(output.name, role, [tensor.name for tensor in read], has_rows)


def _is_shape(tensor: Tensor) -> bool:
    return tensor.dtype.is_integer and tensor.shape.is_fully_defined()


def of_joined_rows(
    function: Callable[[Any, Any], Tensor],
    predicted: Any,
    others: Any,
    gather: Gather,
    *,
    rank: Callable[[Tensor], Tensor],
    counts: bool,
) -> tuple[Tensor, Any]:
    nest = (predicted, others)
    own = [tf.stop_gradient(leaf) for leaf in tf.nest.flatten(nest) if leaf is not None]
    own = own if counts else [leaf[:0] for leaf in own]
    sizes = gather(tf.concat(list(map(tf.shape, own)), 0)[None], None)
    shapes = tf.split(sizes, [leaf.shape.rank for leaf in own], axis=1)
    place = rank(shapes[0])
    # A worker with no rows may have any shape. Its gradient is not used.
    has_rows, row = shapes[0][:, 0] > 0, tf.concat([shape[:, 1:] for shape in shapes], 1)
    fit = tf.reduce_all(tf.boolean_mask(row == row[place], has_rows))
    joined = []
    for leaf, shape in zip(own, shapes, strict=True):
        flat = gather(tf.reshape(leaf, [-1]), tf.reduce_sum(tf.reduce_prod(shape, 1)))
        rows = tf.where(fit, tf.reduce_sum(shape[:, 0]), shape[place, 0])
        values = tf.cond(fit, lambda flat=flat: flat, lambda leaf=leaf: tf.reshape(leaf, [-1]))
        whole = tf.reshape(values, tf.concat([[rows], shape[place, 1:]], 0))
        joined.append(tf.ensure_shape(whole, [None, *leaf.shape[1:]]))
    rest = iter(joined)
    whole, others = tf.nest.map_structure(lambda leaf: leaf if leaf is None else next(rest), nest)
    with tf.GradientTape() as tape:
        tape.watch(whole)
        value = function(whole, others)
    gradients = tape.gradient(value, whole, unconnected_gradients="zero")
    start = tf.where(fit, tf.reduce_sum(shapes[0][:place, 0]), 0)

    def own_rows(gradient: Tensor, leaf: Tensor) -> Tensor:
        if not counts:
            return tf.zeros_like(leaf)
        return tf.convert_to_tensor(gradient)[start : start + tf.shape(leaf)[0]]

    return value, tf.nest.map_structure(own_rows, gradients, predicted)
