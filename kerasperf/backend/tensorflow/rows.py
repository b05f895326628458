"""`interface.rows.RowOperations`, for TensorFlow."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import tensorflow as tf

from kerasperf.backend import internals
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.rows import Touched
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Rows, Tensor, Variable
from kerasperf.backend.tensorflow.tensors import is_compiling, own_variable, summed_rows

NUMBER_MAY_VARY = True


def of(gradient: tf.IndexedSlices, variable: Variable) -> Rows:
    if is_compiling():
        rows, places, values = summed_rows(gradient, variable.dtype)
        indices = tf.maximum(tf.math.unsorted_segment_max(rows, places, tf.size(rows)), 0)
    else:
        indices, places = tf.unique(gradient.indices)
        values = tf.cast(gradient.values, variable.dtype)
        values = tf.math.unsorted_segment_sum(values, places, tf.size(indices))
    return Rows(tf.cast(indices, tf.int32), tf.ensure_shape(values, [None, *variable.shape[1:]]))


def read(variable: Variable, indices: Tensor) -> Tensor:
    return own_variable(variable).sparse_read(indices)


def add(variable: Variable, rows: Rows) -> None:
    own_variable(variable).scatter_add(tf.IndexedSlices(rows.values, rows.indices))


def clear(variable: Variable, indices: Tensor) -> None:
    zeros = tf.zeros([tf.size(indices), *variable.shape[1:]], variable.dtype)
    own_variable(variable).scatter_update(tf.IndexedSlices(zeros, indices))


def looking_up(model: keras.Model, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
    def call(layer: keras.layers.Embedding, inputs: Tensor) -> Tensor:
        is_cast = not isinstance(layer.embeddings.value, tf.Variable)
        if is_cast or not isinstance(inputs, tf.Tensor):
            return keras.layers.Embedding.call(layer, inputs)
        ids = keras.ops.cast(inputs, "int64")
        ids = keras.ops.where(ids < 0, ids + layer.input_dim, ids)
        return keras.ops.cast(read(layer.embeddings, ids), layer.compute_dtype)

    with contextlib.ExitStack() as stack:
        for layer in internals.layers_of(model):
            is_plain = type(layer) is keras.layers.Embedding and "call" not in vars(layer)
            if is_plain and layer.built and not (layer.lora_enabled or layer.quantization_mode):
                stack.enter_context(replaced(layer, call=functools.partial(call, layer)))
        return run(batch)


def not_zero(table: Tensor) -> Tensor:
    """The indices of the rows that are not all zero. NaN is not zero."""
    is_used = tf.reduce_any(tf.not_equal(table, 0), list(range(1, len(table.shape))))
    return tf.cast(tf.where(is_used)[:, 0], tf.int32)


def touched(micro_batches: int) -> Touched:
    return _Touched()


def _for_fixed_shapes(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("TensorFlow's graph counts its rows as it runs.")


is_watched = whole = distinct = restaged = _for_fixed_shapes


class _Touched:
    take = _for_fixed_shapes

    def __init__(self) -> None:
        with tf.init_scope(), tf.device("CPU"):
            self._indices = tf.Variable(tf.zeros([0], tf.int32), shape=[None], trainable=False)
            self._step = tf.Variable(-1, dtype=tf.int64, trainable=False)  # up to which they hold

    def note(self, indices: Tensor, step: Tensor, is_first: Tensor) -> None:
        step, earlier = tf.cast(step, tf.int64), self._indices.read_value()
        earlier = earlier[: tf.where(is_first, 0, tf.size(earlier))]
        self._indices.assign(tf.concat([earlier, indices], 0))
        is_whole = tf.logical_or(is_first, self._step == step - 1)
        self._step.assign(tf.where(is_whole, step, -1))

    def indices(self, step: Tensor, sums: list[Variable]) -> Tensor:
        def found() -> Tensor:
            return tf.concat([not_zero(own_variable(total)) for total in sums], 0)

        is_whole = self._step == tf.cast(step, tf.int64)
        return tf.unique(tf.cond(is_whole, self._indices.read_value, found))[0]

    def catch_up(self, step: int, micro_step: int) -> None:
        """`indices` compares the steps itself."""

    def forget(self) -> None:
        self._step.assign(-1)
