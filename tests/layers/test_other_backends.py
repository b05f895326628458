"""Off TensorFlow the layers are Keras's own code, and need nothing of TensorFlow's."""

import importlib.util
import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy as np
import kerasperf as kp

keras.utils.set_random_seed(0)
images = keras.Input((8, 8, 3))
x = kp.layers.Conv2D(3, 3, margin=1)(images)
x = kp.layers.BatchNormalization(relu=True)(x, residual=images)
x = kp.layers.AveragePooling2D(2)(kp.layers.MaxPooling2D(3, 2, margin=1)(x))
x = kp.layers.Conv1D(1, 4)(keras.layers.Reshape((4, 3))(x))
model = keras.Model(images, keras.layers.Flatten()(x))
model.compile(keras.optimizers.Adam(0.03), "mse")
x = np.random.default_rng(0).standard_normal((4, 8, 8, 3))
losses = model.fit(x, np.arange(4.0), epochs=40, verbose=0).history["loss"]
assert losses[-1] < losses[0] / 10, losses
assert kp.models.create("resnet20", image_size=8)(x).shape == (4, 10)
"""


def test_the_layers_train_without_tensorflow():
    backend = next(filter(importlib.util.find_spec, ["jax", "torch"]), None)
    if backend is None:
        pytest.skip("neither JAX nor PyTorch is installed")
    environment = os.environ | {"KERAS_BACKEND": backend}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
