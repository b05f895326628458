"""A user's own model is stopped, moved, resumed, made longer, fine-tuned and exported."""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import image_files
import keras
import numpy as np
import onnxruntime
import own_models
import pytest
import small_runs
from keras import layers
from PIL import Image

from kerasperf.analysis.goodput import Attempt, History, Work
from kerasperf.callbacks.checkpoint.files import CheckpointFiles, step_of
from kerasperf.cli.main import main
from kerasperf.runs import progress, stored, stored_config
from kerasperf.runtime import notices, settings
from kerasperf.tasks.classification import Classification

pytestmark = [pytest.mark.usefixtures("restored_process"), pytest.mark.integration]

TRAIN = "train --model=net.keras --data_dir=labels.csv --batch_size=6 --learning_rate=0.05"
TRAIN += " --loss_scale=8 --eval_every=1"
STILL = "--batch_size=2 --steps=1 --learning_rate=0 --precision=float32"
FUNCTIONS = """
import keras
from keras import layers


def grey(classes, input_shape=(8, 8, 1)):
    members = [layers.Lambda(lambda x: x / 255), layers.Flatten(), layers.Dense(classes)]
    return keras.Sequential([keras.Input(input_shape), *members])
"""


def run(line, code=0):
    """Returns the output and the messages."""
    notices.forget()
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = main(line.split())
        except SystemExit as exit:
            found = exit.code
    assert found == code, err.getvalue()
    return out.getvalue(), err.getvalue()


def stop_in_first_epoch(line):
    stop = mock.Mock(side_effect=lambda *_: signal.raise_signal(signal.SIGTERM))
    with mock.patch.object(progress.Progress, "on_epoch_end", stop):
        return run(line, 143)


def scoring(*values):
    """Each evaluation gives the next of these."""
    return mock.patch.object(Classification, "evaluate", side_effect=[{"top1": v} for v in values])


def save_net(path, *head):
    """It does not scale its pixels, so a run has to choose a scale and remember it."""
    keras.config.set_dtype_policy("float32")
    body = [layers.Conv2D(4, 3), layers.Dropout(0.1), layers.GlobalAveragePooling2D()]
    own_models.stack(*body, *(head or [layers.Dense(5, "softmax")])).save(path)


def write_table(path, encoding="utf-8", leave_out=None):
    files = [file for file in sorted(Path("photos").glob("*/*/*")) if file != leave_out]
    rows = [f"{file},{file.parent.name},{file.parts[1]}\n" for file in files]
    Path(path).write_text("".join(["filename,label,split\n", *rows]), encoding)


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def opened(folder, checkpoint=None):
    return stored.open_run(stored_config.read(Path(folder)), checkpoint=checkpoint)


def best_step(folder):
    files = CheckpointFiles(Path(folder, "checkpoints"))
    return step_of(files.folder / files.newest(best=True)["file"])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A project with a run that was stopped, and with that run finished in another place."""
    root, chosen = tmp_path_factory.mktemp("own"), settings.current()
    (root / "first").mkdir()
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(root)):
        with contextlib.chdir(root / "first"):
            image_files.make_folders("photos", 3, 4, 8, 2)
            write_table("labels.csv")
            save_net("net.keras")
            with scoring(0.5):
                stop_in_first_epoch(f"{TRAIN} --epochs=2")
            shutil.copytree(next(Path("results").iterdir()), "stopped")
        with contextlib.chdir((root / "first").rename(root / "project")), scoring(0.9):
            write_table("labels.csv", "utf-16")
            said = run(f"{TRAIN} --epochs=2")[1]
            shutil.copytree(max(Path("results").iterdir()), "run")
    settings.set_current(chosen)
    return root / "project", said


@pytest.fixture
def project(made, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(made[0], tmp_path / "project"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_project_that_was_moved_with_its_model_resumes(made, project):
    assert "resuming after step 2" in made[1] and len(os.listdir("results")) == 1
    assert [file.name for file in Path("run").glob("*.keras")] == ["model.keras"]
    other = TRAIN.replace("net.keras", "own_models:with_own_layers")
    assert "--model was" in run(f"{other} --epochs=2 --results_dir=stopped", 2)[1]
    save_net("net.keras")
    assert "the model it is for" in run(f"{TRAIN} --epochs=2 --results_dir=stopped", 2)[1]


def test_a_stopped_run_is_used_and_exported_without_its_file(project):
    run("evaluate --results_dir=stopped --model=net.keras --data_dir=labels.csv")
    os.remove("net.keras")
    use = "predict --input=photos/val --precision=float32"
    lines = run(f"{use} --results_dir=stopped")[0]
    assert lines == run(f"{use} --results_dir=run --checkpoint=2")[0]
    assert lines != run(f"{use} --results_dir=run")[0]
    run("export --results_dir=stopped --checkpoint=best --format=onnx")
    paths, names, chances = zip(*map(str.split, lines.splitlines()), strict=True)
    pixels = np.stack([Image.open(path) for path in paths])
    session = onnxruntime.InferenceSession("stopped/onnx/model.onnx")
    classes, found = session.run(["classes", "probabilities"], {"pixels": pixels})
    assert tuple(classes) == names
    np.testing.assert_allclose(found.max(1), np.float32(chances), atol=0.02)


def test_a_stopped_function_is_imported_only_where_the_command_names_it(project):
    Path("mine.py").write_text(FUNCTIONS)
    data = "--data_dir=labels.csv --batch_size=6 --loss_scale=8"
    stop_in_first_epoch(f"train --model=mine:grey {data} --results_dir=coded")
    del sys.modules["mine"]
    uses = ["evaluate", "predict --input=photos", "export --checkpoint=latest"]
    lines = [f"{use} --results_dir=coded" for use in uses]
    lines += [f"train --fine_tune=coded {data}", f"train --fine_tune=coded {data} --results_dir=b"]
    for line in lines:
        assert "add --model=mine:grey" in run(line, 2)[1]
        assert "mine" not in sys.modules
    printed = run("predict --results_dir=coded --model=mine:grey --input=photos/val")[0]
    assert len(printed.splitlines()) == 6
    del sys.modules["mine"]


@pytest.mark.parametrize(
    "model",
    [
        "",
        "--model=net.keras",
        pytest.param("--model=run/model.keras", marks=pytest.mark.slow),
        pytest.param("--model=alone.keras", marks=pytest.mark.slow),
    ],
)
def test_fine_tuning_keeps_the_weights_the_pixel_scale_and_known_classes(project, model):
    shutil.copy("run/model.keras", "alone.keras")
    image_files.make_folders("others", ["class002", "new"], 2, 8, 0)
    tune = f"train --fine_tune=run --checkpoint=2 {model} --data_dir=others {STILL}"
    assert "It knows 1 of these 2" in run(f"{tune} --results_dir=tuned")[1]
    (*body, kernel, bias), (*new_body, new_kernel, new_bias) = (
        opened(*which)[1].get_weights() for which in [("run", "2"), ("tuned",)]
    )
    np.testing.assert_equal(
        [new_body, new_kernel[:, 0], new_bias[0]], [body, kernel[:, 2], bias[2]]
    )
    old, new = (json.loads(Path(name, "images.json").read_text()) for name in ("run", "tuned"))
    assert new["transform"] == old["transform"] and new["classes"] == ["class002", "new"]
    if not model:
        shutil.rmtree("run")
        assert "has finished" in run(f"{tune} --results_dir=tuned")[1]
        longer = tune.replace("--steps=1", "--steps=2")
        assert "resuming after step 1" in run(f"{longer} --results_dir=tuned")[1]


@pytest.mark.slow
def test_one_output_for_two_classes_is_fine_tuned_to_three_and_back(project):
    save_net("binary.keras", layers.Dense(1, "sigmoid"))
    image_files.make_folders("two", 2, 2, 8, 0)
    train = f"train --model=binary.keras {STILL}"
    run(f"{train} --data_dir=two --results_dir=a")
    run(f"{train} --data_dir=photos --fine_tune=a --results_dir=b")
    run(f"{train} --data_dir=two --fine_tune=b --results_dir=c")
    weights = [opened(name)[1].get_weights() for name in "abc"]
    assert [one[-1].shape for one in weights] == [(1,), (3,), (1,)]
    assert "is of" in run("train --fine_tune=a --model=resnet20 --data_dir=two", 2)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "function"), [("translation", "translator"), ("speech", "listener")]
)
def test_text_and_speech_are_stopped_used_and_fine_tuned(project, task, function):
    small_runs.write_data(task, Path("data"), 8)
    size = "--batch_size=2 --loss_scale=8 --beam_size=1"
    data = " ".join([*small_runs.data_flags(task, "data"), size])
    vocabulary = "--vocabulary_size=40" * (task == "translation")
    stop_in_first_epoch(f"train --model=own_models:{function} {data} {vocabulary} --results_dir=a")
    run(f"evaluate --results_dir=a {' '.join(small_runs.data_flags(task, 'data', 'eval'))}")
    run(f"train --fine_tune=a {data} --steps=1 --learning_rate=0 --results_dir=b")
    old, new = ([w.numpy() for w in opened(name)[1].trainable_weights] for name in "ab")
    np.testing.assert_equal(new, old)


@pytest.mark.slow
def test_virtual_workers_resume_to_the_same_weights(project):
    train = f"{TRAIN} --batch_size=3 --epochs=2 --virtual_workers=2"
    run(f"{train} --results_dir=whole")
    stop_in_first_epoch(f"{train} --results_dir=parts")
    run("evaluate --results_dir=parts")
    run(f"{train} --results_dir=parts")
    np.testing.assert_equal(*(opened(name)[1].get_weights() for name in ("whole", "parts")))


def test_the_best_is_chosen_anew_on_other_evaluation_data(project):
    write_table("labels.csv", leave_out=Path("photos/val/class000/0000.jpg"))
    with scoring(0.3, 0.2):  # the old best is 0.5, on easier data
        said = run(f"{TRAIN} --epochs=3 --results_dir=stopped")[1]
    assert "chosen anew" in said and best_step("stopped") == 4
    assert (
        "step-00000004" in run("predict --results_dir=stopped --checkpoint=best --input=photos")[1]
    )


def test_the_model_that_ended_a_shorter_run_stays_the_best(project):
    ended = opened("run")[1].get_weights()
    with scoring(0.6, 0.7):  # after 0.5, and 0.9 at the shorter run's end
        run(f"{TRAIN} --epochs=4 --keep_checkpoints=1 --results_dir=run")
    assert sorted(map(step_of, Path("run/checkpoints").glob("*.npz"))) == [4, 8]
    np.testing.assert_equal(opened("run", "best")[1].get_weights(), ended)


def test_a_later_score_on_other_data_leaves_the_goodput_and_the_best(project):
    before = summary_of("run")
    write_table("labels.csv", leave_out=Path("photos/val/class000/0000.jpg"))
    with scoring(0.1):
        assert "no score on this data" in run(f"{TRAIN} --epochs=2 --results_dir=run")[1]
    after = summary_of("run")
    assert after["metrics"]["top1"] == 0.1
    assert all(after[name] == before[name] for name in ("goodput", "wall_seconds", "attempts"))
    np.testing.assert_equal(*(opened("run", name)[1].get_weights() for name in ("best", None)))


def test_the_time_until_a_run_is_made_longer_is_not_down():
    def attempt(began, finished):
        seconds = {"steps": 10, "start_up": 0, "checkpoints": 0, "evaluation": 0}
        return Attempt(began, began + 10, 1, 5, seconds, finished)

    attempts = attempt(0, False), attempt(20, True), attempt(90_000, True)
    fields = History(attempts, Work(15, 30)).fields()
    assert (fields["wall_seconds"]["down"], fields["goodput"]) == (10, 0.75)
