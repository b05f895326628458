"""`Dense` and `EinsumDense` as one product of two matrices.

On a CPU, Keras's layers multiply float16 one number at a time, and take a stack of rows as a stack
of products, whose kernel gradients must then be summed.
"""

import math
from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.matmul import matmul


def dense(layer: keras.layers.Dense, inputs: Any, training: bool | None = None) -> Any:
    if not _has_route(layer, inputs):
        return keras.layers.Dense.call(layer, inputs)
    return _project(layer, inputs, 1)


def einsum_dense(layer: keras.layers.EinsumDense, inputs: Any, training: bool | None = None) -> Any:
    summed = _summed_axes(layer.equation)
    if not (summed and _has_route(layer, inputs)):
        return keras.layers.EinsumDense.call(layer, inputs)
    return _project(layer, inputs, summed)


def _has_route(layer: keras.Layer, inputs: Any) -> bool:
    return (
        routes.on_cpu()
        and routes.is_dense(inputs)
        and routes.takes(inputs)
        and inputs.dtype.name == layer.compute_dtype
    )


def _summed_axes(equation: str) -> int:
    """How many of the input's last axes meet the kernel's first, or 0 for any other equation."""
    operands, result = equation.replace(" ", "").replace("...", "*").split("->")
    inputs, kernel = operands.split(",")
    count = len(set(inputs) & set(kernel))
    is_product = inputs[-count:] == kernel[:count] and result == inputs[:-count] + kernel[count:]
    return count if is_product and len(set(inputs + kernel)) == len(result) + count else 0


def _project(layer: Any, inputs: Any, summed: int) -> Any:
    import tensorflow as tf

    kernel = ops.cast(layer.kernel, inputs.dtype)
    inner, outer = tuple(kernel.shape[:summed]), tuple(kernel.shape[summed:])
    inputs = tf.ensure_shape(inputs, (*inputs.shape[:-summed], *inner))
    rows = tf.reshape(inputs, (-1, math.prod(inner)))
    outputs = matmul(rows, tf.reshape(kernel, (math.prod(inner), -1)))
    bias = None if layer.bias is None else ops.cast(layer.bias, inputs.dtype)
    if bias is not None and tuple(bias.shape) == outer:
        outputs, bias = routes.add_bias(outputs, tf.reshape(bias, [-1])), None
    outputs = tf.reshape(outputs, (*ops.shape(inputs)[:-summed], *outer))
    outputs = outputs if bias is None else outputs + bias
    return outputs if layer.activation is None else layer.activation(outputs)
