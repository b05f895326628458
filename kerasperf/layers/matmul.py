"""Matrix products that stay quick in float16 and bfloat16 where the CPU has no units for them."""

from typing import Any

from keras import ops

from kerasperf.layers import routes


def matmul(a: Any, b: Any, *, transpose_b: bool = False) -> Any:
    """`a @ b` for two matrices, or two stacks of them, of one dtype.

    Operands, result and gradients keep that dtype where a CPU multiplies in float32, so they
    round and overflow as on a GPU, which also sums in float32.
    """
    if not routes.on_tensorflow():
        return ops.matmul(a, ops.swapaxes(b, -1, -2) if transpose_b else b)
    import tensorflow as tf

    inside = routes.cpu_arithmetic(a.dtype.name) if routes.on_cpu() else a.dtype
    product = tf.matmul(tf.cast(a, inside), tf.cast(b, inside), transpose_b=transpose_b)
    return tf.cast(product, a.dtype)


def project(inputs: Any, kernel: Any, *, transpose: bool = False) -> Any:
    """Multiplies the last axis of `inputs` by a float32 weight, in the dtype of `inputs`."""
    kernel = ops.cast(kernel, inputs.dtype)
    inner, outer = tuple(kernel.shape)[:: -1 if transpose else 1]
    outputs = matmul(ops.reshape(inputs, (-1, inner)), kernel, transpose_b=transpose)
    return ops.reshape(outputs, (*ops.shape(inputs)[:-1], outer))
