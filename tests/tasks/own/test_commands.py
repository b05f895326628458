"""A user's model through every command."""

import json
import os
import shutil
import sys
from pathlib import Path

import forked_commands
import image_files
import keras
import numpy as np
import own_models
import pytest
import small_runs
from keras import layers
from PIL import Image

from kerasperf.cli.main import main

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("restored_process")]

QUICK = "--batch_size=6 --epochs=4 --learning_rate=0.1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command among images of three colours. Returns all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    image_files.make_folders(tmp_path / "data", 3, 8, 8, 2)

    def command(line, code=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == code, printed.err
        return printed.err if code else printed.out

    return command


def save_net(path, classes=5):
    keras.config.set_dtype_policy("float32")
    members = [layers.Rescaling(1 / 127.5, -1), layers.Conv2D(6, 3), layers.Dropout(0.1)]
    head = [layers.GlobalAveragePooling2D(), layers.Dense(classes, "softmax")]
    own_models.stack(*members, *head).save(path)


def summary_in(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_a_file_is_trained_and_stays_a_stock_file(run):
    save_net("net.keras")
    train = f"train --model=net.keras --data_dir=data {QUICK}"
    run(train)
    (folder,) = Path("results").glob("net-*")
    assert summary_in(folder)["metrics"]["top1"] == 1 and summary_in(folder)["loss_scale"] > 1
    save_net("net.keras")
    assert "the model it is for" in run(f"{train} --results_dir={folder}", 2)
    Path("net.keras").unlink()

    printed = run(f"predict --results_dir={folder} --input=data/val")
    paths, names, chances = zip(*map(str.split, printed.splitlines()), strict=True)
    assert list(names) == [Path(path).parent.name for path in paths]
    pixels = np.float32([np.asarray(Image.open(path)) for path in paths])
    stock = keras.saving.load_model(folder / "model.keras", compile=False)
    np.testing.assert_allclose(np.max(stock(pixels), 1), np.float32(chances), atol=0.02)

    # With no run, and with no names for its classes but where its run's files lie beside it.
    beside = run(f"predict --model={folder}/model.keras --input=data/val")
    assert tuple(line.split()[1] for line in beside.splitlines()) == names
    shutil.copy(folder / "model.keras", "alone.keras")
    assert run("evaluate --model=alone.keras --data_dir=data").split()[:2] == ["top1", "1.0000"]
    run("export --model=alone.keras --output=served")
    assert Path("served/saved_model.pb").exists()
    image_files.make_folders("two", 2, 1, 8, 1)
    assert "tells 3 classes apart" in run("evaluate --model=alone.keras --data_dir=two", 2)


@pytest.mark.filterwarnings("error:Skipping variable loading")
def test_a_function_is_imported_only_where_the_command_names_it(run):
    shutil.copy(own_models.__file__, "mine.py")
    model = "--model=mine:with_own_layers"
    run(f"train {model} --data_dir=data {QUICK} --results_dir=run")
    del sys.modules["mine"]
    for command in ("evaluate", "predict --input=data/val", "export"):
        assert f"add {model}" in run(f"{command} --results_dir=run", 2)
        assert "mine" not in sys.modules
    trained = summary_in("run")["metrics"]
    run(f"evaluate --results_dir=run {model}")
    assert summary_in("run")["metrics"] == pytest.approx(trained) and trained["top1"] == 1
    run(f"export --results_dir=run {model} --precision=float32")
    assert Path("run/saved_model/saved_model.pb").exists()
    del sys.modules["mine"]


def test_a_model_that_would_not_save_is_refused_before_it_trains(run):
    printed = run("train --model=own_models:unsavable --data_dir=data --results_dir=run", 2)
    assert "get_config" in printed and not Path("run").exists()
    assert run("predict --model=own_models:unsavable --input=data/val").count("\n") == 6


@pytest.mark.filterwarnings("error:overflow")
@pytest.mark.parametrize(
    ("task", "function", "objects"),
    [("translation", "translator", "tokens"), ("speech", "listener", "frames")],
)
def test_text_and_speech_take_a_subclass_of_their_model(task, function, objects, run):
    small_runs.write_data(task, Path("corpus"), 8)
    flags = " ".join([*small_runs.data_flags(task, "corpus"), "--steps=2 --precision=float32"])
    flags += " --vocabulary_size=40" * (task == "translation")
    save_net("net.keras")
    assert "must be a subclass of kp.models." in run(f"train --model=net.keras {flags}", 2)
    run(f"train --model=own_models:{function} {flags} --results_dir=run")
    source = "corpus/text.en" if task == "translation" else "corpus/wav"
    lines = run(f"predict --results_dir=run --input={source}").splitlines()
    assert len(lines) == (16 if task == "translation" else 4)
    run("benchmark --model=run/model.keras --steps=4 --forward_only --results_dir=timed")
    assert summary_in("timed")["objects"] == objects


@pytest.mark.job
@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_weights(run, tmp_path):
    save_net("net.keras")
    flags = f"--model={tmp_path}/net.keras --data_dir={tmp_path}/data --results_dir=run"
    flags = [*flags.split(), "--batch_size=3", "--epochs=3", "--checkpoint_every=2"]
    with forked_commands.serving(tmp_path) as train:
        whole = train(tmp_path / "whole", flags, workers=2)
        assert any(train(tmp_path / "cut", flags, workers=2, at=7).codes)
        resumed = train(tmp_path / "cut", flags, workers=2)
    assert whole.codes == resumed.codes == [0, 0] and "resum" in resumed.output
    both = [
        keras.saving.load_model(done.run / "model.keras", compile=False)
        for done in (whole, resumed)
    ]
    np.testing.assert_equal(*(model.get_weights() for model in both))


@pytest.mark.slow
def test_tune_writes_a_flagfile_that_works_elsewhere(run):
    own_models.recommender().save("net.keras")
    run("tune --model=net.keras --time_budget=60 --steps=8")
    os.chdir("data")
    assert "samples/s" in run("benchmark --flagfile=../tuned.flags")
