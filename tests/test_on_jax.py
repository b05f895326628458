"""The layers, the models and Throughput on Keras's JAX backend. `make test-jax` runs these."""

import importlib.util
import json

import keras
import numpy as np
import pytest

import kerasperf as kp
from kerasperf.models.transformer import Transformer

pytestmark = pytest.mark.skipif(keras.config.backend() != "jax", reason="run `make test-jax`")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def assert_learns(model, loss, x, y):
    model.compile(keras.optimizers.Adam(0.02), loss)
    losses = model.fit(x, y, epochs=40, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.usefixtures("restored_process")
def test_init_sets_the_precision_with_no_tensorflow_installed():
    assert importlib.util.find_spec("tensorflow") is None
    assert kp.init("mixed_bfloat16").xla
    assert keras.config.dtype_policy().name == "mixed_bfloat16"


def test_the_layers_train():
    images = keras.Input((8, 8, 3))
    x = kp.layers.Conv2D(3, 3, margin=1)(images)
    x = kp.layers.BatchNormalization(relu=True)(x, residual=images)
    x = kp.layers.AveragePooling2D(2)(kp.layers.MaxPooling2D(3, 2, margin=1)(x))
    x = keras.layers.Conv1D(1, 4)(keras.layers.Reshape((4, 3))(x))
    model = kp.accelerate(keras.Model(images, keras.layers.Flatten()(x)))
    assert_learns(model, "mse", normal(4, 8, 8, 3), np.arange(4.0))


def test_a_resnet_trains():
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = kp.models.create("resnet20", image_size=8)
    assert_learns(model, loss, normal(4, 8, 8, 3), np.arange(4))


def test_a_transformer_trains():
    ids = np.array([[4, 5, 6], [7, 8, 0]])
    model = Transformer(12, 16, 16, heads=2, depth=1, dropout=0)
    assert_learns(model, kp.models.TokenCrossentropy(), (ids, ids), ids)


@pytest.mark.parametrize("name", ["jasper_tiny", "deepspeech2_small"])
def test_a_speech_model_trains(name):
    model = kp.models.create(name, features=8, width=1 / 16, dropout=0)
    clips = normal(2, 12, 8), np.array([12, 7])
    assert_learns(model, kp.models.CTCLoss(), clips, np.array([[1, 1], [2, -1]]))


@pytest.mark.parametrize(
    ("steps_per_execution", "count_objects"), [(1, None), (4, None), (2, lambda b: (1, b[0].size))]
)
def test_throughput_counts(steps_per_execution, count_objects):
    x, y = np.ones((43, 4), "f4"), np.zeros((43, 1), "f4")
    x[0] = np.nan
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    throughput = kp.callbacks.Throughput(count_objects=count_objects)
    model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=[throughput])
    summary = throughput.summary
    counts = [summary[key] for key in ("steps", "samples", "skipped_steps", "loss_scale")]
    assert counts == [12, 86, 2, 16]
    assert summary["samples_per_second"] > 0 and summary["time_shares"]["input"] > 0
    assert summary["arithmetic"]["flops_per_second"] is None
    json.dumps(summary, allow_nan=False)
