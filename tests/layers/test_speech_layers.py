import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf.layers import routes
from kerasperf.layers.frame_normalization import FrameNormalization
from kerasperf.layers.recurrent import BidirectionalGRU

LENGTHS = np.array([5, 2, 0], "int32")
REAL = np.arange(5) < LENGTHS[:, None]
TOLERANCE = {"mixed_float16": 5e-3, "mixed_bfloat16": 4e-2}  # of the largest value in a tensor
PRECISIONS = ["float32", *TOLERANCE]


def on_real_frames(layer, call):
    """The outputs, and the gradients to inputs and weights, of random sequences."""
    chance = np.random.default_rng(0)
    inputs = tf.constant(chance.normal(1, 2, (*REAL.shape, 4)), "float32")
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = tf.cast(call(inputs), "float32")
        outputs = outputs[REAL] if len(outputs.shape) == 3 else outputs
        total = tf.reduce_sum(outputs * chance.normal(size=outputs.shape))
    return [outputs, *tape.gradient(total, [inputs, *layer.trainable_weights])]


def assert_all_close(found, expected, precision="float32"):
    for pair in zip(found, expected, strict=True):
        ours, theirs = (tf.convert_to_tensor(tensor).numpy() for tensor in pair)
        if precision == "float32":
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
        else:
            np.testing.assert_allclose(ours, theirs, 0, TOLERANCE[precision] * abs(theirs).max())


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_normalization_is_that_of_the_real_frames_alone(fused, precision, monkeypatch):
    monkeypatch.setattr(routes, "takes", lambda _: fused)
    options = {"momentum": 0.9, "epsilon": 0.3, "gamma_initializer": keras.initializers.Constant(2)}
    ours = FrameNormalization(**options, dtype=precision)
    stock = keras.layers.BatchNormalization(**options)
    for training in (True, False):
        found = on_real_frames(ours, lambda x: ours(x, REAL[..., None], training=training))  # noqa: B023
        expected = on_real_frames(stock, lambda x: stock(x[REAL], training=training))  # noqa: B023
        assert_all_close(
            [*found, *ours.get_weights()], [*expected, *stock.get_weights()], precision
        )

    before = ours.get_weights()
    nothing = ours(np.ones((2, 5, 4)), np.zeros((2, 5, 1), bool), training=True)
    assert np.isfinite(nothing).all()
    assert_all_close(ours.get_weights(), before)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize(
    ("route", "precision"),
    [("gpu", "float32"), ("other backend", "float32"), *(("cpu", name) for name in PRECISIONS)],
)
def test_the_gru_is_keras_own_with_a_mask(route, precision, monkeypatch):
    monkeypatch.setattr(routes, "on_cpu", lambda: route == "cpu")
    monkeypatch.setattr(routes, "on_tensorflow", lambda: route != "other backend")
    ours = BidirectionalGRU(4, 3, dtype=precision)
    stock = keras.layers.Bidirectional(keras.layers.GRU(3, return_sequences=True))
    stock.build((None, None, 4))
    weights = [np.random.default_rng(i).normal(size=w.shape) for i, w in enumerate(ours.weights)]
    ours.set_weights(weights)
    stock.set_weights(weights)
    assert_all_close(
        on_real_frames(ours, lambda x: ours(x, LENGTHS)),
        on_real_frames(stock, lambda x: stock(x, mask=REAL)),
        precision,
    )
