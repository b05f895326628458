import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf.layers.attention import SelfAttention, padding_bias
from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.transformer_norm import LayerNorm


@pytest.mark.parametrize(
    "policy, tolerance", [("float32", 1e-5), ("mixed_float16", 1e-2), ("mixed_bfloat16", 1e-1)]
)
def test_layer_norm_and_its_gradients_match_keras(policy, tolerance):
    chance = np.random.default_rng(0)
    ours = LayerNorm(7, dtype=policy)
    stock = keras.layers.LayerNormalization(epsilon=1e-6, dtype=policy)
    stock.build((None, None, 7))
    weights = list(chance.normal(size=(2, 7)))
    inputs, upstream = tf.cast(chance.normal(1, 2, size=(2, 3, 5, 7)), ours.compute_dtype)
    results = []
    for layer in (ours, stock):
        layer.set_weights(weights)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs)
        results.append([outputs, *tape.gradient(outputs, [inputs, *layer.weights], upstream)])
    for mine, theirs in zip(*results, strict=True):
        assert mine.dtype == theirs.dtype
        np.testing.assert_allclose(np.float32(mine), np.float32(theirs), atol=tolerance)


def test_layer_norm_takes_the_largest_float16_values():
    outputs = LayerNorm(2, dtype="mixed_float16")(np.float16([[65504, -65504], [65504, 65504]]))
    np.testing.assert_array_equal(outputs, [[1, -1], [0, 0]])


def test_attention_with_huge_scores_hides_padding_and_stays_finite():
    layer = SelfAttention(8, 2, 0.0, dtype="mixed_float16")
    layer.output_kernel.assign(np.eye(8))
    layer.kernel.assign(np.tile(np.eye(8), 3))
    # The padded key's score is higher than the real one's by 1.8e9.
    inputs = tf.constant(np.float16([[[3e4] * 8, [6e4] * 8]] * 2))
    outputs = layer(inputs, padding_bias(np.array([[True, False], [False, False]]))).numpy()
    np.testing.assert_array_equal(outputs[0], 3e4)
    assert np.isfinite(outputs[1]).all()


@pytest.mark.parametrize("xla", [False, True])
def test_dropout_drops_its_rate_afresh_and_repeats_from_a_restored_state(xla):
    layer = CheapDropout(0.3)
    drop = tf.function(lambda x: layer(x, training=True), jit_compile=xla)
    ones = tf.ones((301, 333))  # an odd number of elements
    state = [variable.numpy() for variable in layer.variables]
    first, second = drop(ones).numpy(), drop(ones).numpy()
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.7], rtol=1e-4)
    dropped = first.ravel() == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.005)
    assert (dropped[1:] & dropped[:-1]).mean() == pytest.approx(0.09, abs=0.004)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.09, abs=0.004)

    for variable, value in zip(layer.variables, state, strict=True):
        variable.assign(value)
    np.testing.assert_array_equal(drop(ones), first)
    np.testing.assert_array_equal(layer(ones), 1)
