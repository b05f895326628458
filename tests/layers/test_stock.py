"""The fast calls of Keras's own layers, against those layers as they come."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerasperf.layers import stock

POLICIES = [("float32", 2e-5), ("mixed_float16", 1e-2)]


def normal(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).standard_normal(shape, "float32"))


def results(layer, inputs, options):
    """The outputs, their gradients, and the gradients of a penalty on those."""
    sources = [*inputs, *(weight.value for weight in layer.trainable_weights)]
    with tf.GradientTape() as outer:
        outer.watch(inputs)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tf.cast(layer(*inputs, **options), "float32")
            loss = tf.reduce_sum(outputs * normal(*outputs.shape, seed=9))
        gradients = tape.gradient(loss, sources)
        penalty = tf.reduce_sum(gradients[0] ** 2)
    second = outer.gradient(penalty, sources, unconnected_gradients="zero")
    return [
        tf.concat([tf.reshape(t, [-1]) for t in ts], 0) for ts in ([outputs], gradients, second)
    ]


def assert_same(make, inputs, policy="float32", tolerance=2e-5, traced=False, **options):
    reference, fast = make("float32"), make(policy)
    reference(*inputs, **options), fast(*inputs, **options)
    weights = [0.3 * normal(*w.shape, seed=n) for n, w in enumerate(reference.weights)]
    for layer in (reference, fast):
        layer.set_weights([weight.numpy() for weight in weights])
    for member in fast._flatten_layers():
        stock.speed_up(member)
    run = tf.function(results, autograph=False) if traced else results
    for found, wanted in zip(
        run(fast, inputs, options), results(reference, inputs, options), strict=True
    ):
        assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize(("policy", "tolerance"), POLICIES)
@pytest.mark.parametrize(
    ("kind", "arguments", "shape"),
    [
        (layers.Dense, {"units": 5, "activation": "tanh"}, (3, 4, 6)),
        (layers.Dense, {"units": 5, "use_bias": False}, (3, 6)),
        (layers.LayerNormalization, {"epsilon": 0.1}, (3, 4, 6)),
        (layers.LayerNormalization, {"center": False, "scale": False}, (3, 6)),
        (layers.LayerNormalization, {"axis": (1, 2)}, (3, 4, 6)),
        (layers.DepthwiseConv1D, {"kernel_size": 4, "depth_multiplier": 2}, (2, 9, 3)),
        (layers.DepthwiseConv2D, {"kernel_size": 3, "activation": "tanh"}, (2, 7, 8, 3)),
        (layers.DepthwiseConv2D, {"kernel_size": 5, "strides": 2, "padding": "same"}, (2, 7, 8, 3)),
        (layers.DepthwiseConv2D, {"kernel_size": (2, 4), "dilation_rate": 2}, (2, 7, 9, 3)),
    ],
)
def test_values_and_two_orders_of_gradient(kind, arguments, shape, policy, tolerance):
    assert_same(lambda dtype: kind(**arguments, dtype=dtype), [normal(*shape)], policy, tolerance)


def test_layer_norm_has_a_second_gradient_in_a_graph():
    assert_same(lambda dtype: layers.LayerNormalization(), [normal(3, 4, 6)], traced=True)


@pytest.mark.parametrize(
    ("equation", "output_shape", "bias_axes"),
    [
        ("abc,cde->abde", (None, 2, 5), "de"),
        ("abc,cde->abde", (None, 2, 5), "d"),
        ("abc,cd->abd", (4, 5), "bd"),
        ("abc,bcd->ad", (5,), "d"),
        ("...x,xy->...y", (5,), "y"),
        ("abc,cbd->ad", (5,), None),
        ("abc,dc->abd", (4, 5), None),
        ("abc,bcd->abd", (4, 5), None),
        ("abc,cd->adb", (5, 4), None),
    ],
)
def test_any_equation(equation, output_shape, bias_axes):
    def make(dtype):
        return layers.EinsumDense(equation, output_shape, "tanh", bias_axes)

    assert_same(make, [normal(3, 4, 4)])


def some_rows_see_nothing():
    mask = np.random.default_rng(3).random((2, 5, 7)) < 0.6
    mask[0, 2] = mask[1, 0] = False
    return tf.constant(mask)


@pytest.mark.parametrize(("policy", "tolerance"), POLICIES)
@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_causal_mask": True},
        {"attention_mask": some_rows_see_nothing()},
        {"attention_mask": some_rows_see_nothing()[0], "use_causal_mask": True},
    ],
)
def test_attention(options, rate, policy, tolerance):
    def make(dtype):
        return layers.MultiHeadAttention(3, 4, 4 + bool(rate), dropout=rate, dtype=dtype)

    assert_same(make, [normal(2, 5, 6), normal(2, 7, 8, seed=1)], policy, tolerance, **options)


def test_attention_drops_what_keras_drops():
    def make(dtype):
        return layers.MultiHeadAttention(3, 4, dropout=0.3, seed=1)

    assert_same(make, [normal(2, 5, 6), normal(2, 7, 8, seed=1)], training=True)


def test_attention_still_returns_its_scores():
    stock.speed_up(layer := layers.MultiHeadAttention(3, 4))
    _, scores = layer(normal(2, 5, 6), normal(2, 7, 8), return_attention_scores=True)
    np.testing.assert_allclose(np.sum(scores, axis=3), np.ones((2, 3, 5)), rtol=1e-5)


@pytest.mark.parametrize("layer", [layers.LayerNormalization(), layers.Dense(3)])
def test_a_trace_may_know_no_size(layer):
    wanted = layer(x := normal(2, 5, 8))
    stock.speed_up(layer)
    traced = tf.function(layer.call, input_signature=[tf.TensorSpec([None] * 3)])
    np.testing.assert_allclose(traced(x), wanted, atol=1e-5)
