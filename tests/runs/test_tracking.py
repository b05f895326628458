"""Runs in a real MLflow server on loopback, and in Weights & Biases offline."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jobs
import keras
import pytest
import small_runs

from kerasperf.cli.main import main
from kerasperf.distribute import job
from kerasperf.distribute.launch import launcher
from kerasperf.runs import presets
from kerasperf.runs.tracking import service
from kerasperf.runs.tracking.tracker import Tracker
from kerasperf.runtime.errors import InputError
from kerasperf.training.job_callbacks import for_this_rank

pytestmark = pytest.mark.integration

TESTS = Path(__file__).parents[1]


def tracked(folder, what):
    paths = os.pathsep.join([str(TESTS), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
    command = [sys.executable, TESTS / "runs/scripts/tracked.py", what]
    done = jobs.finish(jobs.start(command, {"PYTHONPATH": paths}, cwd=folder), timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text()), done


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """One run: killed and made longer under MLflow, then made longer and stopped under W&B."""
    found, done = tracked(folder := tmp_path_factory.mktemp("tracked"), "commands")
    losses = [[line["step"], line["loss"]] for line in small_runs.logged_steps(folder / "run")]
    return found, losses, done, folder / "run"


def test_a_resumed_run_is_one_run_in_mlflow_with_each_step_once(commands):
    found, losses, done, _ = commands
    assert (found["killed"], found["resumed"], found["runs"]) == ("killed", 0, 1)
    killed, run = found["after the kill"]["run"], found["mlflow"]["run"]
    assert (killed["status"], run["status"], killed["id"]) == ("KILLED", "FINISHED", run["id"])
    assert "resuming after step 4" in done.stderr and killed["metrics"]["step/loss"] == losses[:5]
    assert run["metrics"]["step/loss"] == losses[:9]
    assert run["metrics"]["epoch/number"] == [[3, 1], [6, 2], [9, 3]]
    assert run["metrics"]["top1"] == [[9, found["summary"]["metrics"]["top1"]]]
    assert run["metrics"]["samples_per_second"] == [[9, found["summary"]["samples_per_second"]]]
    assert (run["params"]["epochs"], run["tags"]["epochs"]) == ("2", "3")
    assert "mlflow does not take the logs: The server is away." in done.stderr
    assert "http://" not in done.stdout


def test_a_resumed_run_is_one_run_in_wandb(commands):
    found, losses, _, run = commands
    assert (found["stopped"], found["finished"]) == (143, 0)
    stopped, finished = found["wandb"]
    assert (
        stopped["id"] == finished["id"] == json.loads((run / "tracking.json").read_text())["wandb"]
    )
    rows = [*stopped["rows"], *finished["rows"]]
    assert [[row["_step"], row["step/loss"]] for row in rows] == losses[9:]
    assert [row["_step"] for row in rows if "epoch/loss" in row] == [12, 15]
    metrics = json.loads((run / "summary.json").read_text())["metrics"]
    assert finished["summary"].items() >= metrics.items()


def test_the_tools_own_callbacks_record_our_metrics(commands):
    assert_recorded_once(commands[0]["own callbacks"])


@pytest.mark.job
@pytest.mark.slow
def test_the_tools_own_callbacks_record_our_metrics_once_a_job(tmp_path):
    found, done = tracked(tmp_path, "job")
    assert found["code"] == 0, done.stderr
    assert_recorded_once(found)


def assert_recorded_once(found):
    assert [name for name in found["mlflow"] if name != "run"] == ["rank 0"]
    rates = found["mlflow"]["rank 0"]["metrics"]["samples_per_second"]
    rows = [row for run in found["wandb"] for row in run["rows"] if "epoch/epoch" in row]
    assert [[row["epoch/epoch"], row["epoch/samples_per_second"]] for row in rows] == rates
    assert len(rates) == 2 and all(rate > 0 for _, rate in rates)


def test_only_rank_0_keeps_the_tools_callbacks_and_their_subclasses():
    theirs = type("Logger", (keras.callbacks.Callback,), {"__module__": "wandb.integration.keras"})
    callbacks = [theirs(), type("Mine", (theirs,), {})(), keras.callbacks.Callback()]
    assert for_this_rank(callbacks) == callbacks
    with mock.patch.object(job, "rank", return_value=1):
        assert for_this_rank(callbacks) == callbacks[2:]


def test_a_tool_that_cannot_be_reached_is_named_before_training(tmp_path):
    config = presets.configure("resnet20", results_dir=str(tmp_path), track="mlflow")
    with (
        mock.patch.object(service, "open_run", side_effect=OSError("No route")),
        pytest.raises(InputError, match="--track=mlflow: the run cannot be opened: No route"),
        Tracker(config) as tracker,
    ):
        tracker.start(config, 0, 1)


def test_tracking_workers_keep_the_network(capsys):
    flags = ["train", "--model=resnet20", "--workers=2", "--track=mlflow"]
    with mock.patch.object(launcher, "launch", return_value=0) as launch:
        assert main(flags) == 0 and launch.call_args.kwargs["isolate"] is False
        assert main([*flags, "--isolate"]) == 2
    assert "could not reach mlflow" in capsys.readouterr().err


def test_a_missing_tool_names_its_extra():
    script = "import sys; sys.modules['wandb'] = None; from kerasperf.cli.main import main; main()"
    command = [sys.executable, "-c", script, "train", "--model=resnet20", "--track=wandb"]
    assert '".[wandb]"' in subprocess.run(command, capture_output=True, text=True).stderr
