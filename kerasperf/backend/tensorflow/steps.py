"""`interface.steps.Steps`, for TensorFlow, where a step takes a batch and assigns in place."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasperf.backend import internals
from kerasperf.backend.adapter import is_stock
from kerasperf.backend.interface.steps import (
    Batch,
    Hooked,
    Logs,
    Phase,
    Shapes,
    Step,
    StepWrapper,
    is_filler,
    nested,
)
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.backend.tensorflow.graphs import traced_step, traces_of
from kerasperf.backend.tensorflow.one_trace import state_creator

ASSIGNS_IN_PLACE = True
CUTS_AT_COLLECTIVES = False
SYNCHRONIZES_NORMS = True


def hooked(model: keras.Model, function: Callable[..., Any]) -> Hooked:
    return Hooked(model, function)


def wrapped(model: keras.Model, step: Step, wrappers: Sequence[StepWrapper]) -> Step:
    # As a `tf.function` it would reuse its trace, with what the wrappers told it that time.
    whole = nested(getattr(step, "python_function", step), wrappers)
    if step != model.train_step or not is_stock(model):
        return whole
    create_state = state_creator()

    def traced_once(data: Batch) -> Logs:
        if not model.built:
            return whole(data)
        with tf.variable_creator_scope(create_state):
            return whole(data)

    return traced_once


def finding_sparse(step: Step) -> Step:
    return step  # a sparse gradient has a type of its own


def is_rehearsing() -> bool:
    return False


def traced_apart(key: Hashable) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()  # there is no such thing; `wrapped` takes the step's own off


class _LossFoundError(Exception):
    pass


def differentiated_loss(model: keras.Model, batch: Batch) -> Tensor:
    gradient, tracing = tf.GradientTape.gradient, threading.current_thread()

    def stop(tape: tf.GradientTape, target: Any, *given: Any, **named: Any) -> Any:
        sources = tf.nest.flatten(given[0] if given else named["sources"])
        is_of_weights = all(isinstance(one, keras.Variable | tf.Variable) for one in sources)
        if is_of_weights and threading.current_thread() is tracing:  # unlike a gradient penalty's
            raise _LossFoundError(tf.add_n([tf.reduce_sum(t) for t in tf.nest.flatten(target)]))
        return gradient(tape, target, *given, **named)

    tf.GradientTape.gradient = stop
    try:
        getattr(model.train_step, "python_function", model.train_step)(batch)
    except _LossFoundError as found:
        return found.args[0]
    finally:
        tf.GradientTape.gradient = gradient
    raise LookupError("The step has used no tape.")


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    were_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(were_eager)


def step_eagerly(model: keras.Model, batch: Batch) -> Logs:
    return model.train_step(batch)


def gradients_eagerly(
    model: keras.Model, batch: Batch, scale_loss: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    with tf.GradientTape() as tape:
        loss = scale_loss(internals.training_loss(model, batch))
    return tape.gradient(loss, model.trainable_weights) if model.trainable_weights else []


def tapped(value: Tensor, see: Callable[[Tensor], None]) -> Tensor:
    def backward(gradient: Tensor) -> Tensor:
        see(gradient)
        return gradient

    if not (isinstance(value, tf.Tensor) and tf.executing_eagerly()):
        return value
    return tf.custom_gradient(lambda same: (tf.identity(same), backward))(value)


def draw_apart(rank: int) -> None:
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function and graph.seed is not None:
        graph.seed = hash((graph.seed, rank)) % 2**31


def stateful_draw() -> str | None:
    if tf.executing_eagerly():
        return None
    whole = tf.compat.v1.get_default_graph().as_graph_def()
    nodes = itertools.chain(whole.node, *(called.node_def for called in whole.library.function))
    kinds = (node.op for node in nodes if "seed2" in node.attr and "Cudnn" not in node.op)
    return next((f"TensorFlow's {kind}" for kind in kinds), None)


def cut(step: Step) -> Step:
    raise NotImplementedError("TensorFlow cannot cut a graph at its collectives.")


def strategy_replicas() -> int | None:
    has_one = tf.distribute.has_strategy()
    return tf.distribute.get_strategy().num_replicas_in_sync if has_one else None


def sync(model: keras.Model) -> None:
    """They always are."""


def take(model: keras.Model, iterator: Iterator[Batch]) -> list[Batch]:
    return list(itertools.islice(iterator, model.steps_per_execution))


def feed(model: keras.Model, batches: Sequence[Batch]) -> Iterator[Batch]:
    return iter(batches)


def train(model: keras.Model, batches: Sequence[Batch]) -> Logs:
    return model.train_function(iter(batches))


def run_for_any_shape(model: keras.Model, phase: Phase, specs: Any, batch: Batch) -> Logs | None:
    step = traced_step(model, phase)
    if step is None or is_filler(batch):
        return None
    leaves = [
        None if isinstance(x, tf.experimental.Optional) else x for x in tf.nest.flatten(batch)
    ]
    leaves = [tf.convert_to_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves]
    known = [None] * len(leaves) if specs is None else tf.nest.flatten(specs)
    if len(known) != len(leaves):
        return None
    wanted = tuple(map(_spec_for, leaves, known))
    traces = vars(step).setdefault("_kerasperf_traces", {})
    if wanted not in traces:
        traces[wanted] = step.get_concrete_function(tf.nest.pack_sequence_as(batch, wanted))
    return traces[wanted](tf.nest.pack_sequence_as(batch, leaves))


def _spec_for(leaf: Any, known: tf.TypeSpec | None) -> tf.TypeSpec | None:
    if leaf is None:
        return None
    own = tf.type_spec_from_value(leaf)
    if known is not None and own.is_subtype_of(known):
        return known
    has_rows = isinstance(own, tf.TensorSpec) and own.shape.rank
    return tf.TensorSpec([None, *own.shape[1:]], own.dtype) if has_rows else own


def traced_shapes(model: keras.Model) -> list[Shapes]:
    """Keras traces the first batch's very shape, and looser ones as other shapes come."""
    step, found = traced_step(model), []
    for trace in traces_of(step) if step else ():
        specs = tf.nest.flatten(trace.structured_input_signature)
        if all(isinstance(spec, tf.TensorSpec) for spec in specs):
            found.append([None if s.shape.rank is None else s.shape.as_list() for s in specs])
    return found


def trace_again(model: keras.Model, traced: Sequence[Shapes], batch: Batch) -> None:
    step, leaves = traced_step(model), tf.nest.flatten(batch)
    if step is None or not all(isinstance(leaf, tf.Tensor) for leaf in leaves):
        return
    for shapes in traced:
        if len(shapes) == len(leaves):
            specs = map(tf.TensorSpec, shapes, (leaf.dtype for leaf in leaves))
            step.get_concrete_function(tf.nest.pack_sequence_as(batch, list(specs)))


def says_no_data(error: ValueError) -> bool:
    return False  # it does begin
