"""A step or a loss of the user's own reads and writes what it would under stock Keras."""

import functools

import keras
import numpy as np
import pytest
from backends import jax_only, own_step, tensorflow_only, with_logs
from keras import ops, optimizers
from toy import assert_same_weights, data, dense_model, fit

import kerasperf as kp


def test_a_loss_may_follow_the_optimizers_count():
    class Annealed(keras.Sequential):
        def compute_loss(self, *arguments, **options):
            factor = ops.cast(self.optimizer.iterations, "float32")
            return factor * super().compute_loss(*arguments, **options)

    ours, theirs = Annealed([keras.Input((4,)), *dense_model().layers]), dense_model()
    kp.compile(ours, optimizers.SGD(0.05), "mse")
    theirs.compile(optimizers.SGD(optimizers.schedules.PolynomialDecay(0.0, 4, 0.2)), "mse")
    for model in (ours, theirs):
        fit(model, *data(22), batch_size=8)
    assert_same_weights(ours, theirs)


@jax_only
def test_a_weight_that_is_read_past_the_gradient_is_refused():
    model = dense_model(keras.layers.Dense(5, kernel_regularizer="l2"))
    model.train_step = lambda *given: with_logs(own_step(model, *given), penalty=sum(model.losses))
    kp.compile(model, "sgd")
    with pytest.raises(kp.InputError, match="stateless_compute_loss"):
        fit(model, *data())
    assert np.isfinite(model.get_weights()[0]).all()


def test_an_eager_step_draws_new_numbers():
    model, drawn = dense_model(), []

    def step(*given):
        drawn.append(float(keras.random.normal(())))
        return own_step(model, *given)

    model.train_step = step
    kp.compile(model, "sgd", run_eagerly=True)
    fit(model, *data(), batch_size=8)
    assert len(set(drawn)) == 3


@tensorflow_only
def test_statistics_that_are_written_after_the_update_are_guarded():
    norm = keras.layers.BatchNormalization()

    class Late(keras.Model):
        def __init__(self):
            super().__init__()
            self.weight, self.norm = self.add_weight((), "zeros"), norm

        def train_step(self, batch):
            self.optimizer.apply([ops.mean(batch)], [self.weight])
            self.norm(batch, training=True)
            return {}

    model, (x, _) = Late(), data()
    norm.build(x.shape)
    x[0] = np.nan
    kp.compile(model, "sgd")
    fit(model, x, batch_size=8)
    assert np.isfinite(norm.moving_mean.numpy()).all()


def test_a_second_optimizer_is_guarded_too():
    model, weight = dense_model(), keras.Variable(1.0)
    model.second = kp.DistributedOptimizer("sgd", max_consecutive_skips=3)

    def step(*given):
        model.second.apply([ops.array(np.nan)], [weight])
        return own_step(model, *given)

    model.train_step = step
    kp.compile(model, "sgd", run_eagerly=True)
    with pytest.raises(kp.NonFiniteGradientsError, match="in 3 updates"):
        fit(model, *data(), batch_size=4)


def test_averages_outlive_an_evaluation(tmp_path):
    model = dense_model()
    kp.compile(model, optimizers.SGD(0.1, use_ema=True), "mse")
    fit(model, *data())
    model.evaluate(*data(), verbose=0)
    model.save(tmp_path / "model.keras")
    assert_same_weights(kp.load_model(tmp_path / "model.keras"), model, atol=0)


def test_a_make_function_with_no_arguments_is_called_with_none():
    class Plain(keras.Sequential):
        def make_test_function(self):
            return super().make_test_function()

    ours, theirs = Plain([keras.Input((4,)), *dense_model().layers]), dense_model()
    kp.compile(ours, "sgd", "mse")
    theirs.compile("sgd", "mse")
    assert ours.evaluate(*data(), verbose=0) == pytest.approx(theirs.evaluate(*data(), verbose=0))


@tensorflow_only
def test_two_optimizers_in_a_list_count_as_two():
    """A sum that the first is given must not set the weight of the second's mean."""
    import tensorflow as tf

    def train_step(model, optimizers, batch):
        for optimizer, reduce, weight in zip(
            optimizers, (tf.reduce_sum, tf.reduce_mean), model.trainable_weights, strict=True
        ):
            with tf.GradientTape() as tape:
                loss = reduce((model(batch[0]) - batch[1]) ** 2)
            optimizer.apply(tape.gradient(loss, [weight]), [weight])
        return {"error": loss}

    x = np.random.default_rng(0).standard_normal((8, 3), "float32")
    found = []
    for accumulation_steps in (2, 1):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, None, True, "ones")])
        model.pair = [
            kp.DistributedOptimizer(
                keras.optimizers.SGD(0.1), accumulation_steps=accumulation_steps
            )
            for _ in range(2)
        ]
        model.pair[0].learning_rate = 0.0
        model.train_step = functools.partial(train_step, model, model.pair)
        kp.compile(model, "sgd")
        model.fit(x, x[:, :1] + 5, 8 // accumulation_steps, shuffle=False, verbose=0)
        found.append(model.get_weights()[1])
    np.testing.assert_allclose(*found, rtol=1e-5)
