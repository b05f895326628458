"""Stock layers give their own results under `kp.init`, and never meet oneDNN's reference loops."""

import os
import re
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from kerasperf.layers import routes
from kerasperf.layers.cpu import stock_convolutions

CASES = [
    ("Conv1D(3, 15, strides=2, padding='same')", (40, 2)),
    ("Conv1D(3, 14, dilation_rate=2, padding='causal')", (40, 2)),
    ("Conv1D(3, 3, dilation_rate=2, padding='same')", (9, 2)),
    ("Conv2D(3, (2, 16), padding='same', data_format='channels_first')", (2, 5, 20)),
    ("Conv2D(3, 3, strides=(2, 1), padding='same')", (6, 7, 2)),
    ("DepthwiseConv2D((2, 15), strides=2, padding='same', depth_multiplier=2)", (5, 20, 2)),
    ("Conv2D(3, 3, strides=2, padding='same')", (2, 1, 2)),
    ("Conv1D(3, 7, padding='same')", (4, 2)),
    ("DepthwiseConv2D(3, padding='same')", (2, 2, 2)),
    ("DepthwiseConv2D(5, strides=2, padding='same')", (9, 8, 2)),
    ("SeparableConv1D(3, 15, dilation_rate=2, padding='same')", (40, 2)),
    ("SeparableConv2D(3, 3)", (6, 7, 2)),
    ("Conv1DTranspose(3, 16, strides=5, padding='same')", (7, 2)),
    ("Conv2DTranspose(3, (2, 15), strides=3, output_padding=1)", (3, 4, 2)),
    ("Conv2DTranspose(3, (1, 3), strides=2, padding='same')", (3, 4, 2)),
]


def with_gradients(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
        loss = tf.reduce_sum(tf.sin(y))
    return [y, *tape.gradient(loss, [x, *layer.trainable_weights])]


@pytest.mark.parametrize(("batch", "sizes_are_known"), [(1, True), (1, False), (2, False)])
@pytest.mark.parametrize(("source", "shape"), CASES)
def test_results_and_gradients_are_the_stock_ones(source, shape, batch, sizes_are_known):
    layer = eval(source, vars(layers))
    x = tf.constant(np.random.default_rng(0).normal(size=(batch, *shape)), "float32")
    layer.build(x.shape)
    unknown = [None] * len(shape)
    unknown.insert(1 if "first" in source else len(shape), 2)
    spec = tf.TensorSpec(x.shape if sizes_are_known else unknown)

    def one_step_on_data(x):
        return with_gradients(layer, x)

    with mock.patch.object(routes, "is_slow_on_one_image", lambda: True):
        ours = tf.function(one_step_on_data).get_concrete_function(spec)
    stock = tf.function(lambda x: with_gradients(layer, x)).get_concrete_function(spec)
    assert ours.output_shapes == stock.output_shapes
    for found, wanted in zip(ours(x), stock(x), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5, rtol=1e-5)


def test_an_exported_graph_has_the_stock_ops(tmp_path):
    model = keras.Sequential(
        [keras.Input((6, 20, 2)), layers.Conv2D(2, 3), layers.Conv2D(2, (1, 15))]
    )
    with mock.patch.object(stock_convolutions, "_is_wide", side_effect=AssertionError):
        model.export(tmp_path, verbose=False)
        with pytest.raises(AssertionError):
            model.predict(np.ones((1, 6, 20, 2)), verbose=0)


SCRIPT = f"""
import kerasperf as kp
kp.init("float32")
import keras, numpy as np

for width in (3, 13, 14, 15, 29):
    for dilation in (1, 2):
        fast = kp.layers.Conv1D(16, width, padding="same", dilation_rate=dilation)
        (model := keras.Sequential([fast])).compile("sgd", lambda _, y: y, run_eagerly=True)
        model.train_on_batch(np.ones((2, 64, 16)), np.ones(2))
model = keras.Sequential([kp.layers.Conv2D(16, 3, padding="same")])
model.compile("sgd", lambda _, y: y)
model.train_on_batch(np.ones((2, 2, 2, 16)), np.ones(2))
for source, shape in {CASES}:
    model = keras.Sequential([keras.Input(shape), eval(source, vars(keras.layers))])
    model.compile("sgd", lambda _, y: y)
    model.train_on_batch(x := np.ones((1, *shape)), np.ones(1))
    model.predict(np.ones((3, *shape)), batch_size=2, verbose=0)
    model(x)
"""


@pytest.mark.integration
def test_no_layer_meets_the_reference_loops():
    oldest = {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | oldest, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = re.findall(r"exec,cpu,convolution,([^,]+)", done.stdout)
    if "AVX2" not in done.stdout:
        pytest.skip("this TensorFlow has no oneDNN for x86")
    assert kernels
    assert not [kernel for kernel in kernels if kernel.startswith("ref")]
