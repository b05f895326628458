"""DistributedOptimizer on one worker, against stock Keras and NumPy."""

import keras
import numpy as np
import pytest
from backends import own_step
from keras import ops, optimizers
from toy import assert_same_weights, data, dense_model, embedding_model, fit, token_data

import kerasperf as kp

STOCK = [
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion", "Muon",
    "Nadam", "RMSprop", "SGD", "ScheduleFreeAdamW",
]  # fmt: skip


def decaying():
    return optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)


def variables(*values):
    return [keras.Variable(np.float32(value), name=f"v{i}") for i, value in enumerate(values)]


def step(optimizer, weights, *gradients):
    scale = optimizer.current_loss_scale
    optimizer.apply([g if g is None else np.float32(g) * scale for g in gradients], weights)


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_optimizer_takes_its_own_steps_and_skips_whole(name):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(4, 3))
    ours, theirs = variables(start), variables(start)
    wrapped = kp.DistributedOptimizer(getattr(optimizers, name)(), "dynamic")
    stock = getattr(optimizers, name)()
    # The fused kernel rounds otherwise, and test_fused.py sets it against Keras.
    plain = kp.DistributedOptimizer(stock, None) if name in ("Adam", "AdamW") else stock
    for gradient in rng.normal(size=(3, 4, 3)).astype("f4"):
        step(wrapped, ours, gradient)
        step(wrapped, ours, gradient * np.inf)
        plain.apply([ops.array(gradient)], theirs)
    np.testing.assert_array_equal(ours[0], theirs[0])
    for found, wanted in zip(wrapped.inner_optimizer.variables, stock.variables, strict=True):
        np.testing.assert_array_equal(found, wanted)
    assert (wrapped.skipped_steps, wrapped.current_loss_scale) == (3, 2.0**12)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"clipnorm": 0.1}, {}),
        ({"clipvalue": 0.05}, {"steps_per_execution": 2}),
        ({"global_clipnorm": 0.1}, {"jit_compile": True}),
        ({"use_ema": True, "ema_momentum": 0.5, "weight_decay": 0.1}, {"run_eagerly": True}),
    ],
)
def test_fit_matches_stock_keras(settings, options):
    ours, theirs = dense_model(), dense_model()
    for model in (ours, theirs):
        model.get_layer("first").bias.trainable = False
    inner = optimizers.SGD(decaying(), momentum=0.9, **settings)
    ours.compile(kp.DistributedOptimizer(inner, "dynamic"), "mse", **options)
    theirs.compile(optimizers.SGD(decaying(), momentum=0.9, **settings), "mse")
    for model in (ours, theirs):
        fit(model, *data(22), batch_size=8, epochs=2)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"jit_compile": True, "steps_per_execution": 4}])
def test_accumulating_equals_one_large_batch(options):
    def adam():
        return optimizers.Adam(decaying(), use_ema=True, ema_momentum=0.5, global_clipnorm=0.5)

    ours, theirs = embedding_model(), embedding_model()
    ours.compile(kp.DistributedOptimizer(adam(), "dynamic", accumulation_steps=3), "mse", **options)
    theirs.compile(kp.DistributedOptimizer(adam()), "mse")
    fit(ours, *token_data(48), batch_size=4)
    fit(theirs, *token_data(48), batch_size=12)
    assert_same_weights(ours, theirs, atol=1e-5)
    assert int(ours.optimizer.iterations) == 4


def test_an_overflow_drops_its_window_and_shifts_no_other():
    weights = variables(0.0)
    optimizer = kp.DistributedOptimizer(optimizers.SGD(1.0), "dynamic", accumulation_steps=2)
    for gradient in [1, 3, np.nan, 100, 10, 30]:
        step(optimizer, weights, gradient)
    assert (float(weights[0]), optimizer.skipped_steps) == (-22, 1)


def test_accumulation_and_scale_set_on_the_inner_optimizer_are_taken_over():
    inner = optimizers.SGD(decaying(), gradient_accumulation_steps=2, loss_scale_factor=8.0)
    kp.DistributedOptimizer(inner)  # as compiling twice would
    optimizer, weights = kp.DistributedOptimizer(inner), variables(0.0)
    for gradient in [1, 3, 1, 1]:
        step(optimizer, weights, gradient)
    assert optimizer.current_loss_scale == 8
    assert float(weights[0]) == pytest.approx(-0.1 * 2 - 0.07)


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_a_variable_with_no_gradient_is_left_alone(accumulation_steps):
    weights = variables(1.0, 1.0)
    inner = optimizers.SGD(0.5, weight_decay=0.5)
    optimizer = kp.DistributedOptimizer(inner, accumulation_steps=accumulation_steps)
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        for _ in range(accumulation_steps):
            step(optimizer, weights, 1.0, None)
    assert [float(weight) for weight in weights] == [0.25, 1]


def test_a_gradient_too_large_to_square_is_an_overflow():
    weights = variables([1.0, 1.0])
    optimizer = kp.DistributedOptimizer(optimizers.Adam(global_clipnorm=1.0))
    step(optimizer, weights, [1e30, 1])
    assert (weights[0].numpy().tolist(), optimizer.skipped_steps) == ([1, 1], 1)


def test_several_optimizers_in_one():
    def multi():
        by_name = {".*first.*": optimizers.Adam(0.01)}
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1), by_name))

    ours, theirs = dense_model(), dense_model()
    kp.compile(ours, multi(), "mse", loss_scale=64)
    theirs.compile(multi(), "mse")
    for model in (ours, theirs):
        fit(model, *data(), batch_size=8)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(
    ("policy", "layer_policy", "scale"),
    [
        ("mixed_float16", None, 2**15),
        ("float32", "mixed_float16", 2**15),
        ("mixed_bfloat16", None, 1),
    ],
)
def test_auto_scales_where_any_layer_is_float16(policy, layer_policy, scale):
    def tiny(y, predicted):
        return keras.losses.mean_squared_error(y, predicted) * 1e-7

    theirs = dense_model()
    theirs.compile(optimizers.SGD(5e6), tiny)
    keras.config.set_dtype_policy(policy)
    ours = dense_model(dtype=layer_policy)
    ours.compile(kp.DistributedOptimizer(optimizers.SGD(5e6)), tiny)
    for model in (ours, theirs):
        fit(model, *data(), batch_size=24)
    assert type(ours.optimizer) is kp.DistributedOptimizer
    assert ours.optimizer.current_loss_scale == scale
    # Unscaled, float16 gradients would all be 0. bfloat16 keeps only 8 bits.
    assert_same_weights(ours, theirs, atol=2**-8 if policy == "mixed_bfloat16" else 2e-3)
    assert np.abs(ours.get_weights()[0] - dense_model().get_weights()[0]).max() > 0.01


def test_a_custom_step_that_does_not_scale_is_not_unscaled(capsys):
    class Custom(keras.Sequential):
        def train_step(self, *arguments):
            return own_step(self, *arguments, scales=False)

    ours, theirs = Custom([keras.Input((4,)), *dense_model().layers]), dense_model()
    kp.compile(ours, optimizers.SGD(0.1), "mse", loss_scale="dynamic")
    theirs.compile(optimizers.SGD(0.1), "mse")
    for model in (ours, theirs):
        fit(model, *data(), batch_size=8)
    assert_same_weights(ours, theirs)
    assert "does not scale its loss" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": True}, {"steps_per_execution": 5}, {"run_eagerly": True}]
)
def test_a_long_run_of_skips_stops_training_and_spoils_nothing(options):
    keras.config.set_dtype_policy("mixed_float16")
    model = dense_model(keras.layers.BatchNormalization())
    optimizer = kp.DistributedOptimizer(optimizers.Adam(), max_consecutive_skips=20)
    model.compile(optimizer, "mse", **options)
    x, y = data(80)
    fit(model, x[:10], y[:10] * 0.01, batch_size=2)
    loaded = [weight + 0.25 for weight in model.get_weights()]
    model.set_weights(loaded)
    skipped = optimizer.skipped_steps
    with pytest.raises(kp.NonFiniteGradientsError, match=r"not finite in 2\d .*first/kernel"):
        fit(model, x * np.nan, y, batch_size=2)
    assert 20 <= optimizer.skipped_steps - skipped < 25
    assert optimizer.current_loss_scale == 1
    for found, wanted in zip(model.get_weights(), loaded, strict=True):
        np.testing.assert_array_equal(found, wanted)
    fit(model, x[:10], y[:10], batch_size=2)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    assert not np.array_equal(model.get_weights()[0], loaded[0])


def test_a_custom_step_that_scales_follows_the_scale_through_an_overflow():
    ours, theirs, (x, y) = dense_model(), dense_model(), data()
    ours.train_step = lambda *arguments: own_step(ours, *arguments)
    kp.compile(ours, optimizers.SGD(0.1), loss_scale="dynamic")
    theirs.compile(optimizers.SGD(0.1), "mse")
    fit(ours, np.concatenate([x[:8] * np.nan, x[8:]]), y, batch_size=8)
    fit(theirs, x[8:], y[8:], batch_size=8)
    assert_same_weights(ours, theirs)
    assert ours.optimizer.current_loss_scale == 2**14


def test_a_loop_that_never_scales_is_told(capsys):
    kp.DistributedOptimizer("sgd", "dynamic").apply([ops.array(1.0)], variables(0))
    assert "no loss has been scaled" in capsys.readouterr().err


def test_a_weight_that_is_not_finite_is_not_called_good():
    optimizer = kp.DistributedOptimizer("sgd", max_consecutive_skips=1)
    with pytest.raises(kp.NonFiniteGradientsError, match="`v1` is not finite itself"):
        step(optimizer, variables(0, np.inf), np.nan, np.nan)


def test_the_first_bad_variable_is_the_one_named():
    optimizer = kp.DistributedOptimizer("sgd", max_consecutive_skips=1)
    with pytest.raises(kp.NonFiniteGradientsError, match="`v1`"):
        step(optimizer, variables(0, 0, 0), 1, np.inf, np.nan)


@pytest.mark.parametrize("loss_scale", ["auto", "logmax"])
def test_a_saved_model_goes_on_as_if_never_stopped(tmp_path, loss_scale):
    model = dense_model(keras.layers.BatchNormalization(), dtype="mixed_float16")
    inner = optimizers.Adam(kp.optimizers.WarmUp(decaying(), 2), use_ema=True)
    kp.compile(model, inner, "mse", loss_scale=loss_scale, accumulation_steps=2)
    x, y = data(28)
    x[0] = np.nan
    fit(model, x, y, batch_size=4)  # ends in the middle of a window
    model.save(tmp_path / "model.keras")
    loaded = kp.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    assert loaded.optimizer.current_loss_scale == model.optimizer.current_loss_scale
    assert loaded.optimizer.skipped_steps == model.optimizer.skipped_steps >= 1
    for each in (model, loaded):
        fit(each, x[4:], y[4:], batch_size=4)
    assert_same_weights(loaded, model, atol=0)
    for found, wanted in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_stock_callbacks_reach_the_inner_optimizer():
    def train(model):
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            keras.callbacks.SwapEMAWeights(),
        ]
        return fit(model, *data(), epochs=2, validation_data=data(8, 1), callbacks=callbacks)

    ours, theirs = dense_model(), dense_model()
    kp.compile(ours, optimizers.SGD(0.2, use_ema=True), "mse")
    theirs.compile(optimizers.SGD(0.2, use_ema=True), "mse")
    assert train(ours).history == train(theirs).history


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss_scale": "dinamic"}, "Did you mean dynamic"),
        ({"loss_scale": 0}, "positive number"),
        ({"loss_scale": float("nan")}, "positive number"),
        ({"sparse": "gathr"}, "Did you mean gather"),
        ({"compression": "int8"}, "`compression` must be"),
        ({"accumulation_steps": 0}, "at least 1"),
        ({"shard_optimizer": "yes"}, "True or False"),
        ({"min_loss_scale": 8, "max_loss_scale": 2}, "is above"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(kp.InputError, match=message):
        kp.DistributedOptimizer("sgd", **arguments)
