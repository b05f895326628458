"""What a real `Checkpoint` does with the launcher's request. The test plays the launcher."""

import os

import pytest
from stopped_fits import At, bits, fit, names, new_model

import kerasperf as kp
from kerasperf.callbacks.checkpoint.files import CheckpointFiles
from kerasperf.distribute.cluster import progress, variables

pytestmark = pytest.mark.backends


@pytest.fixture
def files(tmp_path, monkeypatch, restored_process):
    os.environ.update({variables.RANK: "0", variables.PORTS: "1", variables.SLOTS: "2"})
    os.environ[variables.EXITS] = str(tmp_path)
    monkeypatch.setattr(progress, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(progress, "_saved", {})
    return progress.Files(tmp_path)


def train(folder, *callbacks):
    model = new_model(accumulation_steps=2)
    fit(model, epochs=2, callbacks=[*callbacks, kp.callbacks.Checkpoint(folder, 100)])
    return model


def test_it_saves_after_the_running_update_and_the_run_stays_the_same(files, tmp_path):
    with pytest.raises(SystemExit) as stop:
        train(tmp_path / "run", At(1, 3, files.request.touch))
    assert stop.value.code == progress.GROW_EXIT_CODE and files.stopped.exists()
    assert names(tmp_path / "run") == ["step-00000004-epoch-0000"] and files.saved_steps() == 4
    assert bits(train(tmp_path / "run")) == bits(train(tmp_path / "whole"))


def test_it_goes_on_if_the_checkpoint_is_not_stored(files, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setattr(CheckpointFiles, "write", refuse)
    train(tmp_path / "run", steps := At(1, 2, files.request.touch))
    assert len(steps.seen) == 12 and not (files.request.exists() or files.stopped.exists())
