import keras
import numpy as np
import pytest

from kerasperf.optimizers import WarmUp


def test_warm_up_rises_then_follows_the_schedule_from_step_zero():
    schedule = WarmUp(keras.optimizers.schedules.CosineDecay(0.4, 10), steps=4)
    restored = keras.optimizers.schedules.deserialize(
        keras.optimizers.schedules.serialize(schedule)
    )
    expected = [0.1, 0.2, 0.3, 0.4, *(0.2 * (1 + np.cos(np.pi * np.arange(4, 11) / 10)))]
    assert [float(restored(step)) for step in range(11)] == pytest.approx(expected, abs=1e-6)


def test_a_constant_with_no_warm_up():
    assert float(WarmUp(0.5, steps=0)(0)) == 0.5
