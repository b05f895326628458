"""`kp.find_overflow` names what was planted, and leaves the model as it was."""

import itertools

import keras
import numpy as np
import pytest
from backends import tensorflow_only
from keras import layers, ops
from toy import data, seeded
from training.overflow.faults import Energy, OwnCall, chain, in_float32, magnitudes, squared

import kerasperf as kp

on_both = pytest.mark.backends  # the rest is the same code on both, and JAX is slow op by op


@pytest.fixture(autouse=True)
def _float16(_clean_slate):
    keras.config.set_dtype_policy("mixed_float16")


def found(model, scale=1.0, loss="mse"):
    model.compile("sgd", loss)
    return kp.find_overflow(model, *magnitudes(8, scale))


@on_both
def test_a_healthy_model_has_nothing_to_report():
    report = found(chain(Energy()))
    assert (report.layers, report.needs_float32, report.cause) == ([], [], None)


def test_faults_are_named_in_order_inside_nested_models_and_with_their_range():
    inner = keras.Sequential([squared("one"), layers.Rescaling(1e3)], name="inner")
    report = found(chain(inner, squared("two")), 1e3)
    assert report.layers == report.needs_float32 == ["one", "two"]
    assert "`one` (Lambda), forward: its output is" in str(report)


@on_both
def test_an_input_that_is_too_large_is_laid_to_the_layer_that_takes_it():
    x = magnitudes(8, 1e5)[0]
    model = chain(layers.Activation("tanh"))  # not compiled, and given no labels
    report = kp.find_overflow(model, x)
    assert report.layers == ["first"]
    assert f"to {np.abs(x).max():.2g} in float32" in str(report)


@on_both
def test_it_is_so_too_in_nested_sequentials_that_made_their_own_inputs():
    model = keras.Sequential([keras.Sequential([layers.Rescaling(1e-6, name="scale")])])
    model.add(layers.Dense(2))
    model.build((None, 4))
    report = found(model, 1e6)
    assert report.layers == report.needs_float32 == ["scale"]
    assert str(report).startswith("`scale` (Rescaling), forward: its input is")


def test_layers_that_only_carry_a_large_value_move_but_are_not_blamed():
    grow, shrink = layers.Rescaling(1e6, name="grow"), layers.Rescaling(1e-6, name="shrink")
    report = found(chain(grow, layers.Identity(name="carry"), shrink))
    assert (report.layers, report.needs_float32) == (["grow"], ["grow", "carry", "shrink"])


def test_arithmetic_outside_any_layer_is_mended_by_the_layer_before_it():
    inputs = keras.Input((4,))
    logarithm = ops.log(1 + ops.square(layers.Dense(8, name="first")(inputs))) / 10
    model = seeded(keras.Model(inputs, layers.Dense(2)(logarithm)))
    report = found(model, 1e3)
    assert report.layers == [model.operations[2].name]
    assert report.needs_float32 == ["first"]
    own = OwnCall(name="own")  # not built
    report = found(own, 1e3)
    assert (report.layers, report.needs_float32) == (["own"], [own.bands.name])


def test_a_fault_in_the_loss_is_laid_to_the_output():
    def loss(y, predicted):
        return -ops.log(predicted[:, 0])

    model = chain()
    model.add(layers.Softmax(name="shares"))
    report = found(model, 30, loss)
    assert report.layers == ["shares"]
    assert str(report).startswith("The loss of `shares`, forward")


@on_both
def test_a_fault_of_the_backward_pass_alone():
    root = layers.Lambda(lambda x: ops.sqrt(ops.square(x - x) + 1e-12) + x, name="root")
    report = found(chain(root))
    assert report.layers == ["root"]
    assert "backward" in str(report)


def test_an_overflow_that_leaves_only_zeros_is_found():
    def standard(x):
        return x * ops.rsqrt(ops.sum(ops.square(x), -1, keepdims=True))

    report = found(chain(layers.Lambda(standard, name="standard")), 2e3)
    assert report.layers == ["standard"]
    assert "all zero in 16 bits" in str(report)


@on_both
def test_it_changes_no_state():
    model = chain(layers.BatchNormalization(), layers.Dropout(0.5), layers.Rescaling(1e3), Energy())
    kp.compile(model, "adam", "mse", metrics=["mae"])
    model.test_on_batch(*magnitudes(8, 1e-3))
    variables = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
    before = [variable.numpy() for variable in variables]
    assert kp.find_overflow(model, *data(8)).layers
    for variable, value in zip(variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
    assert not in_float32(model)
    assert "call" not in vars(model.layers[0])


def test_what_fails_in_float32_too_is_told_apart():
    x, y = data(8)
    model = chain(layers.Lambda(ops.sqrt, name="root"))
    model.compile("sgd", "mse")
    assert "`root` makes the first NaN in the forward pass" in kp.find_overflow(model, x, y).cause
    model.layers[0].bias.assign(np.full(8, np.inf))
    assert "first/bias` is not finite" in kp.find_overflow(model, x, y).cause
    y[5, 1] = np.nan
    report = kp.find_overflow(model, x, y)
    assert not report.layers
    assert "The label is NaN in row 5 of the batch, at [1]." in report.cause


def test_what_is_no_batch_is_refused():
    with pytest.raises(kp.InputError, match="arrays of one batch"):
        kp.find_overflow(chain(), iter([]))
    with pytest.raises(kp.InputError, match="cannot take this batch"):
        kp.find_overflow(chain(), np.ones((8, 5)))


class Depth(layers.Layer):
    """Drops its branch in the calls whose numbers are given, as stochastic depth would."""

    def __init__(self, dropped):
        super().__init__()
        self.dropped, self.calls = dropped, itertools.count()

    def call(self, x, training=False):
        np.random.random()
        return x * float(not training or next(self.calls) not in self.dropped)


def test_a_branch_that_is_dropped_by_chance_is_no_fault_and_numpy_draws_on():
    model = chain(Depth(dropped={1, 2, 3, 5}))
    model.compile("sgd", "mse")
    np.random.seed(0)
    report = kp.find_overflow(model, *data(8))
    assert (report.layers, report.needs_float32) == ([], [])
    assert np.random.random() == np.random.RandomState(0).random()


@tensorflow_only
def test_a_variable_that_keras_does_not_list_is_put_back():
    import tensorflow as tf

    class Counting(layers.Layer):
        def call(self, x):
            self.counts[0].assign_add(1)
            return x

    (counting := Counting()).counts = [tf.Variable(0)]
    found(chain(counting))
    assert int(counting.counts[0]) == 0


def test_a_missing_label_that_the_loss_masks_does_not_hide_the_cause():
    model = chain(layers.Lambda(ops.sqrt, name="root"))
    model.compile("sgd", lambda y, predicted: predicted - ops.where(ops.isnan(y), 0.0, y))
    x, y = data(8)
    y[5, 1] = np.nan
    assert "`root` makes the first NaN" in kp.find_overflow(model, x, y).cause
