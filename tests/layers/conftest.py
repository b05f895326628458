import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf.runtime import devices, settings

# Of the largest value in a tensor: a few roundings in each precision.
TOLERANCE = {"float32": 2e-5, "mixed_float16": 3e-3, "mixed_bfloat16": 3e-2}


def _step(layer, x, upstream, mode, call):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, **call)
        return y, tape.gradient(y, [x, *layer.trainable_weights], tf.cast(upstream, y.dtype))

    if mode != "eager":
        known = {"static": x.shape, "xla": x.shape, "batch": (None, *x.shape[1:])}
        channels = 1 if getattr(layer, "data_format", "") == "channels_first" else x.ndim - 1
        unknown = [n if axis == channels else None for axis, n in enumerate(x.shape)]
        spec = tf.TensorSpec(known.get(mode, unknown))
        step = tf.function(step, [spec], jit_compile=mode == "xla", autograph=False)
    y, gradients = step(tf.constant(x))
    return y, [y, *gradients, *layer.non_trainable_weights]


@pytest.fixture
def assert_matches():
    """Compares outputs, gradients and statistics with those of a stock layer in float32.

    Every number is one that all three precisions hold exactly, so only the sums may differ.
    """

    def check(fast, stock, shape, mode="eager", **call):
        random = np.random.default_rng(0)

        def numbers(shape):
            return (random.integers(-120, 120, shape) / 64).astype("float32")

        x = numbers(shape)
        fast.build(shape)
        stock.build(shape)
        weights = [numbers(weight.shape) for weight in stock.weights]
        weights = [
            abs(value) + 0.5 if "variance" in weight.name else value
            for weight, value in zip(stock.weights, weights, strict=True)
        ]
        fast.set_weights(weights)
        stock.set_weights(weights)
        assert fast.compute_output_shape(shape) == stock.compute_output_shape(shape)
        upstream = numbers(stock.compute_output_shape(shape))
        y, found = _step(fast, x, upstream, mode, call)
        _, expected = _step(stock, x, upstream, "eager", call)
        assert y.dtype.name == fast.compute_dtype
        for ours, theirs in zip(found, expected, strict=True):
            ours, theirs = (np.asarray(keras.ops.cast(t, "float32")) for t in (ours, theirs))
            assert ours.shape == theirs.shape
            tolerance = TOLERANCE[fast.dtype_policy.name] * abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)

    return check


@pytest.fixture
def use_device(monkeypatch):
    """Makes the layers believe in a device of the given kind and units."""

    def use(kind, *fast_dtypes):
        device = devices.Device(kind, "made up", fast_dtypes)
        chosen = dataclasses.replace(settings.current(), device=device)
        monkeypatch.setattr(settings, "current", lambda: chosen)

    return use


@pytest.fixture
def training_ops():
    """The ops of a layer's forward and backward pass."""

    def ops(layer, shape):
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True)
            return tape.gradient(y, [x, *layer.trainable_weights])

        layer.build(shape)
        traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec(shape))
        return traced.graph.get_operations()

    return ops
