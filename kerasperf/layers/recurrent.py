"""Recurrent layers over padded sequences that need no mask."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.matmul import project
from kerasperf.runtime.precision import NARROW


class BidirectionalGRU(keras.layers.Layer):
    """Two Keras GRUs, with their outputs joined. Padding does not reach the real frames.

    Each sequence is reversed within its own length, so that both GRUs run forwards and meet the
    padding last. A mask would do the same, but Keras's cuDNN path refuses a masked row that has
    no frames, and on JAX a mask turns the quick path off.

    Call arguments:
        sequences: (batch, time, channels), padded at the end.
        lengths: The real frames of each.
    """

    def __init__(self, channels: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = _orthogonal if self.variable_dtype in NARROW else "orthogonal"
        options = {"recurrent_initializer": start, "dtype": self.dtype_policy}
        self.directions = [
            keras.layers.GRU(units, return_sequences=True, name=name, **options)
            for name in ("forward", "backward")
        ]
        for gru in self.directions:
            with keras.name_scope(self.name):
                gru.build((None, None, channels))
        self.built = True

    def call(self, sequences: Any, lengths: Any) -> Any:
        both = (sequences, reverse(sequences, lengths))
        if routes.on_cpu():
            forward, backward = _run_on_cpu([gru.cell for gru in self.directions], both)
        else:
            forward, backward = (gru(x) for gru, x in zip(self.directions, both, strict=True))
        return ops.concatenate([forward, reverse(backward, lengths)], axis=-1)


class LSTM(keras.layers.Layer):
    """Keras's LSTM over (batch, time, channels), which can also go on by one step."""

    def __init__(self, channels: int, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = _orthogonal if self.variable_dtype in NARROW else "orthogonal"
        options = {"recurrent_initializer": start, "dtype": self.dtype_policy}
        self.lstm = keras.layers.LSTM(units, return_sequences=True, name="lstm", **options)
        with keras.name_scope(self.name):
            self.lstm.build((None, None, channels))
        self.built = True

    def call(self, sequences: Any) -> Any:
        if not routes.on_cpu():
            return self.lstm(sequences)
        import tensorflow as tf

        # As for the GRUs: in float32, with the inputs' product taken before the loop.
        kernel, recurrent_kernel, bias = self._wide_weights()
        by_time = tf.transpose(tf.cast(sequences, tf.float32), [1, 0, 2])
        from_inputs = tf.nn.bias_add(project(by_time, kernel), bias)
        zeros = tf.zeros([ops.shape(sequences)[0], self.lstm.units])
        outputs, _ = tf.scan(
            lambda state, gates: _lstm_step(gates, state, recurrent_kernel),
            from_inputs,
            (zeros, zeros),
        )
        return tf.cast(tf.transpose(outputs, [1, 0, 2]), sequences.dtype)

    def step(self, inputs: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        """The output and the cell after (batch, channels) `inputs`. Both are always float32."""
        kernel, recurrent_kernel, bias = self._wide_weights()
        from_inputs = ops.matmul(ops.cast(inputs, "float32"), kernel) + bias
        return _lstm_step(from_inputs, state, recurrent_kernel)

    def _wide_weights(self) -> list[Any]:
        cell = self.lstm.cell
        return [
            ops.cast(w.value, "float32") for w in (cell.kernel, cell.recurrent_kernel, cell.bias)
        ]


def _lstm_step(from_inputs: Any, state: tuple[Any, Any], kernel: Any) -> tuple[Any, Any]:
    write, keep, candidate, read = ops.split(from_inputs + ops.matmul(state[0], kernel), 4, axis=1)
    cell = ops.sigmoid(keep) * state[1] + ops.sigmoid(write) * ops.tanh(candidate)
    return ops.sigmoid(read) * ops.tanh(cell), cell


def _orthogonal(shape: Any, dtype: Any = None) -> Any:
    """Keras's takes a QR decomposition in the weight's own type, which JAX lacks for 16 bits."""
    return ops.cast(keras.initializers.Orthogonal()(shape, "float32"), dtype)


def reverse(sequences: Any, lengths: Any) -> Any:
    """Reverses the real frames, and leaves the padding where it is."""
    if routes.on_tensorflow():
        import tensorflow as tf

        return tf.reverse_sequence(sequences, lengths, seq_axis=1, batch_axis=0)
    times = ops.arange(ops.shape(sequences)[1])[None]
    sources = ops.where(times < lengths[:, None], lengths[:, None] - 1 - times, times)
    return ops.take_along_axis(sequences, sources[..., None], axis=1)


def _run_on_cpu(cells: list[Any], inputs: tuple[Any, Any]) -> list[Any]:
    """Both directions in one loop, in float32, with the inputs' product taken before it.

    Keras's loop multiplies a frame at a time, and in float16, for which a CPU has no quick kernel.
    """
    import tensorflow as tf

    def stacked(tensors: Any) -> Any:
        return tf.cast(tf.stack(tensors), tf.float32)

    kernel, recurrent_kernel, bias = (
        stacked([getattr(cell, name).value for cell in cells])
        for name in ("kernel", "recurrent_kernel", "bias")
    )
    batch, time, channels = ops.shape(inputs[0])
    units = cells[0].units
    from_inputs = tf.matmul(tf.reshape(stacked(inputs), [2, -1, channels]), kernel) + bias[:, :1]
    from_inputs = tf.transpose(tf.reshape(from_inputs, [2, batch, time, 3 * units]), [2, 0, 1, 3])
    recurrent_bias = bias[:, 1:]

    def step(state: Any, from_input: Any) -> Any:
        update, reset, candidate = tf.split(from_input, 3, axis=-1)
        own = tf.split(tf.matmul(state, recurrent_kernel) + recurrent_bias, 3, axis=-1)
        candidate = tf.tanh(candidate + tf.sigmoid(reset + own[1]) * own[2])
        return candidate + tf.sigmoid(update + own[0]) * (state - candidate)

    states = tf.scan(step, from_inputs, tf.zeros([2, batch, units]))
    return tf.unstack(tf.cast(tf.transpose(states, [1, 2, 0, 3]), inputs[0].dtype), 2)
