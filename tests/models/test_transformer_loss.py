import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf import InputError
from kerasperf.models.transformer_loss import TokenCrossentropy

LABELS = np.array([[2, 5, 6, 1], [2, 1, 0, 0], [0, 0, 0, 0]])
LOGITS = np.random.default_rng(0).normal(0, 3, (3, 4, 7)).astype("float32")


def value_and_gradient(loss, labels, logits, xla=False):
    @tf.function(jit_compile=xla)
    def compute(labels, logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            value = loss(labels, logits)
        return value, tape.gradient(value, logits)

    return [result.numpy() for result in compute(tf.constant(labels), tf.constant(logits))]


@pytest.mark.parametrize("smoothing, xla", [(0.0, False), (0.1, False), (0.1, True)])
def test_is_the_mean_divergence_from_the_smoothed_labels(smoothing, xla):
    wanted = np.where(np.eye(7, dtype=bool)[LABELS], 1 - smoothing, smoothing / 6)
    predicted = np.exp(np.float64(LOGITS)) / np.exp(np.float64(LOGITS)).sum(-1, keepdims=True)
    divergence = (wanted * np.log(np.maximum(wanted, 1e-300) / predicted)).sum(-1)
    real = LABELS != 0

    loss = TokenCrossentropy(smoothing)
    value, gradient = value_and_gradient(loss, LABELS, LOGITS, xla)
    assert value == pytest.approx(divergence[real].mean(), rel=1e-5)
    np.testing.assert_allclose(gradient, (predicted - wanted) * real[..., None] / 6, atol=1e-6)
    assert loss.batch_weight(LABELS).numpy() == np.float32(6)


def test_padding_alone_scores_zero():
    value, gradient = value_and_gradient(TokenCrossentropy(), 0 * LABELS, LOGITS)
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


def test_the_largest_float16_logits_are_safe():
    logits = np.float16(np.sign(LOGITS) * 65504)
    value, gradient = value_and_gradient(TokenCrossentropy(), LABELS, logits)
    assert value.dtype == "float32" and 1e3 < value < 2 * 65504
    assert np.isfinite(gradient).all()


def test_sample_weights_scale_each_sentence():
    loss = TokenCrossentropy()
    weighted = loss(LABELS, LOGITS, sample_weight=np.float32([[3], [0], [1]]))
    assert float(weighted) == pytest.approx(3 * float(loss(LABELS[:1], LOGITS[:1])) * 4 / 6)


def test_survives_serialisation_and_refuses_a_bad_rate():
    copy = keras.losses.deserialize(keras.losses.serialize(TokenCrossentropy(0.2)))
    assert copy.label_smoothing == 0.2
    with pytest.raises(InputError, match="label_smoothing"):
        TokenCrossentropy(1.0)
