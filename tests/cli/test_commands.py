"""The commands from end to end, on small generated images."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import keras
import pytest
import small_runs
import tensorflow as tf
from image_files import make_folders, make_tfrecords

import kerasperf as kp
from kerasperf.callbacks.checkpoint.files import claimed
from kerasperf.cli.main import main

SMALL = ["--model=resnet20", "--image_size=8", "--batch_size=8"]
REQUIRED = {
    "format", "model", "precision", "workers", "engine", "config", "environment", "steps",
    "skipped_steps", "loss_scale", "samples_per_second", "objects_per_second", "step_seconds",
    "bottleneck", "examples", "metrics",
}  # fmt: skip
pytestmark = [pytest.mark.usefixtures("restored_process"), pytest.mark.integration]


def command(*arguments):
    program = [sys.executable, "-m", "kerasperf", *map(str, arguments)]
    return subprocess.run(program, capture_output=True, text=True, timeout=400)


def here(*arguments):
    return main([str(argument) for argument in arguments])


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = make_folders(root / "data", ["=red", "green [b]", "blue"], 16, 8, 3)
    (data / "train/blue/broken.jpg").write_bytes(b"\xff\xd8\xff not an image")
    flags = [f"--data_dir={data}", f"--results_dir={root / 'run'}", "--epochs=12", "--eval_every=6"]
    done = command("train", *SMALL, *flags, "--learning_rate=0.05")
    assert done.returncode == 0, done.stderr
    return data, root / "run", done


def test_train_learns_and_leaves_a_whole_record(trained):
    _, run, _ = trained
    summary = summary_in(run)
    assert set(summary) >= REQUIRED
    assert (summary["precision"], summary["workers"], summary["format"]) == ("mixed_float16", 1, 1)
    assert summary["examples"] == {"used": 48, "skipped": 1}
    assert summary["metrics"]["top1"] == 1 and summary["metrics"]["eval_examples"] == 9
    assert summary["loss_scale"] > 1 and summary["samples"] == 8 * summary["steps"]
    assert {"threads", "onednn", "allocator", "xla", "device"} <= set(summary["environment"])
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    steps = [line["step"] for line in lines if "step" in line]
    assert steps == list(range(1, summary["steps"] + 1))
    assert [line["end_of_epoch"] for line in lines if "val_top1" in line] == [6]


def test_the_table_goes_to_stdout_and_only_our_own_lines_to_stderr(trained):
    _, _, done = trained
    assert {"samples/s", "top1", "results"} <= {
        line.split()[0] for line in done.stdout.splitlines() if line
    }
    assert "broken.jpg" in done.stderr and " left " in done.stderr
    assert all(
        line.startswith(("kerasperf: ", "step ", "epoch ")) for line in done.stderr.splitlines()
    )


def test_predict_and_evaluate_need_only_the_folder(trained, tmp_path, capsys):
    data, run, _ = trained
    run = shutil.copytree(run, tmp_path / "moved")
    assert here("predict", f"--results_dir={run}", f"--input={data / 'val'}") == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert len(rows) == 9 and all(path.split("/")[-2] == label for path, label, _ in rows)

    other = shutil.copytree(data / "val/blue", tmp_path / "other/val/=red")
    assert here("evaluate", f"--results_dir={run}", f"--data_dir={other.parents[1]}") == 0
    assert "top1           0.0000" in capsys.readouterr().out
    assert [found["metrics"]["top1"] for found in summary_in(run)["evaluations"]] == [1, 0]


def test_predict_keeps_a_line_for_a_broken_file_and_fails(trained, capsys):
    data, run, _ = trained
    assert here("predict", f"--results_dir={run}", f"--input={data / 'train/blue'}") == 2
    captured = capsys.readouterr()
    assert len(captured.out.splitlines()) == 17 and "broken.jpg" in captured.err


def test_half_an_evaluation_pair_is_not_completed_from_the_run(trained, capsys):
    assert here("evaluate", f"--results_dir={trained[1]}", "--eval_target=new.de") == 2
    assert "--eval_target needs --eval_source" in capsys.readouterr().err


def test_the_quick_preset_trains_on_growing_images_and_stores_the_whole_size(trained, tmp_path):
    from kerasperf.data.images import growth

    flags = ["--model=resnet20", "--image_size=16", "--batch_size=4", "--steps=3"]
    with (
        small_runs.reduced_models(),
        mock.patch.object(growth, "growing", wraps=growth.growing) as spy,
    ):
        assert here("train", *flags, f"--data_dir={trained[0]}", f"--results_dir={tmp_path}") == 0
    assert spy.call_args.args[-2:] == (0, 3) and summary_in(tmp_path)["steps"] == 3
    assert kp.load_model(tmp_path / "model.keras").input_shape == (None, 16, 16, 3)


def test_a_finished_run_is_not_overwritten(trained, capsys):
    data, run, _ = trained
    flags = [f"--data_dir={data}", f"--results_dir={run}", "--learning_rate=0.05"]
    assert here("train", *SMALL, *flags) == 2
    assert "holds a run already (--epochs was 12 and is 20)" in capsys.readouterr().err


@pytest.mark.parametrize("left", ["summary.json", "model.keras", "checkpoints"])
def test_benchmark_does_not_write_over_what_a_run_left(trained, tmp_path, capsys, left):
    (tmp_path / left).symlink_to(trained[1] / left)
    assert here("benchmark", *SMALL, f"--results_dir={tmp_path}") == 2
    assert f"holds a run already ({left})" in capsys.readouterr().err


def test_a_folder_that_is_in_use_or_unwritable_fails_before_training(trained, tmp_path, capsys):
    flags = [*SMALL, f"--data_dir={trained[0]}"]
    with claimed(tmp_path):
        assert here("train", *flags, f"--results_dir={tmp_path}") == 2
    assert "in use by another job" in capsys.readouterr().err
    assert here("train", *flags, f"--results_dir={tmp_path / '.lock/run'}") == 2
    assert "cannot write there" in capsys.readouterr().err


def test_running_out_of_memory_suggests_a_budget(monkeypatch, capsys):
    def exhaust(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(keras.Model, "fit", exhaust)
    assert here("benchmark", *SMALL) == 1
    assert "--memory_budget" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", b'{"format": 2}', "it has format 2"),
        ("summary.json", b'{\n"format": 1,,', "summary.json, line 2"),
        ("summary.json", b'{"format": 1, "config": []}', "`config` is missing"),
        ("images.json", b'{"format": 1}', "images.json: it lacks"),
        ("images.json", b'{"format": 1, "classes": [1], "transform": {}}', "but the model's are"),
        ("summary.json", b'{"format": 1, "config": {}, "metrics": null}', "`metrics` is missing"),
        ("model.keras", b"PK\x03\x04", "model.keras: this is not a .keras file"),
    ],
)
def test_a_damaged_run_is_named(trained, tmp_path, capsys, name, content, message):
    run = shutil.copytree(trained[1], tmp_path / "run")
    (run / name).write_bytes(content)
    assert here("evaluate", f"--results_dir={run}") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seed=0", "needs data: give --data_dir"),
        ("--data_dir={tmp}", "train/"),
        ("--checkpoint_every=soon", "`checkpoint_every` must be a number of steps"),
        ("--profile_steps=9:2", "`profile_steps` must be A:B"),
        ("--optimizer=adamm --data_dir={tmp}", "Did you mean Adam?"),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing(tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    assert here("train", *SMALL, *flag.format(tmp=tmp_path).split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [["--forward_only"], ["--optimizer=lamb", "--mixup=0.2"]])
def test_benchmark_says_that_its_data_is_synthetic(tmp_path, capsys, flags):
    arguments = [*SMALL, "--steps=5", "--precision=float32", f"--results_dir={tmp_path}", *flags]
    assert here("benchmark", *arguments) == 0
    assert "synthetic data" in capsys.readouterr().err
    summary = summary_in(tmp_path)
    assert (summary["steps"], summary["timed_steps"], summary["samples"]) == (5, 2, 40)
    assert summary["samples_per_second"] > 0 and not (tmp_path / "model.keras").exists()


def test_gradients_that_stay_infinite_end_the_run_with_code_1(capsys):
    assert here("benchmark", *SMALL, "--steps=60", "--loss_scale=1e30") == 1
    assert "not finite in 50 updates" in capsys.readouterr().err


def test_two_workers_train_on_tfrecords_and_count_each_image_once(tmp_path, capsys):
    data = make_tfrecords(tmp_path / "data", 3, 9, 8, 3, shards=1)
    flags = [f"--data_dir={data}", f"--results_dir={tmp_path / 'run'}", "--precision=float32"]
    done = command("train", *SMALL, *flags, "--steps=4", "--workers=2")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\nsamples/s") == 1 and done.stderr.count("step 4/4") == 1
    summary = summary_in(tmp_path / "run")
    assert (summary["workers"], summary["samples"], summary["exchange"]["exchanges"]) == (2, 64, 4)
    assert summary["examples"] == {"used": 27, "skipped": 0}
    assert here("evaluate", f"--results_dir={tmp_path / 'run'}") == 0
    two, one = (found["metrics"] for found in summary_in(tmp_path / "run")["evaluations"])
    assert two == pytest.approx(one, rel=1e-4)
    assert int(kp.load_model(tmp_path / "run/model.keras").optimizer.iterations) == 4


def test_bad_input_in_a_job_is_one_message(tmp_path):
    flags = [f"--data_dir={tmp_path / 'nowhere'}", f"--results_dir={tmp_path / 'run'}"]
    done = command("train", *SMALL, *flags, "--workers=2")
    assert done.returncode == 2
    assert done.stderr.count("nowhere") == 1 and "Traceback" not in done.stderr
