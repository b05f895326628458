"""Matrix products that stay quick in float16 and bfloat16 where the CPU has no units for them."""

from typing import Any

from keras import ops

from kerasperf.layers import routes

_FEW_ROWS = 64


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


def score_rows(rows: Any, table: Any) -> Any:
    """`rows @ table.T`, where the rows may be few, as in a step of decoding.

    A CPU repacks a product's right operand, which for few rows takes longer than multiplying.
    The table then goes on the left.
    """
    if not routes.on_cpu() or routes.is_portable():
        return project(rows, table, transpose=True)
    table = ops.cast(table, rows.dtype)
    return ops.cond(
        ops.shape(rows)[0] <= _FEW_ROWS,
        lambda: ops.transpose(matmul(table, rows, transpose_b=True)),
        lambda: matmul(rows, table, transpose_b=True),
    )
