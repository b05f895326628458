"""Real jobs under `--min_workers` that lose a worker for good, and get it back."""

import contextlib
import json
import os
import signal
import sys

import jobs
import psutil
import pytest
import small_runs
from elastic_runs import Run, variables_for

from kerasperf.callbacks.checkpoint.files import CheckpointFiles
from kerasperf.runtime.cores import cores_per_worker

pytestmark = pytest.mark.job

KERASPERF = [sys.executable, "-m", "kerasperf"]
REDUCING = "import small_runs; (held := small_runs.reduced_models()).__enter__()"


@pytest.mark.parametrize(
    "engine",
    [
        *jobs.engines("jax"),
        *(pytest.param(e, marks=[jobs.needs(e), pytest.mark.slow]) for e in ("gloo", "tensorflow")),
    ],
)
def test_a_script_shrinks_and_grows_and_ends_on_the_same_bits(tmp_path, engine):
    flags = ["--workers=2", "--min_workers=1", f"--engine={jobs.name_of(engine)}"]
    variables = {**variables_for(engine, sets_threads=False), "KERASPERF_GROW_AFTER": "1"}
    with Run(tmp_path) as run:
        launcher = run.start([*KERASPERF, "launch", *flags, *run.program], variables)
        run.wait_for_steps(2)
        (tmp_path / "broken").touch()
        os.kill(run.read("rank1")["pid"], signal.SIGKILL)
        run.wait_for_steps(1, steps=1)
        (tmp_path / "broken").unlink()
        run.wait_for_steps(2, steps=2)
        run.hurry()
        assert launcher.wait(300) == 0, run.log.read_text()
    run.check(engine, [2, 1, 2])
    assert "Run the same command again" not in run.log.read_text()
    assert 0 < run.read("result")["summary"]["lost_steps"] <= 4  # growing loses none


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_train_ends_on_the_worker_that_is_left_with_the_same_bits(tmp_path, backend):
    command = [*KERASPERF, "train", *small_runs.write_data("classification", tmp_path / "data")]
    command += [f"--backend={backend}", "--steps=120", "--checkpoint_every=4"]
    (tmp_path / "sitecustomize.py").write_text(REDUCING)
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    whole, shrunk = tmp_path / "whole", tmp_path / "shrunk"
    with Run(tmp_path) as run:
        flags = ["--virtual_workers=2", f"--results_dir={whole}"]
        alone = run.start([*command, *flags], variables | variables_for(backend))
        assert alone.wait(600) == 0, run.log.read_text()
        flags = ["--workers=2", "--min_workers=1", f"--results_dir={shrunk}"]
        launcher = run.start([*command, *flags], variables | {"KERASPERF_GROW_AFTER": "inf"})
        run.wait_until(lambda: any(shrunk.glob("checkpoints/step-*")))

        def kill_rank_1():
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(launcher.pid).children(recursive=True):
                    if process.environ().get("KERASPERF_RANK") == "1":
                        process.kill()
            return launcher.poll() is not None

        run.wait_until(kill_rank_1, 600)
        assert launcher.returncode == 0, run.log.read_text()
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (whole, shrunk)]
    assert [one["workers"] for one in summaries[1]["attempts"]] == [2, 1]
    assert summaries[1]["environment"]["worker_cores"] == cores_per_worker(2)
    assert summaries[1]["metrics"] == summaries[0]["metrics"]
    assert (
        summaries[1]["wall_seconds"]["evaluation"] > 0 and "over 2 attempts" in run.log.read_text()
    )
    assert last_weights(shrunk) == last_weights(whole)


def last_weights(folder):
    files = CheckpointFiles(folder / "checkpoints")
    arrays = files.arrays(files.newest()["file"])
    return {name: array.tobytes() for name, array in arrays.items() if name.startswith("weights/")}
