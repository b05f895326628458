"""Finds out, from inside an optimizer, what is calling it.

Keras tells an optimizer nothing about its model. Yet frozen weights must start from rank 0's,
moving statistics must survive an overflow, and per-layer float16 needs scaling, all under a plain
`model.compile`. Every look behind the public API that this takes is in this file.
"""

import inspect
from typing import Any

import keras
import tensorflow as tf


def calling_model() -> Any | None:
    """The innermost Keras model that has a method running, such as `train_step`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) or "self" in frame.f_code.co_freevars:
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.Model):
                return caller
        frame = frame.f_back
    return None


def layers_of(model: Any) -> list[Any]:
    """The model and every layer within it, however deeply nested."""
    return list(model._flatten_layers())


def inside_xla() -> bool:
    """Whether the ops being traced will be compiled by XLA."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def computes_in_float16(model: Any | None, loss: Any = None) -> bool:
    """Whether the model does; without one, the graph of `loss` or else the global policy."""
    if model is not None:
        return any(layer.compute_dtype == "float16" for layer in layers_of(model))
    if tf.is_symbolic_tensor(loss):
        operations = loss.graph.get_operations()
        if any(output.dtype == tf.float16 for op in operations for output in op.outputs):
            return True
    return keras.config.dtype_policy().compute_dtype == "float16"
