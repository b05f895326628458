import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf.optimizers.lazy_adam import LazyAdam

# Weights after each step, measured with tensorflow-addons 0.23.0 on TensorFlow 2.15.1.
SPARSE, DENSE = map(json.loads, Path(__file__).with_name("addons.jsonl").read_text().split()[4:6])


def replay(case, *, xla=False, densify=False, mark=False, **arguments):
    """The weights after each of the case's steps."""
    variable = keras.Variable(np.float32(case["initial"]))
    optimizer = LazyAdam(**case["arguments"], **arguments)
    optimizer.build([variable])

    @tf.function(jit_compile=xla)
    def step(gradient, rows):
        if rows is not None:
            gradient = tf.IndexedSlices(gradient, rows, tf.shape(variable))
        if mark:
            optimizer.mark_sparse([variable])
        optimizer.apply([tf.convert_to_tensor(gradient) if densify else gradient], [variable])

    history = []
    for given in case["steps"]:
        step(
            tf.constant(given["gradient"]), tf.constant(given["rows"]) if "rows" in given else None
        )
        history.append(variable.numpy())
    return np.array(history)


def addons(case):
    return np.array([step["weights"] for step in case["steps"]])


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("case", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_matches_addons(case, xla):
    np.testing.assert_allclose(replay(case, xla=xla), addons(case), atol=3e-6)


@pytest.mark.parametrize("xla", [False, True])
def test_a_marked_dense_gradient_updates_the_same_rows(xla):
    history = replay(SPARSE, xla=xla, densify=True, mark=True)
    np.testing.assert_allclose(history, addons(SPARSE), atol=3e-6)


def test_an_unmarked_dense_gradient_moves_its_zero_rows_as_adam_does():
    assert np.abs(replay(SPARSE, densify=True) - addons(SPARSE)).max() > 0.01


@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_keeps_it_lazy(clipping):
    np.testing.assert_allclose(replay(SPARSE, **{clipping: 100.0}), addons(SPARSE), atol=3e-6)


def test_amsgrad_matches_keras_when_dense_and_stays_lazy_when_sparse():
    arguments = {"learning_rate": 0.1, "beta_2": 0.5}
    variable = keras.Variable(np.float32(DENSE["initial"]))
    adam = keras.optimizers.Adam(amsgrad=True, **arguments)
    for step in DENSE["steps"]:
        adam.apply([tf.constant(step["gradient"])], [variable])
    ours = replay(DENSE | {"arguments": arguments}, amsgrad=True)
    np.testing.assert_allclose(ours[-1], variable.numpy(), atol=1e-6)

    case = SPARSE | {"arguments": arguments}
    sliced = replay(case, amsgrad=True)
    masked = replay(case, amsgrad=True, densify=True, mark=True)
    np.testing.assert_allclose(sliced, masked, atol=1e-6)
    assert np.abs(sliced - replay(case)).max() > 1e-3


def test_a_gradient_without_rows_changes_nothing():
    variable = keras.Variable(np.ones((3, 2), "float32"))
    empty = tf.IndexedSlices(tf.zeros((0, 2)), tf.zeros(0, "int32"), tf.constant([3, 2]))
    LazyAdam(0.1).apply([empty], [variable])
    np.testing.assert_array_equal(variable.numpy(), 1)


def test_marking_adds_no_state_and_a_saved_model_trains_on_alike(tmp_path):
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(6, 3)])
    model.compile(LazyAdam(0.1, beta_2=0.9), "mse")
    model.optimizer.mark_sparse(model.trainable_variables)
    labels = np.ones((1, 2, 3))
    model.train_on_batch(np.array([[0, 1]]), labels)
    assert len(model.optimizer.variables) == 4  # the step, the rate and two moments
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")

    before = model.get_weights()[0]
    for each in (model, loaded):
        each.train_on_batch(np.array([[1, 2]]), labels)
    after = loaded.get_weights()[0]
    np.testing.assert_array_equal(after, model.get_weights()[0])
    assert np.flatnonzero((after != before).any(axis=1)).tolist() == [1, 2]


@pytest.mark.parametrize("case", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_legacy_lr_and_decay_give_inverse_time_decay(case):
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.1, 1, 0.5)
    expected = replay(case | {"arguments": {"learning_rate": schedule}})
    legacy = replay(case | {"arguments": {"lr": 0.1, "decay": 0.5}})
    np.testing.assert_allclose(legacy, expected, atol=1e-6)


def test_legacy_arguments_are_saved_and_checked():
    restored = LazyAdam.from_config(LazyAdam(lr=0.25, decay=0.5).get_config())
    assert (float(restored.learning_rate), restored.decay) == (0.25, 0.5)
    with pytest.raises(ValueError, match="`decay` must be at least 0"):
        LazyAdam(decay=-1.0)
