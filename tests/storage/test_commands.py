"""The commands, with everything that they read and write on a real S3 server."""

import json
import sys
from unittest import mock

import jobs
import numpy as np
import object_store
import pytest
import small_runs
from safetensors.numpy import save_file

from kerasperf.cli.main import main
from kerasperf.distribute.launch import launcher
from kerasperf.models import published_files

pytestmark = [pytest.mark.usefixtures("restored_process"), pytest.mark.integration]


def flags_for(task, store, folder):
    small_runs.write_data(task, folder, 8)
    data = small_runs.data_flags(task, store.put(folder, "data"))
    return [*small_runs.FLAGS[task].split(), *data, f"--results_dir={store.url}/run", "--steps=4"]


def said_by(capsys, *arguments, code=0):
    with small_runs.reduced_models():
        found = main(arguments)
    said = "".join(capsys.readouterr())
    assert found == code, said
    return said


def test_a_run_is_trained_used_and_reported(store, tmp_path, capsys):
    run, flags = f"{store.url}/run", flags_for("classification", store, tmp_path / "data")
    flags += ["--precision=float32", "--optimizer=SGD", "--tensorboard", "--profile_steps=2:2"]
    store.client.pipe_file(f"{store.url}/inner.flags", "\n".join(flags).encode())
    store.client.pipe_file(f"{store.url}/train.flags", b"--flagfile=inner.flags")
    store.client.pipe_file(f"{run}/metrics.jsonl", b"of a run that reached no checkpoint")
    train = ["train", f"--flagfile={store.url}/train.flags"]
    said = said_by(capsys, *train)
    assert "has finished" in said_by(capsys, *train)
    assert "holds a run already" in said_by(capsys, "benchmark", *flags, code=2)
    assert "top1" in said_by(capsys, "evaluate", f"--results_dir={run}")
    lines = said_by(capsys, "predict", f"--results_dir={run}", f"--input={store.url}/data/val")
    assert f"{store.url}/data/val/class001/0000.jpg\tclass00" in lines
    assert said_by(capsys, "report", run).strip() == f"{run}/report.html"
    store.client.copy(f"{run}/summary.json", f"{store.url}/again/1/summary.json")
    assert "Speed of B over A: 1.0" in said_by(capsys, "compare", run, f"{store.url}/again")

    names = store.names("run")
    assert {name.split("/")[0] for name in names} == {
        *("checkpoints", "model.keras", "images.json", "train-config.json", "summary.json"),
        "attempts.json",
        *("metrics.jsonl", "unfinished-metrics.jsonl", "tensorboard", "timeline", "report.html"),
    }
    assert "timeline/rank0/steps-2-2.trace.json.gz" in names
    summary = json.loads(store.client.cat_file(f"{run}/summary.json"))
    assert summary["config"]["results_dir"] == run and len(summary["evaluations"]) == 2
    written = said.encode() + b"".join(store.client.cat_file(f"{run}/{name}") for name in names)
    assert object_store.KEY.encode() not in written and object_store.SECRET.encode() not in written


@pytest.mark.parametrize(("given", "isolate"), [("memory://bucket/run", False), ("run", None)])
def test_workers_keep_the_network_for_a_url(given, isolate, capsys):
    flags = ["benchmark", "--model=resnet20", "--workers=2", f"--results_dir={given}"]
    with mock.patch.object(launcher, "launch", return_value=0) as launch:
        said_by(capsys, *flags)
        assert launch.call_args.kwargs["isolate"] is isolate
        said = said_by(capsys, *flags, "--isolate", code=0 if isolate is None else 2)
    assert ("Leave --isolate out" in said) == (isolate is False)


def test_published_weights_are_read(store, tmp_path):
    (folder := tmp_path / "weights").mkdir()
    save_file({"bias": np.arange(3.0)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"depths": [1]}')
    url = store.put(folder, "weights")
    assert published_files.read_config(url) == {"depths": [1]}
    assert published_files.open_weights(url).get_tensor("bias").tolist() == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["translation", "speech"])
def test_the_other_tasks_are_trained_and_used(task, store, tmp_path, capsys):
    said_by(capsys, "train", *flags_for(task, store, tmp_path / "data"), "--precision=float32")
    data = small_runs.data_flags(task, f"{store.url}/data", "eval")
    assert "eval_examples" in said_by(capsys, "evaluate", f"--results_dir={store.url}/run", *data)


@pytest.mark.slow
@pytest.mark.job
def test_a_job_is_trained_and_exported(store, tmp_path):
    flags = [*flags_for("classification", store, tmp_path / "data"), "--precision=float32"]
    for arguments in (
        ["train", *flags, "--workers=2"],
        ["export", f"--results_dir={store.url}/run"],
    ):
        done = jobs.finish(jobs.start([sys.executable, "-m", "kerasperf", *arguments]))
        assert done.returncode == 0, done.stderr
    assert json.loads(store.client.cat_file(f"{store.url}/run/summary.json"))["workers"] == 2
    assert {"saved_model.pb", "variables/variables.index"} <= set(store.names("run/saved_model"))
