"""Models whose activations outweigh all else, and budgets that count nothing but the model."""

import contextlib
from unittest import mock

import keras
import numpy as np
from backends import ON_JAX
from keras import layers
from toy import seeded

from kerasperf.training.memory import room

MIB = 2**20


@contextlib.contextmanager
def counting_only_the_model():
    overhead = "kerasperf.backend.tensorflow.memory._BYTES_OF_OP"
    with (
        mock.patch.object(room.memory, "host_bytes", lambda **_: 0),
        mock.patch.object(room.allocator, "give_back", lambda: None),
        contextlib.nullcontext() if ON_JAX else mock.patch(overhead, 0),
    ):
        yield


def tower(depth=8, width=32, middle=lambda x: x, **options):
    """For sequences of any length. On 8 of 128 positions, each of its tensors takes 128 KiB."""
    keras.utils.set_random_seed(0)
    x = tokens = keras.Input((None,), dtype="int32", **options)
    x = layers.Embedding(20, width, mask_zero=True)(x)
    for _ in range(depth):
        x = layers.Dense(width, "tanh")(middle(x))
    model = seeded(keras.Model(tokens, layers.Dense(2)(x)))
    for weight in model.trainable_weights[1:]:
        weight.assign(weight * 0.4)
    return model


def sequences(rows, length, seed=0):
    """Each is padded from another place on, so that the rows count by different amounts."""
    rng = np.random.default_rng(seed)
    is_real = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    tokens = (rng.integers(1, 20, (rows, length)) * is_real).astype("i4")
    return tokens, rng.normal(size=(rows, length, 2)).astype("f4")


def sgd():
    return keras.optimizers.SGD(0.05, momentum=0.9)


def trained(model, batches, **options):
    """Returns the history."""
    options = {"verbose": 0, "shuffle": False, "steps_per_epoch": len(batches), **options}
    return model.fit((batch for batch in batches * options.get("epochs", 1)), **options).history
