"""Scripts that follow the number of processes, resumed in one after a run of two workers.

The model counts how often each example is trained on. Virtual workers stand for the stopped job.
"""

import itertools

import keras
import numpy as np
import pytest
from keras import ops
from stopped_fits import At, Crash

import kerasperf as kp
from kerasperf.distribute import job

pytestmark = [pytest.mark.backends, pytest.mark.integration]
X, Y = np.eye(24, dtype="f4"), np.zeros((24, 1), "f4")


class Total(keras.losses.Loss):
    def __init__(self):
        super().__init__(reduction="sum")

    def call(self, y, predicted):
        return ops.sum(predicted, axis=1)


def batches(rows):
    for start in itertools.cycle(range(0, 24, rows)):
        yield X[start : start + rows], Y[start : start + rows]


def scaled_rate(size):
    rate = keras.optimizers.schedules.ExponentialDecay(0.5 * size, 10, 1.0)
    return kp.optimizers.WarmUp(rate, 0), {"x": X, "y": Y, "batch_size": 2}


def divided_batch(size):
    return 1.0, {"x": X, "y": Y, "batch_size": 4 // size}


def divided_batch_of_a_generator(size):
    return 1.0, {"x": batches(4 // size), "steps_per_epoch": 6 * size}


def steps_of_each_worker(size):
    return 1.0, {"x": batches(2), "steps_per_epoch": 12 if size == 2 else 6}


def run(script, size, *callbacks):
    rate, data = script(size)
    counts = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((24,)), counts])
    kp.compile(model, keras.optimizers.SGD(rate), Total())
    model.fit(**data, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model


@pytest.mark.parametrize(
    "script", [scaled_rate, divided_batch, divided_batch_of_a_generator, steps_of_each_worker]
)
def test_each_example_counts_once_an_epoch_in_as_many_steps(script, tmp_path):
    with job.restoring_virtual(), pytest.raises(Crash):
        job.set_virtual(job.Virtual(2, is_exact=False))
        run(script, 2, kp.callbacks.Checkpoint(tmp_path, every=1), At(2, 3))
    model = run(script, 1, kp.callbacks.Checkpoint(tmp_path, every=1), rest := At())
    assert rest.seen == [(2, 3), (2, 4), (2, 5), (2, 6)]
    np.testing.assert_allclose(-model.get_weights()[0], 2, rtol=1e-6)
    if script is scaled_rate:
        model.fit(X, Y, batch_size=2, verbose=0, callbacks=[later := At()])
        assert len(later.seen) == 6 and kp.virtual_size() == 1
