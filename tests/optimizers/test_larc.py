import keras
import numpy as np
import pytest
import tensorflow as tf
import toy

import kerasperf as kp
from kerasperf.optimizers import LARC, LazyAdam, NovoGrad, PolynomialDecay, WarmUp

SGD = keras.optimizers.SGD


def reference(weights, gradient, rate, trust, clip):
    local = trust * np.linalg.norm(weights) / (np.linalg.norm(gradient) + 1e-7)
    return gradient * (min(1, max(local / rate, 1e-7)) if clip else max(local, 1e-7))


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("kind", ["SGD", "Nadam", "NovoGrad"])
def test_the_optimizer_gets_the_clipped_then_scaled_gradient(kind, clip):
    def create(**options):
        rate = keras.optimizers.schedules.ExponentialDecay(0.4, 1, 0.5)
        return (NovoGrad if kind == "NovoGrad" else getattr(keras.optimizers, kind))(
            rate, **options
        )

    rng = np.random.default_rng(0)
    start = [rng.normal(size=(3, 2)) * 20, rng.normal(size=4), np.zeros(2)]
    ours, theirs = ([keras.Variable(np.float32(w)) for w in start] for _ in range(2))
    larc, plain = LARC(create(global_clipnorm=2.0), 0.1, clip), create()
    for step, size in enumerate([0.1, 30, 0.5, 3]):
        gradients = [np.float32(rng.normal(size=w.shape) * size) for w in start]
        larc.apply([tf.constant(g) for g in gradients], ours)
        share = min(1, 2 / np.linalg.norm(np.concatenate([g.ravel() for g in gradients])))
        pairs = zip(theirs, gradients, strict=True)
        scaled = [reference(w.numpy(), g * share, 0.4 / 2**step, 0.1, clip) for w, g in pairs]
        plain.apply([tf.constant(g, tf.float32) for g in scaled], theirs)
    for found, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), rtol=1e-4)
    assert larc.inner_optimizer.global_clipnorm == 2 and int(larc.iterations) == 4


def test_a_rate_of_zero_and_a_missing_gradient_are_harmless():
    variables = [keras.Variable([0.0, 0.0]), keras.Variable([1.0]), keras.Variable([2.0])]
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        LARC(SGD(0.0, momentum=0.9)).apply([tf.ones(2), tf.zeros(1), None], variables)
    assert [v.numpy().tolist() for v in variables] == [[0, 0], [1], [2]]


@pytest.mark.parametrize("wrap", [lambda o: o, kp.DistributedOptimizer], ids=["plain", "ours"])
def test_a_sparse_gradient_is_summed_for_its_norm_and_stays_lazy(wrap):
    table = keras.Variable(np.float32([[3], [4], [0]]))
    optimizer = wrap(LARC(LazyAdam(1.0, beta_1=0.5, beta_2=0, epsilon=1.0), 0.1))
    optimizer.apply([tf.IndexedSlices(tf.ones((2, 1)), tf.constant([0, 0]))], [table])
    after_first = table.numpy()[0, 0]
    assert after_first == pytest.approx(3 - 0.5 / 1.5)  # the gradient of 2 became 0.1 * 5
    optimizer.apply([tf.IndexedSlices(tf.ones((1, 1)), tf.constant([1]))], [table])
    assert table.numpy()[0, 0] == after_first and table.numpy()[1, 0] < 4


def jasper_recipe():
    rate = WarmUp(PolynomialDecay(0.02, 12, 1e-5, power=2), steps=2)
    return LARC(NovoGrad(rate, 0.95, 0.98, weight_decay=1e-3, clipnorm=1.0), 0.01)


def test_scaled_accumulated_and_compiled_it_trains_alike_and_goes_on_after_loading(tmp_path):
    x, y = toy.token_data()
    plain, model = toy.embedding_model(), toy.embedding_model()
    plain.compile(jasper_recipe(), "mse", run_eagerly=True)
    kp.compile(model, jasper_recipe(), "mse", jit_compile=True, loss_scale=64, accumulation_steps=2)
    toy.fit(plain, x, y, batch_size=8, epochs=2)
    toy.fit(model, x, y, batch_size=4)
    model.save(tmp_path / "model.keras")
    loaded = kp.load_model(tmp_path / "model.keras")
    toy.fit(loaded, x, y, batch_size=4)
    toy.assert_same_weights(loaded, plain, atol=1e-5)
    assert int(loaded.optimizer.iterations) == 6
    assert np.abs(plain.get_weights()[1] - toy.embedding_model().get_weights()[1]).max() > 0.01


def test_in_plain_keras_the_rate_is_set_the_average_is_taken_and_the_state_is_saved(tmp_path):
    models = toy.dense_model(), toy.dense_model()
    for model, wrap in zip(models, (lambda o: LARC(o, 1e3), lambda o: o), strict=True):
        model.compile(wrap(SGD(1.0, momentum=0.9, use_ema=True)), "mse", run_eagerly=True)
        slower = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01)
        toy.fit(model, *toy.data(), batch_size=8, callbacks=[slower])
    toy.assert_same_weights(*models)
    models[0].save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").optimizer
    for found, wanted in zip(loaded.variables, models[1].optimizer.variables, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: LARC(SGD(), 0), "`trust_coefficient` must be above 0"),
        (lambda: LARC(kp.DistributedOptimizer(SGD())), "go outside it"),
        (lambda: LARC(SGD(gradient_accumulation_steps=2)), "go outside it"),
        (lambda: LARC(SGD(loss_scale_factor=8.0)), "go outside it"),
        (
            lambda: LARC(keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(SGD()))),
            "around each optimizer",
        ),
    ],
)
def test_what_would_give_wrong_norms_is_refused(create, message):
    with pytest.raises(kp.InputError, match=message):
        create()
