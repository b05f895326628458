"""A big table is updated by the rows that a step looks up, to the result of the whole update."""

from unittest import mock

import keras
import numpy as np
import pytest
from backends import ON_JAX, jax_only
from keras.optimizers import SGD, Adagrad
from toy import assert_same_weights, embedding_model, fit, seeded, token_data

import kerasperf as kp
from kerasperf.optimizers.update import rows, update

VOCABULARY = 200
X, Y = token_data(16, vocabulary=9)  # so rows come again, within a batch and across batches
X = X * 20


@pytest.fixture(autouse=True)
def by_rows():
    """Makes the toy table count as big, and records the updates by rows."""
    spy = mock.Mock(wraps=update.apply_rows)
    with (
        mock.patch.object(rows, "FEWEST_VALUES", 100),
        mock.patch.object(update, "apply_rows", spy),
    ):
        yield spy


def in_stock_keras(optimizer, batch_size=4, x=X, y=Y):
    """The same model with a dense gradient."""
    layers = [keras.layers.Dense(4, use_bias=False), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3, VOCABULARY)), *layers])
    model.set_weights(embedding_model(0, VOCABULARY).get_weights())
    model.compile(optimizer, "mse", run_eagerly=not ON_JAX)
    fit(model, np.eye(VOCABULARY, dtype="f4")[x], y, batch_size=batch_size)
    return model


def ours(optimizer, **options):
    kp.compile(model := embedding_model(0, VOCABULARY), optimizer, "mse", **options)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: SGD(keras.optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)), {}),
        (lambda: SGD(0.3, global_clipnorm=0.5), {"loss_scale": "logmax"}),
        (lambda: Adagrad(0.3, clipnorm=0.2), {"jit_compile": True, "steps_per_execution": 2}),
        (lambda: Adagrad(0.3, clipvalue=0.05), {"run_eagerly": True, "loss_scale": "dynamic"}),
    ],
)
def test_the_result_is_that_of_the_dense_gradient(by_rows, make, options):
    fit(model := ours(make(), **options), X, Y, batch_size=4)
    assert by_rows.called and int(model.optimizer.iterations) == 4
    assert_same_weights(model, in_stock_keras(make()))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_lazy_adam_ends_as_it_does_on_whole_tables(by_rows, amsgrad):
    models = [ours(kp.optimizers.LazyAdam(0.1, amsgrad=amsgrad, decay=0.1)) for _ in range(2)]
    with mock.patch.object(rows, "FEWEST_VALUES", 10**6):
        fit(models[0], X, Y, batch_size=4)
    assert not by_rows.called
    fit(models[1], X, Y, batch_size=4)
    assert by_rows.called
    assert_same_weights(*models)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGD(0.1, momentum=0.9),
        lambda: SGD(0.1, weight_decay=0.1),
        lambda: Adagrad(0.1, use_ema=True, ema_momentum=0.5),
    ],
)
def test_maths_that_touches_every_row_is_kept(by_rows, make):
    fit(model := ours(make()), X, Y, batch_size=4)
    assert not by_rows.called
    assert_same_weights(model, in_stock_keras(make()))


def test_a_bad_batch_leaves_rows_and_slots_as_they_were():
    y = Y.copy()
    y[5] = np.inf
    fit(model := ours(Adagrad(0.3)), X, y, batch_size=4)
    good = np.r_[0:4, 8:16]
    assert model.optimizer.skipped_steps == 1
    assert_same_weights(model, in_stock_keras(Adagrad(0.3), x=X[good], y=Y[good]))


def test_a_model_of_tables_alone_with_one_looked_up_twice(by_rows):
    def create():
        pair, table = keras.Input((2,), dtype="int32"), keras.layers.Embedding(VOCABULARY, 4)
        product = keras.ops.sum(table(pair[:, 0]) * table(pair[:, 1]), -1, keepdims=True)
        return seeded(keras.Model(pair, product))

    model, stock = create(), create()
    kp.compile(model, SGD(0.3), "mse")
    stock.compile(SGD(0.3), "mse")
    for one in (model, stock):
        fit(one, X[:, :2] - 20, Y[:, :1], batch_size=4)  # -20 counts from the table's end
    assert by_rows.called and int(model.optimizer.iterations) == 4
    assert_same_weights(model, stock)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_window_sums_rows_also_across_a_save(by_rows, is_loaded, tmp_path):
    model = ours(Adagrad(0.3), accumulation_steps=2)
    fit(model, X[:4], Y[:4])
    if is_loaded:
        model.save_weights(tmp_path / "open.weights.h5")
        fit(model := ours(Adagrad(0.3), accumulation_steps=2), X[:4] + 1, Y[:4])
        model.load_weights(tmp_path / "open.weights.h5")
    fit(model, X[4:], Y[4:], batch_size=4)
    assert by_rows.called
    assert_same_weights(model, in_stock_keras(Adagrad(0.3), batch_size=8))


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 3}])
def test_a_window_of_batches_of_different_sizes(by_rows, options):
    cuts = [slice(0, 2), slice(2, 8), slice(8, 15), slice(15, 16)]
    model = ours(Adagrad(0.3), accumulation_steps=2, **options)
    model.fit(((X[cut], Y[cut]) for cut in cuts), shuffle=False, verbose=0)
    assert by_rows.called
    assert_same_weights(model, in_stock_keras(Adagrad(0.3), batch_size=8))


@jax_only
def test_the_user_may_still_jit_the_optimizer():
    import jax

    fit(model := ours(SGD(0.3), accumulation_steps=2), X, Y, batch_size=4)
    weights = [variable.value for variable in model.trainable_variables]
    after, state = weights, [variable.value for variable in model.optimizer.variables]
    for _ in range(2):
        after, state = jax.jit(model.optimizer.stateless_apply)(state, weights, after)
    np.testing.assert_allclose(after[0], 0.7 * weights[0], atol=1e-6)


@jax_only
@pytest.mark.parametrize("is_jitted", [False, True])
def test_the_compiled_step_makes_no_second_table(is_jitted):
    import jax

    from kerasperf.backend.jax.compiled_step import CompiledStep

    model = embedding_model(0, 100_000)
    if is_jitted:
        model.train_step = jax.jit(model.train_step)
    kp.compile(model, kp.optimizers.LazyAdam(), "mse")
    fit(model, *(batch := (np.int32(X), Y)))
    trace = CompiledStep(model)._trace(batch)
    step = jax.jit(
        jax.extend.core.jaxpr_as_fun(trace), donate_argnums=range(len(trace.in_avals) - 2)
    )
    memory = step.lower(*trace.in_avals).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100_000
