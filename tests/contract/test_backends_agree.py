"""The same training on TensorFlow and on JAX ends on the same weights."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from backends import ON_JAX
from jobs import variables_of
from keras import optimizers
from toy import data, dense_model, embedding_model, fit, token_data

import kerasperf as kp

pytestmark = pytest.mark.integration


def schedule():
    return kp.optimizers.WarmUp(optimizers.schedules.ExponentialDecay(0.05, 1, 0.8), 2)


def trained(model, optimizer, arrays, loss="mse", **options):
    kp.compile(model, optimizer, loss, **options)
    history = fit(model, *arrays, batch_size=5, epochs=2).history
    counts = [model.optimizer.skipped_steps, np.log2(model.optimizer.current_loss_scale)]
    return np.concatenate([*map(np.ravel, model.get_weights()), history["loss"], counts])


def statistics_and_an_overflow():
    (x, y), model = data(), dense_model(keras.layers.BatchNormalization())
    x[7] = np.inf
    optimizer = optimizers.AdamW(schedule(), epsilon=1e-3, global_clipnorm=1.0)
    return trained(model, optimizer, (x, y), loss_scale="dynamic", accumulation_steps=2)


def lazy_adam():
    optimizer = kp.optimizers.LazyAdam(schedule(), epsilon=1e-3)
    return trained(embedding_model(), optimizer, token_data(), steps_per_execution=2)


def novograd_in_larc():
    optimizer = kp.optimizers.LARC(kp.optimizers.NovoGrad(0.05, weight_decay=0.01), 0.1)
    return trained(embedding_model(), optimizer, token_data(), loss_scale="logmax")


def transformer():
    from contract.job_cases import sentences, transformer as create

    loss = kp.models.TokenCrossentropy(0.1)
    return trained(create(), optimizers.SGD(0.1), sentences(), loss, accumulation_steps=2)


CASES = [statistics_and_an_overflow, lazy_adam, novograd_in_larc, transformer]


@pytest.fixture(scope="module")
def on_jax(tmp_path_factory):
    if ON_JAX or importlib.util.find_spec("jax") is None:
        pytest.skip("runs on TensorFlow, with JAX installed")
    path, tests = tmp_path_factory.mktemp("jax") / "results.npz", str(Path(__file__).parents[1])
    environment = {**os.environ, **variables_of("jax"), "PYTHONPATH": tests}
    subprocess.run([sys.executable, __file__, path], env=environment, check=True)
    return dict(np.load(path))


@pytest.mark.parametrize("case", CASES)
def test_in_float32(on_jax, case):
    np.testing.assert_allclose(on_jax[case.__name__], case(), atol=1e-4, rtol=0)


if __name__ == "__main__":
    np.savez(sys.argv[1], **{case.__name__: case() for case in CASES})
