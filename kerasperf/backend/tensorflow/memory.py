"""`interface.memory.Memory`, for TensorFlow."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasperf.backend.dataflow import Dataflow
from kerasperf.backend.interface.memory import Need, Sizes
from kerasperf.backend.interface.steps import Batch, Logs, Step
from kerasperf.backend.tensorflow import graphs, setup
from kerasperf.backend.tensorflow.dataflow import flow_of
from kerasperf.runtime import devices

# By experiments/memory_budget.py. The allocator leaves gaps, and an op's kernel takes host memory.
_WITH_GAPS, _BYTES_OF_OP = 1.2, 30_000
_GPU_RUNTIME = 2**30  # CUDA's own, and cuDNN's workspaces
_NEVER_DELAYED = (tf.int32, tf.int64, tf.resource, tf.variant, tf.string)  # XLA must know shapes


def gpu_bytes() -> tuple[int, int] | None:
    (gpu, *_), total = tf.config.get_visible_devices("GPU"), None
    if logical := tf.config.get_logical_device_configuration(gpu):
        total = int(logical[0].memory_limit * 2**20)
    elif whole := devices.gpu_memory(setup.current_device().index):
        total = whole - _GPU_RUNTIME
    return (tf.config.experimental.get_memory_info("GPU:0")["current"], total) if total else None


def pooled_host_bytes() -> int:
    with contextlib.suppress(ValueError):  # only oneDNN's allocator has a pool, and counts
        found = tf.config.experimental.get_memory_info("CPU:0")
        return found["peak"] - found["current"]
    return 0


def sizes_of(batch: Batch) -> Sizes:
    return tuple(tuple(leaf.shape) for leaf in _tensors_in(batch))


def _tensors_in(batch: Batch) -> list[Any]:
    """Without None, which tf.data hands on as a variant."""
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return [leaf for leaf in leaves if getattr(leaf, "dtype", tf.variant) is not tf.variant]


def need_of(model: keras.Model, batch: Batch, rows: int | None = None) -> Need | None:
    step = graphs.traced_step(model)
    if step is None or tf.distribute.has_strategy():
        return None

    def as_called(leaf: Any) -> Any:
        if leaf is None or isinstance(leaf, tf.experimental.Optional):
            return None
        return leaf if rows is None else tf.TensorSpec((rows, *leaf.shape[1:]), leaf.dtype)

    batch = keras.tree.map_structure(as_called, batch)
    if (trace := graphs.traced_ahead(step, batch)) is None:
        return None
    graph = trace.graph
    flow = flow_of(graph, list(zip(graph.inputs, sizes_of(batch), strict=False)))
    on_host = 0 if setup.current_device().is_gpu else _BYTES_OF_OP * len(flow.nodes)
    flow = flow.without_unused()
    return Need(flow, lambda: int(_WITH_GAPS * flow.peak) + max(flow.sizes), on_host)


def recomputing(
    step: Step, rewrite: Callable[[Dataflow], Dataflow], sizes: Sizes, *, xla: bool
) -> Step:
    def rewritten(batch: Batch) -> Logs:
        logs, graph = step(batch), tf.compat.v1.get_default_graph()
        given = [
            (tensor, tuple(tensor.shape) if tensor.shape.is_fully_defined() else shape)
            for tensor, shape in zip(_tensors_in(batch), sizes, strict=False)
        ]
        _add_second_runs(graph, rewrite(flow_of(graph, given)), xla)
        return logs

    return rewritten


def _merged_with_later(operations: list[tf.Operation]) -> set[tf.Operation]:
    """oneDNN makes one op of these and a convolution. If that is behind a gate, they are too."""
    found: set[tf.Operation] = set()
    for op in operations:
        if op.type == "BiasAddGrad" or any(tensor.op in found for tensor in op.inputs):
            found.add(op)
    return found | {op for op in operations if op.type == "Pad"}


def _add_second_runs(graph: tf.Graph, flow: Dataflow, xla: bool) -> None:
    """Adds them to the graph, and makes the ops of the backward pass read from them."""
    operations = graph.get_operations()
    values = dict(enumerate(tensor for op in operations for tensor in op.outputs))
    first_copy, may_be_merged = len(values), _merged_with_later(operations)

    @functools.cache
    def gate(waits_for: tuple[int, ...]) -> tf.Operation:
        makers = (values[number].op for number in waits_for)
        with tf.control_dependencies([op for op in makers if op not in may_be_merged]):
            return tf.no_op()

    @functools.cache
    def never(waits_for: tuple[int, ...]) -> tf.Tensor:
        floats = [values[n] for n in waits_for if values[n].dtype.is_floating]
        firsts = [tf.reshape(value, [-1])[:1] for value in floats]
        return tf.reduce_any([tf.reduce_any((x < 0) & (x > 0)) for x in firsts] or False)

    @functools.cache
    def delayed(number: int, waits_for: tuple[int, ...]) -> tf.Tensor:
        """XLA knows no gates, and would merge the second run with the first."""
        value = values[number]
        if not xla or number >= first_copy or value.dtype in _NEVER_DELAYED:
            return value
        if tf.get_static_value(value) is not None:
            return value
        return tf.where(never(waits_for), tf.zeros_like(value), value)

    for node in flow.nodes:
        op = operations[node.operation]
        if node.waits_for is None:
            for place, number in enumerate(node.inputs):
                if number >= first_copy:
                    graphs.replace_input(op, place, values[number])
            continue
        inputs = [delayed(number, node.waits_for) for number in node.inputs]
        with tf.control_dependencies([gate(node.waits_for)]), tf.device(op.device):
            attributes = dict(op.node_def.attr)
            copy = graph.create_op(op.type, inputs, name=f"{op.name}_again", attrs=attributes)
        for number, tensor, first in zip(node.outputs, copy.outputs, op.outputs, strict=True):
            tensor.set_shape(first.shape)
            values[number] = tensor
