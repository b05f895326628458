"""Dropout with cheaper masks."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes

_LEVELS = 2**16


class CheapDropout(keras.layers.Layer):
    """Dropout that draws 16 random bits an element, not a float32.

    The rate is rounded to a multiple of 2**-16, and the survivors are scaled to match.
    """

    def __init__(self, rate: float, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.rate = rate
        if rate:
            self.seed_generator = keras.random.SeedGenerator()
        self.built = True

    def call(self, inputs: Any, training: bool | None = False) -> Any:
        if not training or not self.rate:
            return inputs
        if (hashed := hashed_dropout(inputs, self.rate, self.seed_generator)) is not None:
            return hashed
        if not routes.on_tensorflow():
            return keras.random.dropout(inputs, self.rate, seed=self.seed_generator)
        import tensorflow as tf

        dropped = min(round(self.rate * _LEVELS), _LEVELS - 1)
        size = tf.size(inputs)
        seed = tf.cast(self.seed_generator.next() % tf.int32.max, "int32")  # XLA wants int32
        words = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, dtype="int32")
        draws = tf.reshape(tf.bitcast(words, "int16"), [-1])[:size]
        keep = tf.reshape(draws >= dropped - _LEVELS // 2, ops.shape(inputs))
        return inputs * (tf.cast(keep, inputs.dtype) * (_LEVELS / (_LEVELS - dropped)))


def hashed_dropout(inputs: Any, rate: float, seed: keras.random.SeedGenerator) -> Any:
    """None unless that path is being tried, and takes these inputs."""
    if not (routes.tries("dropout") and routes.takes(inputs)):
        return None
    from kerasperf.layers.gpu import dropout

    if not routes.is_dense(inputs) or inputs.size > dropout.LARGEST:
        return None
    return dropout.dropout(inputs, dropout.key_of(seed.next()), rate)
