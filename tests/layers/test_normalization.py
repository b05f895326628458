import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf import layers


def pair(precision="float32", **arguments):
    arguments = {"momentum": 0.5, **arguments}
    fast = layers.BatchNormalization(**arguments, dtype=precision)
    return fast, keras.layers.BatchNormalization(**arguments)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", ["eager", "batch", "xla"])
@pytest.mark.parametrize("precision", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_matches_keras(assert_matches, precision, mode, training):
    assert_matches(*pair(precision), (2, 3, 5, 7), mode, training=training)


@pytest.mark.parametrize(
    ("arguments", "shape", "fused"),
    [
        ({"axis": 1}, (2, 3, 5, 7), True),
        ({}, (2, 5, 7), True),
        ({"axis": -2}, (2, 5, 7), True),
        ({"scale": False}, (2, 3, 5, 7), True),
        ({"center": False, "epsilon": 1e-7}, (2, 3, 5, 7), True),
        ({"trainable": False}, (2, 3, 5, 7), True),
        ({"axis": 2}, (2, 3, 5, 7), False),
        ({"synchronized": True}, (2, 3, 5, 7), False),
        ({"renorm": True}, (2, 3, 5, 7), False),
        ({}, (6, 7), False),
        ({}, (2, 2, 3, 2, 7), False),
    ],
)
def test_every_option_matches_keras(assert_matches, training_ops, arguments, shape, fused):
    fast, stock = pair(**arguments)
    assert fast.get_config() | {"name": ""} == stock.get_config() | {"name": ""}
    assert_matches(fast, stock, shape, "batch", training=True)
    kinds = {op.type for op in training_ops(pair(**arguments)[0], shape)}
    assert ("FusedBatchNormV3" in kinds) == fused


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("with_residual", [True, False])
def test_the_sum_and_the_relu_match_separate_layers(assert_matches, with_residual, training):
    x = keras.Input((3, 5, 7))
    fast, stock = layers.BatchNormalization(relu=True), keras.layers.BatchNormalization()
    ours = fast(x, residual=x * x) if with_residual else fast(x)
    theirs = keras.layers.ReLU()(stock(x) + x * x if with_residual else stock(x))
    models = keras.Model(x, ours), keras.Model(x, theirs)
    assert_matches(*models, (2, 3, 5, 7), "batch", training=training)


def test_float16_with_the_channels_first(assert_matches):
    assert_matches(*pair("mixed_float16", axis=1), (2, 3, 5, 7), "batch", training=True)


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_sequences_of_unknown_length(assert_matches, precision):
    assert_matches(*pair(precision), (2, 5, 7), "dynamic", training=True)


@pytest.mark.parametrize("with_residual", [True, False])
def test_masked_steps_stay_out_of_the_statistics(with_residual):
    x = keras.layers.Masking()(np.array([[[2.0], [4.0], [0.0]]], "float32"))
    layer = layers.BatchNormalization(momentum=0)
    layer(x, training=True, **({"residual": tf.zeros_like(x)} if with_residual else {}))
    np.testing.assert_allclose(layer.moving_mean, [3], rtol=1e-5)


def test_a_large_mean_and_a_single_value_give_the_right_variance():
    x = 1000 + np.random.default_rng(0).standard_normal((4, 9, 9, 3), "float32")
    layer = layers.BatchNormalization(momentum=0)
    layer(x, training=True)
    np.testing.assert_allclose(layer.moving_variance, x.astype(float).var((0, 1, 2)), rtol=1e-3)
    layer(x[:1, :1, :1], training=True)
    np.testing.assert_array_equal(layer.moving_variance, [0, 0, 0])


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_an_overflow_reaches_the_gradients(precision):
    x = np.ones((2, 2, 2, 2), "float32")
    x[0, 0, 0, 0] = np.inf
    layer = layers.BatchNormalization(momentum=0.5, relu=True, dtype=precision)
    layer.build(x.shape)

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.gamma)

    assert np.isfinite(step(x)).tolist() == [False, True]


def test_a_float16_output_overflows():
    large = keras.initializers.Constant(1e5)
    layer = layers.BatchNormalization(gamma_initializer=large, dtype="mixed_float16")
    y = layer(np.array([-1, 1], "float32").reshape(2, 1, 1, 1), training=True)
    np.testing.assert_array_equal(np.ravel(y), [-np.inf, np.inf])


def test_a_gpu_gets_float16_in_its_own_layout(training_ops, use_device):
    use_device("GPU", "float16")
    ops = training_ops(pair("mixed_float16", axis=1)[0], (2, 3, 5, 7))
    (fused,) = (op for op in ops if op.type == "FusedBatchNormV3")
    assert (fused.inputs[0].dtype, fused.get_attr("data_format")) == (tf.float16, b"NCHW")
    assert "Transpose" not in {op.type for op in ops}
