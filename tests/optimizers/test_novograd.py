"""What tensorflow-addons cannot show. test_addons.py compares the arithmetic."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasperf as kp
from kerasperf.optimizers import NovoGrad


def slices(rows, values):
    return tf.IndexedSlices(tf.constant(values, tf.float32), tf.constant(rows), tf.constant([3, 1]))


def test_amsgrad_on_a_sparse_gradient_divides_by_the_largest_norm():
    variable = keras.Variable(np.zeros((3, 1), "f4"))
    optimizer = NovoGrad(1, beta_1=0, beta_2=0, amsgrad=True)
    optimizer.apply([slices([0, 1, 1], [[3], [1], [3]])], [variable])
    optimizer.apply([slices([2], [[1]])], [variable])
    np.testing.assert_allclose(variable.numpy()[:, 0], [-0.6, -0.8, -0.2], rtol=1e-6)


def test_each_tensor_has_its_own_norm_and_an_excluded_one_does_not_decay():
    variables = [keras.Variable([1.0, 1.0], name=name) for name in ("kernel", "bias")]
    optimizer = NovoGrad(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([tf.constant([3.0, 4.0]), tf.constant([0.0, 100.0])], variables)
    np.testing.assert_allclose([v.numpy() for v in variables], [[0.89, 0.87], [1, 0.9]], rtol=1e-6)


def test_zero_and_empty_gradients_change_nothing():
    variable = keras.Variable(np.ones((3, 1), "f4"))
    empty = tf.IndexedSlices(tf.zeros((0, 1)), tf.zeros(0, "int32"), tf.constant([3, 1]))
    for gradient in (tf.zeros((3, 1)), empty):
        NovoGrad(0.1, epsilon=0).apply([gradient], [variable])
    np.testing.assert_array_equal(variable.numpy(), 1)


def test_every_argument_is_saved():
    arguments = {"learning_rate": 0.25, "beta_1": 0.5, "beta_2": 0.6, "epsilon": 0.1, "decay": 0.2}
    arguments |= {"weight_decay": 0.3, "grad_averaging": True, "amsgrad": True, "clipnorm": 2.0}
    config = NovoGrad.from_config(NovoGrad(**arguments).get_config()).get_config()
    assert arguments.items() <= config.items()


@pytest.mark.parametrize("bad", [{"weight_decay": -1}, {"beta_1": 1}, {"epsilon": float("nan")}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(kp.InputError, match=f"`{next(iter(bad))}` must be at least 0"):
        NovoGrad(**bad)
