"""Which GPU paths are on without being named, and where."""

import dataclasses

import keras
import numpy as np
import pytest
from backends import jax_only

import kerasperf as kp
from kerasperf.layers import routes
from kerasperf.runtime import devices, gpu_paths, settings

pytestmark = pytest.mark.backends


def test_they_need_16_bits_and_a_recent_card():
    hopper, turing = (devices.describe_gpu("NVIDIA", found, 0) for found in ((9, 0), (7, 5)))
    chosen = gpu_paths.defaults("mixed_float16", hopper)
    assert {"batch_norm", "pallas_attention"} <= set(chosen) and "folding" not in chosen
    assert gpu_paths.defaults("float32", hopper) == ()
    assert gpu_paths.defaults("mixed_float16", turing) == ()
    assert gpu_paths.defaults("mixed_bfloat16", devices.Device("CPU", "", ("bfloat16",))) == ()


def test_an_unknown_path_is_refused():
    with pytest.raises(kp.InputError, match="`gpu_paths` must be one of .*'batchnorm'"):
        gpu_paths.parse("stem, batchnorm")


class _OwnLoss(keras.Sequential):
    def compute_loss(self, *given, **named):
        return super().compute_loss(*given, **named)


@jax_only
@pytest.mark.parametrize(("kind", "in_fit"), [(keras.Sequential, True), (_OwnLoss, False)])
def test_only_the_training_step_of_keras_takes_them(kind, in_fit, monkeypatch):
    auto = {"gpu_paths": ("dropout",), "gpu_paths_are_auto": True}
    monkeypatch.setattr(settings, "_current", dataclasses.replace(settings.current(), **auto))
    seen, x = [], np.ones((4, 2), "float32")
    witness = keras.layers.Lambda(lambda x: seen.append(routes.tries("dropout")) or x, (2,))
    model = kind([keras.Input((2,)), witness, keras.layers.Dense(2)])
    kp.compile(model, "sgd", "mse")
    model.fit(x, x, verbose=0)
    assert seen.pop() == in_fit
    seen.clear()
    model.evaluate(x, x, verbose=0)
    model.predict(x, verbose=0)
    assert seen and not any(seen)
