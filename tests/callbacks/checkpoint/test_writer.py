"""Checkpoints are written while training goes on."""

import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
from stopped_fits import At, Crash, fit, names, plain_model

import kerasperf as kp
from kerasperf.callbacks.checkpoint import writer
from kerasperf.callbacks.checkpoint.files import CheckpointFiles
from kerasperf.callbacks.checkpoint.paths import KnownPaths, variables_of
from kerasperf.runtime import background
from kerasperf.runtime.errors import StorageError

pytestmark = [pytest.mark.backends, pytest.mark.integration]

EXITING = """
import pathlib, sys, time
import numpy as np
from kerasperf.callbacks.checkpoint import files, writer
from kerasperf.distribute.cluster.watchdog import end_process

write_array = np.lib.format.write_array
np.lib.format.write_array = lambda *a, **k: (time.sleep(0.5), write_array(*a, **k))
manifest = {"best": {}, "position": {"step": 1, "epoch": 0}, "arrays": {"a": None}}
folder = files.CheckpointFiles(pathlib.Path(sys.argv[1]))
writer.Writer(folder, 1).start(manifest, {"a": np.ones(3)}, is_best=False)
"""


class Counter(keras.callbacks.Callback):
    """Changes its state in place."""

    def __init__(self):
        super().__init__()
        self.count = np.zeros(1)

    def on_train_batch_begin(self, batch, logs=None):
        self.count += 1

    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


@pytest.fixture
def disk(monkeypatch):
    """An event. No write begins before it is set."""
    is_ready, write = threading.Event(), CheckpointFiles.write

    def held(*arguments, **options):
        assert is_ready.wait(60)
        write(*arguments, **options)

    monkeypatch.setattr(CheckpointFiles, "write", held)
    yield is_ready
    is_ready.set()


def test_steps_go_on_during_a_write_and_change_nothing_in_it(tmp_path, disk, monkeypatch, capsys):
    fit(after_two := plain_model(), steps_per_epoch=2)
    monkeypatch.setattr(writer, "SLOW_SECONDS", 0)
    stored_by_then = []
    release = At(
        1, 5, lambda: (stored_by_then.extend(names(tmp_path)), disk.set(), background.finish())
    )
    fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(tmp_path, 2), Counter(), release])

    assert not stored_by_then and "checkpoints come later" in capsys.readouterr().err
    # The save of step 4 slipped, and `fit` did not return before that of step 6 was whole.
    assert [int(name.split("-")[1]) for name in names(tmp_path)] == [2, 5, 6]
    arrays = CheckpointFiles(tmp_path).arrays("step-00000002-epoch-0000.npz")
    assert arrays["callbacks/Counter.0"] == 2
    for path, weight in variables_of(after_two)["weights"].items():
        assert np.array_equal(arrays[f"weights/{path}"], weight.numpy())


def test_a_fit_that_raises_waits_for_its_write(tmp_path, disk):
    later = At(1, 3, threading.Timer(0.3, disk.set).start)
    with pytest.raises(Crash):
        fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(tmp_path, 2), later, At(1, 3)])
    assert names(tmp_path) == ["step-00000002-epoch-0000"]


def test_other_callbacks_find_the_last_checkpoint_as_training_ends(tmp_path, disk):
    found, later = [], At(1, 6, threading.Timer(0.3, disk.set).start)
    lister = keras.callbacks.LambdaCallback(on_train_end=lambda _: found.extend(names(tmp_path)))
    fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(tmp_path), later, lister])
    assert found == ["step-00000006-epoch-0001"]


def test_a_best_that_was_not_written_is_no_score_to_beat(monkeypatch):
    write = CheckpointFiles.write

    def failing(files, manifest, *arguments, **options):
        if manifest["position"]["epoch"] in (2, 4):
            raise OSError("no room")
        write(files, manifest, *arguments, **options)

    def score(epoch, logs):
        background.finish()
        logs["score"] = [3.0, 1.0, 2.0, 2.5][epoch]

    monkeypatch.setattr(CheckpointFiles, "write", failing)
    checkpoint = kp.callbacks.Checkpoint("memory://writer/best", monitor="score")
    scorer = keras.callbacks.LambdaCallback(on_epoch_end=score)
    with pytest.raises(StorageError, match="last checkpoint is not stored"):
        fit(plain_model(), epochs=4, callbacks=[checkpoint, scorer])
    assert checkpoint._files.newest(best=True)["best"] == {"score": 2.0}


@pytest.mark.parametrize("ending", ["raise RuntimeError", "end_process('a rank is lost')"])
def test_a_process_does_not_exit_before_its_write_is_whole(tmp_path, ending):
    command = [sys.executable, "-c", EXITING + ending, tmp_path]
    assert subprocess.run(command, capture_output=True, timeout=100).returncode == 1
    assert CheckpointFiles(tmp_path).newest()["file"] == "step-00000001-epoch-0000.npz"


def test_variables_that_come_later_are_named_too():
    paths = KnownPaths(model := plain_model())
    before = len(paths.variables()["optimizers"])
    model.optimizer.build(model.trainable_variables)
    assert len(paths.variables()["optimizers"]) == before + 4
