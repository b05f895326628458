"""Runs a decoding step as one graph, though its batch shrinks and its cache grows."""

from collections.abc import Callable
from typing import Any

import keras

from kerasperf.layers import routes


def trace_once(function: Callable[..., Any], *signature: Any) -> Callable[..., Any]:
    """Returns `function` as a TensorFlow graph; on another backend, as it is.

    Args:
        function: A function of tensors.
        *signature: For each argument a `keras.KerasTensor`, or nested lists of them, with None
            for the sizes that vary. XLA is not used: it would compile each size afresh.
    """
    if not routes.on_tensorflow():
        return lambda *args: function(*keras.tree.map_structure(keras.ops.convert_to_tensor, args))
    import tensorflow as tf

    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), signature)
    return tf.function(function, input_signature=specs, autograph=False)
