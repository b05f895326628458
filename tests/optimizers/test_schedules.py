import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf.optimizers import PolynomialDecay, WarmUp


def test_warm_up_rises_then_follows_the_schedule_from_step_zero():
    schedule = WarmUp(keras.optimizers.schedules.CosineDecay(0.4, 10), steps=4)
    restored = keras.optimizers.schedules.deserialize(
        keras.optimizers.schedules.serialize(schedule)
    )
    expected = [0.1, 0.2, 0.3, 0.4, *(0.2 * (1 + np.cos(np.pi * np.arange(4, 11) / 10)))]
    assert [float(restored(step)) for step in range(11)] == pytest.approx(expected, abs=1e-6)


def test_a_constant_with_no_warm_up():
    assert float(WarmUp(0.5, steps=0)(0)) == 0.5


@pytest.mark.parametrize("total", [7, 10])
def test_polynomial_decay_with_warm_up_stays_finite_at_its_end_under_xla(total):
    decay = PolynomialDecay(0.4, total, 0.1, power=0.5)
    schedule = tf.function(WarmUp(decay, steps=2), jit_compile=True)
    steps = np.arange(total + 2)
    expected = [0.2, 0.4, *(0.3 * np.sqrt(1 - np.minimum(steps[2:] / total, 1)) + 0.1)]
    assert [float(schedule(tf.constant(s))) for s in steps] == pytest.approx(expected, abs=1e-4)
