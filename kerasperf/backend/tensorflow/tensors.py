"""`interface.tensors.Tensors`, for TensorFlow."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasperf.backend.interface.tensors import Action, Function, Rule, Tensor, Variable
from kerasperf.backend.tensorflow.alike import compiled_alike as compiled_alike
from kerasperf.backend.tensorflow.fused import (
    fused_adam as fused_adam,
    fused_momentum as fused_momentum,
    fused_steps as fused_steps,
)
from kerasperf.backend.tensorflow.steps import eagerly
from kerasperf.backend.tensorflow.whole_batch import (
    of_joined_rows as of_joined_rows,
    reduction_of as reduction_of,
)

WIDEST_FLOAT = "float64"
_READERS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def is_compiling() -> bool:
    return is_tracing() and tf.__internal__.get_enclosing_xla_context() is not None


def in_trace(value: Tensor) -> Tensor:
    return tf.identity(value)


def belongs_to(value: Any, other: Tensor) -> bool:
    return not tf.is_symbolic_tensor(value) or value.graph is getattr(other, "graph", None)


def detached(value: Tensor) -> Tensor:
    return tf.stop_gradient(value)


def untraced() -> AbstractContextManager[object]:
    return tf.init_scope()


@contextlib.contextmanager
def without_assigning() -> Iterator[None]:
    """A `tf.function` within it runs in line, or it would keep a trace that assigns nothing."""
    with eagerly(), keras.StatelessScope():
        yield


def as_written(function: Function) -> Function:
    return tf.autograph.experimental.do_not_convert(function)


def traced(function: Function, *, xla: bool = False) -> Function:
    return tf.function(function, jit_compile=xla or None, autograph=False)


def outside(function: Callable[[Any], Any], arguments: Any, like: Any) -> Any:
    return function(arguments)  # collectives are ops like any other


def on_host(
    function: Callable[[list[Tensor]], list[Tensor]],
    tensors: list[Tensor],
    like: list[Tensor],
) -> list[Tensor]:
    tensors = list(map(tf.stop_gradient, tensors))
    if not is_tracing():
        return list(map(tf.convert_to_tensor, function(tensors)))
    run = as_written(lambda *given: function(list(given)))
    results = tf.py_function(run, tensors, [one.dtype for one in like])
    for result, one in zip(results, like, strict=True):
        result.set_shape(one.shape)
    return list(map(tf.stop_gradient, results))


def spec(shape: tuple[int | None, ...], dtype: str) -> Any:
    return tf.TensorSpec(shape, dtype)


def select(condition: Tensor, then: Action, otherwise: Action) -> None:
    tf.cond(condition, then, otherwise)


def branch(condition: Tensor, then: Action, foretold: Callable[[], bool]) -> None:
    tf.cond(condition, then, lambda: None)


def require(condition: Tensor, messages: Sequence[str], choice: Tensor) -> None:
    if not is_compiling():  # XLA drops assertions
        tf.debugging.Assert(condition, [tf.gather(tf.constant(messages), choice)])


def key_of(variable: Variable) -> int:
    return id(own_variable(variable))


def value_of(variable: Variable) -> Tensor:
    return tf.convert_to_tensor(own_variable(variable))


def has_value(variable: Variable) -> bool:
    """A variable that this very trace has created gets its value before the next one."""
    with tf.init_scope():
        return bool(own_variable(variable).is_initialized())


def is_frozen_in_trace(variable: Variable) -> bool:
    return False


def written_among(variables: Sequence[Variable]) -> list[Variable]:
    if not is_tracing():
        return list(variables)
    written = {
        id(handle)
        for graph in _graphs()
        for handle, placeholder in graph.captures
        if any(op.type not in _READERS for op in placeholder.consumers())
    }
    return [variable for variable in variables if id(own_variable(variable).handle) in written]


def vacant(shape: tuple[int, ...], dtype: str, name: str) -> Variable:
    def of_any_length(create: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        start = tf.zeros((0, *shape[1:]), dtype)
        return create(**{**options, "initial_value": start, "shape": [None, *shape[1:]]})

    with tf.init_scope(), tf.variable_creator_scope(of_any_length):
        return keras.Variable("zeros", shape, dtype, trainable=False, name=name)


@contextlib.contextmanager
def lent(variables: Sequence[Variable], values: Sequence[Tensor]) -> Iterator[None]:
    for variable, value in zip(variables, values, strict=True):
        variable.value.assign(value)
    yield
    for variable in variables:
        variable.value.assign(tf.zeros((0, *variable.shape[1:]), variable.dtype))


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    return tf.equal(tf.bitcast(first, tf.int16), tf.bitcast(second, tf.int16))


def checksums(values: Sequence[Tensor]) -> Tensor:
    return np.array([zlib.crc32(np.ascontiguousarray(v).view(np.uint8).data) for v in values])


def snapshot(value: Tensor) -> Tensor:
    return tf.convert_to_tensor(value)  # an assignment copies a buffer that has other holders


def came_through_float16(loss: Tensor) -> bool | None:
    if not tf.is_symbolic_tensor(loss):
        return None
    return any(out.dtype == tf.float16 for op in loss.graph.get_operations() for out in op.outputs)


def are_sparse(gradients: Sequence[Tensor], variables: Sequence[Variable]) -> list[bool]:
    return [isinstance(gradient, tf.IndexedSlices) for gradient in gradients]


def rows_looked_up(variable: Variable) -> int | None:
    return None  # the exchange counts them as it runs


def dense(gradient: Tensor, variable: Variable, dtype: str | None = None) -> Tensor:
    dtype = dtype or variable.dtype
    if isinstance(gradient, tf.IndexedSlices):
        values = tf.cast(gradient.values, dtype)
        rows = tf.math.unsorted_segment_sum(values, gradient.indices, variable.shape[0])
        gradient = tf.ensure_shape(rows, variable.shape)
    return tf.cast(tf.convert_to_tensor(gradient), dtype)


def squared_norm(gradient: Tensor, dtype: str | None = None) -> Tensor:
    dtype = dtype or gradient.dtype
    if isinstance(gradient, tf.IndexedSlices):
        gradient = summed_rows(gradient, dtype)[2]
    return 2 * tf.nn.l2_loss(tf.cast(gradient, dtype))  # one pass, with no copy


def update_rows(optimizer: Any, state: Sequence[Variable], gradient: Tensor, rule: Rule) -> bool:
    """Every copy of a repeated row gets the copies' sum, and writes the same result."""
    if not isinstance(gradient, tf.IndexedSlices):
        return False
    rows, places, sums = summed_rows(gradient, state[0].dtype)
    old = [tf.gather(value_of(part), rows) for part in state]
    for part, value in zip(state, rule(old, tf.gather(sums, places)), strict=True):
        optimizer.assign(part, tf.IndexedSlices(value, rows))
    return True


def summed_rows(slices: tf.IndexedSlices, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    """Adds up the copies of each row, with no shape that depends on the data.

    Returns:
        The rows' numbers, in order and with their repeats; the place of each one's sum; and the
        sums, each once, followed by zeros.
    """
    order = tf.argsort(slices.indices, stable=True)
    rows = tf.gather(slices.indices, order)
    places = tf.cumsum(tf.cast(rows != tf.concat([rows[:1], rows[:-1]], 0), "int32"))
    values = tf.cast(tf.gather(slices.values, order), dtype)
    return rows, places, tf.math.unsorted_segment_sum(values, places, tf.size(rows))


def own_variable(variable: Variable) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _graphs() -> Iterator[Any]:
    """The function that is being traced, and those around it."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = graph.outer_graph
