"""Models that are sound in float32 and not in float16. Build them under the policy in question."""

import keras
import numpy as np
from keras import layers, ops
from toy import data, seeded


def magnitudes(count=24, scale=1.0):
    x, y = data(count)
    return x * np.float32(scale), y


def squared(name="energy"):
    """Its square overflows from 256 on."""
    return layers.Lambda(lambda x: ops.log(1 + ops.square(x)) / 10, name=name)


@keras.saving.register_keras_serializable("overflow_tests")
class Energy(layers.Layer):
    def call(self, x):
        return ops.log(1e4 + ops.square(x)) / 10 + x / 1e4


def chain(*middle):
    ends = layers.Dense(8, name="first"), layers.Dense(2, name="last")
    return seeded(keras.Sequential([keras.Input((4,)), ends[0], *middle, ends[1]]))


def energy_model():
    return chain(Energy(name="energy"))


@keras.saving.register_keras_serializable("overflow_tests")
class OwnCall(keras.Model):
    """Its layers are made as it is built, and their names are made up."""

    def build(self, shape):
        start = keras.initializers.Constant(np.linspace(-1, 1, 16).reshape(4, 4))
        self.bands = layers.Dense(4, kernel_initializer=start)
        self.head = layers.Dense(2, kernel_initializer="ones")
        self.bands.build(shape)
        self.head.build(shape)

    def call(self, x):
        return self.head(ops.log(1e4 + ops.square(self.bands(x))) / 10)


def in_float32(model):
    """The names of the layers that compute in it."""
    found = [one for one in model._flatten_layers() if not isinstance(one, layers.InputLayer)]
    return {one.name for one in found if one.compute_dtype == "float32"}
