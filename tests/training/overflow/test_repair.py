"""`fit` moves layers to float32, and then does what float32 does."""

import keras
import numpy as np
import pytest
from backends import HostReads, jax_only, own_step, tensorflow_only
from keras import layers, ops, optimizers
from toy import assert_same_weights, data, dense_model, fit
from training.overflow.faults import Energy, OwnCall, chain, energy_model, in_float32, magnitudes

import kerasperf as kp
from kerasperf.training.overflow import promoted_layers, repair

on_both = pytest.mark.backends  # the rest is the same code on both, and JAX is slow op by op


@pytest.fixture(autouse=True)
def _float16(_clean_slate):
    keras.config.set_dtype_policy("mixed_float16")


def compiled(model, rate=0.01, **options):
    kp.compile(model, optimizers.SGD(rate), "mse", **options)
    return model


def reference(make, x, y, **options):
    """A model that stock Keras has trained in float32, and its losses."""
    keras.config.set_dtype_policy("float32")
    (model := make()).compile(optimizers.SGD(0.01), "mse")
    losses = fit(model, x, y, **options).history["loss"]
    keras.config.set_dtype_policy("mixed_float16")
    return model, losses


@on_both
def test_a_fault_from_the_start_costs_no_step_and_stays_mended(tmp_path, capsys):
    x, y = magnitudes(16, 1e3)
    model = compiled(energy_model())
    assert not np.isfinite(model.predict(x, verbose=0)).all()
    stop = keras.callbacks.TerminateOnNaN()
    losses = fit(model, x, y, batch_size=8, epochs=2, callbacks=[stop]).history["loss"]
    theirs, expected = reference(energy_model, x, y, batch_size=8, epochs=2)
    assert losses == pytest.approx(expected, rel=5e-3)
    assert_same_weights(model, theirs, atol=2e-3)
    assert promoted_layers(model) == ["energy"] == list(in_float32(model))
    assert (int(model.optimizer.iterations), model.optimizer.skipped_steps) == (4, 0)
    assert capsys.readouterr().err.count("moved `energy` to float32") == 1
    model.save(tmp_path / "model.keras")
    loaded = kp.load_model(tmp_path / "model.keras")
    assert promoted_layers(loaded) == ["energy"]
    np.testing.assert_allclose(model.predict(x, verbose=0), theirs(x), atol=0.02)
    np.testing.assert_array_equal(loaded(x), model(x))


def test_the_batch_that_is_run_again_draws_the_same():
    def make():
        return chain(Energy(), layers.Dropout(0.5, seed=1, dtype="float32"))

    x, y = magnitudes(8, 1e3)
    found = fit(compiled(make()), x, y).history["loss"]
    assert found == pytest.approx(reference(make, x, y)[1], rel=5e-3)


def test_unscaled_features_pass_a_sequential_that_made_its_own_input():
    x, y = magnitudes(8, 1e6)
    normalize = layers.Normalization(mean=0.0, variance=1e12, name="normalize")
    model = compiled(keras.Sequential([normalize, layers.Dense(2, name="last")]))
    model.build(x.shape)
    assert np.isfinite(fit(model, x, y).history["loss"]).all()
    assert promoted_layers(model) == ["normalize"]
    last = model.layers[1]
    np.testing.assert_allclose(model(x), x / 1e6 @ last.kernel.numpy() + last.bias, atol=0.02)


@pytest.mark.parametrize(
    "options", [pytest.param({"steps_per_execution": 4}, marks=on_both), {"accumulation_steps": 2}]
)
def test_a_fault_in_the_middle_of_a_run(options):
    x, y = magnitudes(8 * 80)
    x[8 * 12 :] *= 1e3
    model = compiled(energy_model(), 0.001, initial_scale=64, **options)
    assert np.isfinite(fit(model, x, y, batch_size=8).history["loss"]).all()
    assert promoted_layers(model) == ["energy"]
    assert model.optimizer.skipped_steps * model.optimizer.accumulation_steps < 50
    assert model.optimizer.current_loss_scale == 64


def test_a_fault_of_the_backward_pass_is_mended_once_the_scale_has_run_out():
    root = layers.Lambda(lambda x: ops.sqrt(ops.square(x - x) + 1e-12) + x, name="root")
    model = compiled(chain(root))
    fit(model, *data(8 * 30), batch_size=8)
    assert promoted_layers(model) == ["root"]
    assert model.optimizer.skipped_steps <= 24
    assert model.optimizer.current_loss_scale >= 64


def test_an_overflow_that_skips_nothing_is_mended_too():
    def standard(x):
        return x * ops.rsqrt(ops.sum(ops.square(x), -1, keepdims=True))

    model = compiled(chain(layers.Lambda(standard, name="standard")), initial_scale=2)
    fit(model, *magnitudes(32, 2e3), batch_size=8)
    assert (promoted_layers(model), model.optimizer.skipped_steps) == (["standard"], 0)


@on_both
def test_a_step_of_the_users_own_is_mended():
    model, (x, y) = energy_model(), magnitudes(16, 1e3)
    model.train_step = lambda *arguments: own_step(model, *arguments)
    kp.compile(model, optimizers.SGD(0.01))
    fit(model, x, y, batch_size=8)
    assert promoted_layers(model) == ["energy"]
    assert_same_weights(model, reference(energy_model, x, y, batch_size=8)[0], atol=2e-3)


@tensorflow_only
def test_a_second_optimizer_takes_no_batch_twice():
    model, (x, y) = energy_model(), magnitudes(32, 1e3)
    other, weight = kp.DistributedOptimizer(optimizers.SGD(1.0), None), keras.Variable(0.0)

    def step(batch):
        model.other.apply([keras.ops.ones(())], [weight])
        return own_step(model, batch)

    model.train_step, model.other = step, other
    kp.compile(model, optimizers.SGD(0.01))
    fit(model, x, y, batch_size=8)
    assert (promoted_layers(model), float(weight)) == (["energy"], -4)


@on_both
def test_a_subclassed_model_keeps_it_in_checkpoints_and_files(tmp_path, monkeypatch):
    def train(epochs):
        model = compiled(OwnCall())
        checkpoint = kp.callbacks.Checkpoint(tmp_path / "checkpoints")
        fit(model, x, y, batch_size=8, epochs=epochs, callbacks=[checkpoint])
        return model

    x, y = magnitudes(8, 1e3)
    train(1)
    monkeypatch.delattr(repair, "diagnose")  # so that nothing is found out anew
    model = train(2)
    assert promoted_layers(model) == [model.bands.name]
    assert_same_weights(model, reference(OwnCall, x, y, epochs=2)[0], atol=2e-3)
    model.save(tmp_path / "model.keras")
    loaded = kp.load_model(tmp_path / "model.keras", compile=False)
    assert in_float32(loaded) == {loaded.bands.name}
    np.testing.assert_array_equal(loaded(x), model(x))


@on_both
def test_a_lone_outlier_moves_nothing_and_leaves_no_mark_on_the_logs():
    x, y = magnitudes(40)
    x[0] = 1e4
    model = compiled(energy_model(), 0.0, metrics=["mae"], initial_scale=64)
    history = fit(model, x, y, batch_size=8, epochs=2, validation_data=(x, y)).history
    assert (promoted_layers(model), model.optimizer.skipped_steps) == ([], 2)
    errors = np.asarray(model(x[8:]), "f4") - y[8:]
    assert history["loss"] == pytest.approx([np.square(errors).mean()] * 2, rel=2e-3)
    assert history["mae"] == pytest.approx([np.abs(errors).mean()] * 2, rel=2e-3)
    assert history["val_loss"] == pytest.approx(history["loss"])
    assert np.isnan(model.evaluate(x, y, batch_size=8, verbose=0)[0])
    bad = x[:8] * np.nan, y[:8]
    history = fit(model, *bad, validation_data=bad).history
    assert np.isnan([history["loss"], history["val_loss"]]).all()  # and not 0, the best of all


@on_both
def test_only_the_loss_spoils_a_batch_also_of_a_generator():
    def log_loss(y, predicted):
        return ops.log(-ops.abs(predicted))

    model, (x, y) = compiled(dense_model(dtype="float32"), 0.0, metrics=[log_loss]), data(32)
    errors = np.square(np.asarray(model(x)) - y).mean(1)
    x[8] = np.nan
    batches = (batch for batch in zip(np.split(x, 4), np.split(y, 4), strict=True))
    history = fit(model, x, y, batch_size=8, validation_data=batches).history
    expected = np.delete(errors, range(8, 16)).mean()
    assert [*history["loss"], *history["val_loss"]] == pytest.approx([expected] * 2, rel=2e-3)


def test_a_spoiled_micro_batch_is_left_out_of_its_windows_loss():
    x, y = data(32)
    model, loss = dense_model(dtype="float32"), keras.losses.MeanSquaredError(reduction="sum")
    kp.compile(model, optimizers.SGD(0.0), loss, accumulation_steps=2, loss_scale=None)
    errors = np.square(np.asarray(model(x)) - y).mean(1)
    x[8] = np.nan
    expected = (8 * errors[:8].sum() + 16 * errors[16:].sum()) / 24  # each update's, by its rows
    assert fit(model, x, y, batch_size=8).history["loss"] == pytest.approx([expected], rel=2e-3)


def test_told_to_raise_it_names_the_layer():
    model = compiled(energy_model(), on_overflow="raise", max_consecutive_skips=4)
    with pytest.raises(kp.NonFiniteGradientsError, match=r"in 4 .*`energy` \(Energy\), forward"):
        fit(model, *magnitudes(48, 1e3), batch_size=8)
    assert not in_float32(model)


def test_data_that_is_not_finite_is_named_with_its_batch_and_row():
    x, y = data(48)
    x[2 * 8 + 3 :: 8, 1] = np.nan
    model = compiled(dense_model(), max_consecutive_skips=2, initial_scale=64)
    with pytest.raises(kp.NonFiniteGradientsError, match=r"input is NaN in row 3 of batch 3, at"):
        fit(model, x, y, batch_size=8)
    assert not in_float32(model)


@jax_only
@on_both
def test_a_healthy_run_is_not_probed_and_reads_in_no_more_steps(monkeypatch):
    monkeypatch.delattr(repair, "diagnose")
    model, counter = compiled(energy_model(), initial_scale=64), HostReads()
    fit(model, *data(8 * 80), batch_size=8, callbacks=[counter])
    assert [step for step, count in enumerate(counter.counts, start=2) if count] == [50, 75]
