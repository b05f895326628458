"""Every look behind the public API of Keras and TensorFlow that is taken at a traced step."""

import inspect
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from tensorflow.python.ops.op_selector import UnliftableError

Function: TypeAlias = tf.types.experimental.PolymorphicFunction
Trace: TypeAlias = tf.types.experimental.ConcreteFunction


def traced_step(model: keras.Model, phase: str = "train") -> Function | None:
    """The `tf.function` for one batch, if the model has one and it has not moved."""
    function = getattr(model, f"{phase}_function")
    function = getattr(function, "function", function)  # under any hooks
    if not inspect.isfunction(function):
        return None
    step = inspect.getclosurevars(function).nonlocals.get("one_step_on_data")
    step = getattr(step, "__wrapped__", None)
    return step if hasattr(step, "experimental_get_tracing_count") else None


def traces_of(step: Function) -> list[Trace]:
    """The concrete functions that exist. Asking for one by its arguments could trace anew."""
    return list(step._list_all_concrete_functions())


def traced_ahead(step: Function, batch: Any) -> Trace | None:
    """The trace that a call would make. None if a variable's first value depends on the batch."""
    try:
        return step.get_concrete_function(batch)
    except UnliftableError:

        def first_call(*arguments: Any) -> Any:
            """Only the trace that has made the variables can give them their values."""
            del step._call
            return step._concrete_variable_creation_fn(*arguments)

        step._call = first_call
        return None


def called_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The graph of the function that `op` names in that attribute."""
    return op.graph._get_function(op.get_attr(attribute).name).graph


def replace_input(op: tf.Operation, place: int, tensor: tf.Tensor) -> None:
    """In a graph that is still being traced."""
    op._update_input(place, tensor)


def call_capturing(trace: Trace, tensors: list[tf.Tensor], captures: list[tf.Tensor]) -> None:
    """Calls a concrete function with `captures` in the place of its own `captured_inputs`."""
    trace._call_flat(tensors, captured_inputs=captures)


def is_in_keras_step() -> bool:
    """Whether a step of `fit`, `evaluate` or `predict` is being traced."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and not graph.name.startswith("one_step_on_data"):
        graph = graph.outer_graph
    return graph.building_function
