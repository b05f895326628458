"""Checkpoints of every format and backend resume on this one. stored_checkpoints.py made them."""

import shutil

import keras
import numpy as np
import pytest
from stored_checkpoints import ROOT, train

import kerasperf as kp
from kerasperf.callbacks.checkpoint import files, state
from kerasperf.callbacks.checkpoint.paths import variables_of

pytestmark = pytest.mark.backends
STORED = ["format-1-tensorflow", "format-2-tensorflow", "format-2-jax"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return *train(folder), files.CheckpointFiles(folder).newest()


@pytest.mark.parametrize("name", STORED)
def test_it_ends_where_a_run_on_this_backend_alone_does(tmp_path, capsys, whole, name):
    expected, history, _ = whole
    found, resumed = train(shutil.copytree(ROOT / name, tmp_path / "copy"), seed=1)
    assert "resuming after step 9" in capsys.readouterr().err
    assert resumed == {key: pytest.approx(values, 1e-4) for key, values in history.items()}
    wanted = variables_of(expected)
    for group, variables in variables_of(found).items():
        for path, variable in variables.items():
            values = variable.numpy(), wanted[group][path].numpy()
            np.testing.assert_allclose(*values, atol=1e-4, rtol=1e-4, err_msg=path)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_this_backend_writes_the_arrays_that_the_newest_format_has(whole, backend):
    stored = files.CheckpointFiles(ROOT / f"format-{files.FORMAT}-{backend}").newest()
    # It need not hold its data's order, and has Keras's global seed only once that was drawn from.
    needed = [name for name in whole[2]["arrays"] if not name.startswith(("order/", "random/2"))]
    assert needed == list(stored["arrays"])


def test_the_best_of_format_1_is_loaded(tmp_path, whole):
    (source,) = (ROOT / "format-1-tensorflow").iterdir()
    shutil.copy(source, tmp_path / source.name.replace(".npz", "-best.npz"))
    model = type(whole[0]).from_config(whole[0].get_config())
    kp.callbacks.Checkpoint(tmp_path).load_best(model)
    with np.load(source) as stored:
        expected = [stored[f"weights/{place}"] for place in range(len(model.weights))]
    np.testing.assert_equal(model.get_weights(), expected)


def test_a_seed_keeps_its_low_bits_and_a_count_must_fit():
    count, seed = (keras.Variable(0, dtype="int32") for _ in range(2))
    arrays = {"optimizers/count": np.int64(2**40), "seeds/seed": np.int64(2**40 + 5)}
    state.assign({"seeds": {"seed": seed}}, arrays, "it")
    assert int(seed) == 5
    with pytest.raises(kp.InputError, match="too large for int32"):
        state.assign({"optimizers": {"count": count}}, arrays, "it")
