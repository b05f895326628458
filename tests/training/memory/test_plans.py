"""Steps under a budget, against stock Keras with none."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from backends import ON_JAX, own_step
from keras import layers, ops
from stopped_fits import At, Crash
from toy import assert_same_weights, fit, seeded
from training.memory.small_budgets import (
    MIB,
    counting_only_the_model,
    sequences,
    sgd,
    tower,
    trained,
)

import kerasperf as kp
from kerasperf.runtime import memory
from kerasperf.training.memory.planner import plan_of
from kerasperf.training.memory.search import Search

pytestmark = pytest.mark.integration
on_both = pytest.mark.backends


@pytest.fixture(autouse=True)
def _small_budgets():
    with counting_only_the_model():
        yield


@pytest.fixture
def _just_short(monkeypatch):
    """Leaves a step 85% of what it first needs, which under XLA depends on the CPU."""
    rooms = {}
    monkeypatch.setattr(
        Search, "_free", lambda search, need: rooms.setdefault(search, 0.85 * need.bytes())
    )


def same_as_stock(make, batches, budget, atol=1e-6, **options):
    """Returns the model that has had the budget."""
    stock, ours = make(), make()
    stock.compile(sgd(), "mse", weighted_metrics=["mae"])
    kp.compile(ours, sgd(), "mse", weighted_metrics=["mae"], memory_budget=budget, **options)
    keras.utils.set_random_seed(1)
    wanted = trained(stock, batches)
    keras.utils.set_random_seed(1)
    found = trained(ours, batches)
    assert_same_weights(ours, stock, atol)
    assert found == {key: pytest.approx(value, rel=1e-5) for key, value in wanted.items()}
    assert int(ours.optimizer.iterations) == len(batches)
    return ours


class Noisy(layers.Layer):
    """All that must not happen twice."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = layers.BatchNormalization(momentum=0.5), layers.Dropout(0.3)
        self.supports_masking = True

    def call(self, inputs, training=False):
        self.add_loss(0.01 * ops.mean(ops.square(inputs)))
        return self.dropout(self.norm(inputs, training=training), training=training)


@on_both
@pytest.mark.usefixtures("_just_short")
@pytest.mark.parametrize("xla", [ON_JAX, pytest.param(True, marks=pytest.mark.slow)])
def test_recomputing_keeps_masks_statistics_and_added_losses(xla, capsys):
    batches = [sequences(8, 128, seed) for seed in range(2)]

    def make():
        model = tower(4, middle=lambda x: Noisy()(x))
        model.compile = lambda *a, run=model.compile, **o: run(*a, **{**o, "jit_compile": xla})
        return model

    plan = plan_of(same_as_stock(make, batches, 64 * MIB, 1e-5))
    assert plan["recomputed_blocks"] > 0 and plan["micro_batches"] == 1
    assert capsys.readouterr().err.count("MiB, the step recomputes") == 1


class Own(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = tower(16)
        self.built = True

    def call(self, inputs):
        return self.inner(inputs)

    def train_step(self, *arguments):
        return own_step(self, *arguments)


def test_a_subclassed_model_with_its_own_step_is_recomputed_and_never_split():
    batches, plain, ours = [sequences(8, 128)], Own(), Own()
    plain.compile(sgd())
    kp.compile(ours, sgd(), memory_budget=int(1.9 * MIB))
    assert trained(ours, batches)["error"] == pytest.approx(trained(plain, batches)["error"])
    assert_same_weights(ours, plain)
    assert plan_of(ours)["recomputed_blocks"] > 0
    with pytest.raises(kp.InputError, match="split, because it has a train_step of its own"):
        ours.train_on_batch(*sequences(8, 1024))
    assert_same_weights(ours, plain)


@on_both
def test_a_longer_batch_gets_a_new_plan_and_its_pieces_add_up(tmp_path):
    shapes = [(7, 16), (7, 24), (7, 768), (2, 16)]  # the last has fewer rows than pieces
    batches = [sequences(*shape, seed) for seed, shape in enumerate(shapes)]
    model = same_as_stock(lambda: tower(2), batches, 2 * MIB, steps_per_execution=1 + (not ON_JAX))
    assert plan_of(model)["micro_batches"] > 2
    x, y = batches[0]
    error = abs(model(x) - y)[x > 0]
    assert model.evaluate(x, y, verbose=0)[1] == pytest.approx(float(ops.mean(error)), rel=1e-5)
    model.save(tmp_path / "model.keras")
    assert int(kp.load_model(tmp_path / "model.keras").optimizer.iterations) == 4
    kp.compile(model, model.optimizer, "mse", memory_budget=None)
    model.train_on_batch(x, y)
    assert int(model.optimizer.iterations) == 5


@on_both
def test_a_step_that_fits_is_traced_once_and_left_alone(capsys):
    calls = []
    counting = layers.Lambda(lambda x: calls.append(1) or x, mask=lambda _, mask: mask)
    counts = []
    for budget in (None, "auto"):
        model = tower(1, middle=counting)
        kp.compile(model, sgd(), "mse", memory_budget=budget)
        calls.clear()
        trained(model, [sequences(4, 8)] * 2)
        counts.append(len(calls))
    assert counts[0] == counts[1] and not capsys.readouterr().err
    chosen = {"recomputed_blocks": 0, "shard_optimizer": False, "micro_batches": 1}
    assert plan_of(model) == {"budget_bytes": memory.host_limit(1), **chosen}


def test_a_resume_keeps_the_plan_and_accumulation_its_meaning(tmp_path, capsys):
    batches = [sequences(4, length, length) for length in (1024, 16)]

    def run(folder, budget=2 * MIB, stop=(0, 0)):
        model = tower(1, middle=layers.BatchNormalization())
        kp.compile(model, sgd(), "mse", memory_budget=budget, accumulation_steps=2)
        trained(
            model,
            batches,
            epochs=2,
            callbacks=[kp.callbacks.Checkpoint(folder, every=1), At(*stop)],
        )
        return model

    whole = run(tmp_path / "whole")
    assert "so batch norm sees smaller batches" in capsys.readouterr().err
    assert int(whole.optimizer.iterations) == 2
    with pytest.raises(Crash):
        run(tmp_path / "stopped", stop=(2, 1))
    resumed = run(tmp_path / "stopped", 64 * MIB)
    assert plan_of(resumed)["micro_batches"] == plan_of(whole)["micro_batches"] > 1
    assert_same_weights(resumed, whole)


def contrastive(y, predicted):
    pooled = ops.mean(predicted, axis=1)
    return ops.logsumexp(ops.matmul(pooled, ops.transpose(ops.mean(y, axis=1))), axis=1)


def balanced(y, predicted):
    return ops.mean(ops.square(y - predicted) / (1 + ops.abs(ops.mean(y))), axis=-1)


def running_sum(y, predicted):
    return ops.mean(ops.square(ops.cumsum(y - predicted, axis=0)))


@pytest.mark.parametrize(
    ("loss", "last", "cause"),
    [
        (contrastive, None, "depends on the other examples"),
        (balanced, None, "depends on the other examples"),
        (running_sum, None, "depends on the other examples"),
        ("mse", lambda x: x - ops.mean(x, axis=0), "depends on the other examples"),
        (keras.losses.Dice(), None, "no sum or mean"),
    ],
)
def test_what_needs_the_whole_batch_is_not_split(loss, last, cause):
    middle = layers.Dense(64), layers.Dense(2, last)
    model = keras.Sequential([keras.Input((None, 2)), *middle])
    kp.compile(model, sgd(), loss, memory_budget=MIB)
    with pytest.raises(kp.InputError, match=f"{cause}.* Use a smaller batch"):
        trained(model, [(sequences(8, 1024)[1],) * 2])
    assert int(model.optimizer.iterations) == 0 and plan_of(model)["micro_batches"] == 1


class Summing(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return 1e-4 * ops.sum(ops.square(y - y_pred))


@on_both
@pytest.mark.parametrize("kind", [keras.Sequential, Summing])
def test_the_logs_of_training_and_validation_are_those_of_whole_batches(kind):
    def root_error(y, predicted):
        return ops.sqrt(ops.mean(ops.square(y - predicted)))

    def history(compile_it, **options):
        model = seeded(kind([keras.Input((None, 2)), layers.Dense(64, "tanh"), layers.Dense(2)]))
        loss = keras.losses.MeanSquaredError(reduction="sum")
        compile_it(model, keras.optimizers.SGD(1e-6), loss, metrics=[root_error], **options)
        return model, fit(model, x, y, batch_size=6, validation_data=(x, y)).history

    x = sequences(12, 512)[1]
    y = x * np.arange(12, dtype="f4")[:, None, None]
    model, found = history(kp.compile, memory_budget=MIB)
    assert plan_of(model)["micro_batches"] > 1
    wanted = history(keras.Model.compile)[1]
    assert found == {key: pytest.approx(value, rel=1e-4) for key, value in wanted.items()}


def test_convolutions_with_a_bias_are_recomputed():
    def make():
        convolutions = [layers.Conv2D(8, 3, padding="same", activation="relu") for _ in range(12)]
        model = seeded(keras.Sequential([keras.Input((32, 32, 8)), *convolutions]))
        model.set_weights([0.3 * weight for weight in model.get_weights()])
        return model

    images = np.random.default_rng(0).normal(size=(8, 32, 32, 8)).astype("f4")
    model = same_as_stock(make, [(images, images), (images[:5], images[:5])], 3 * MIB, 1e-5)
    assert plan_of(model)["recomputed_blocks"] > 0 and plan_of(model)["micro_batches"] == 1


@on_both
def test_when_nothing_fits_the_error_gives_the_bytes(tmp_path):
    model = keras.Sequential([keras.Input((512,)), layers.Dense(512, use_bias=False)])
    kp.compile(model, "adam", "mse", memory_budget="2MiB")
    wanted = r"budget of 2 MiB: weights 1 MiB, optimizer state 2 MiB, activations and gradients \d"
    with pytest.raises(kp.InputError, match=wanted + ".* the program and its data 3 MiB"):
        saving = [kp.callbacks.Checkpoint(tmp_path)]  # which copies the weights and that state
        trained(model, [(np.ones((4, 512), "f4"),) * 2], callbacks=saving)
    assert int(model.optimizer.iterations) == 0
    with pytest.raises(kp.InputError, match="needs a traced step"):
        kp.compile(model, "adam", "mse", memory_budget="2GiB", run_eagerly=True)


def test_a_trace_for_any_length_is_estimated_as_one_for_that_length():
    import tensorflow as tf

    from kerasperf.backend.tensorflow.dataflow import flow_of

    def mixing(x):
        x = layers.Lambda(lambda longer: longer[:, ::4] + 0, mask=lambda *_: None)(x)
        return layers.MultiHeadAttention(2, 4)(*[layers.LSTM(8, return_sequences=True)(x)] * 2)

    model = tower(1, middle=mixing)

    def gradients(tokens):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tokens))
        return tape.gradient(loss, model.trainable_weights)

    def peak(shape):
        graph = tf.function(gradients).get_concrete_function(tf.TensorSpec(shape, "int32")).graph
        return flow_of(graph, [(graph.inputs[0], (6, 800))]).without_unused().peak

    assert peak((6, 800)) > 2 * (6 * 2 * 200 * 200 * 4)  # the scores, and their gradient
    assert peak((None, None)) == pytest.approx(peak((6, 800)), rel=0.3)


def test_the_process_stays_within_the_budget():
    script = Path(__file__).with_name("measured_peak.py")
    found = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    budget, planned, unplanned = map(int, found.stdout.split())
    assert "recomputes" in found.stderr and planned <= budget < unplanned
