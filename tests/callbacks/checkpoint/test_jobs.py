"""`Checkpoint` in a job on JAX, where no callback waits for a step. test_resume.py has the rest."""

import shutil
import signal
import sys
from pathlib import Path

import jobs
import keras
import pytest
import toy

import kerasperf as kp
from kerasperf.callbacks.checkpoint.files import CheckpointFiles

pytestmark = [pytest.mark.backends, pytest.mark.job, jobs.needs("jax")]
SCRIPT = Path(__file__).with_name("scripts") / "stopping.py"
SEED = "seeds/dropout/seed_generator_state"
PATHS = {"PYTHONPATH": f"{Path(jobs.__file__).parent}:{Path(jobs.__file__).parents[1]}"}


def last_state(folder):
    files = CheckpointFiles(folder)
    manifest = files.newest()
    arrays = {name: array.tobytes() for name, array in files.arrays(manifest["file"]).items()}
    return {**arrays, "history": manifest["ranks"][0]["callbacks"]["History.0"]}


def alone(*folders):
    """On the backend of this test run."""
    return jobs.finish(jobs.start([sys.executable, SCRIPT, *folders], PATHS))


def test_a_signal_to_one_rank_and_other_numbers_of_workers(tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    done = jobs.run_job(SCRIPT, 2, "jax", [whole, stopped], env=PATHS)
    assert done.returncode == 128 + signal.SIGTERM and "saved step 3" in done.stderr, done.stderr
    fewer, same = shutil.copytree(stopped, tmp_path / "fewer"), stopped.rename(tmp_path / "same")

    done = alone(fewer, stopped)
    assert "after step 3" in done.stderr and "schedule stay" in done.stderr, done.stderr
    assert last_state(fewer)["history"]["epoch"] == [0, 1]

    more = stopped.rename(tmp_path / "more")
    done = jobs.run_job(SCRIPT, 2, "jax", [same, more], env=PATHS)
    assert done.returncode == 0 and "has 1 worker, and this job 2 processes" in done.stderr, (
        done.stderr
    )
    assert last_state(same) == last_state(whole)
    assert last_state(more)[SEED] != last_state(more)[f"rank1/{SEED}"]


@pytest.mark.parametrize("sizes", [(2, 3, 1), pytest.param((3, 2, 4), marks=pytest.mark.slow)])
def test_other_numbers_of_processes_end_as_stock_keras_does_on_the_global_batch(tmp_path, sizes):
    script = SCRIPT.with_name("moving.py")
    for size, stop in zip(sizes, [(1, 4), (2, 2), ()], strict=True):
        done = jobs.run_job(script, size, "jax", [tmp_path, *stop], env=PATHS)
        assert done.returncode == 0, done.stderr
    stock = toy.dense_model()
    stock.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9)), "mse")
    toy.fit(stock, *toy.data(144), batch_size=24 * sizes[0], epochs=3)
    for way in ("whole", "sharded"):
        toy.assert_same_weights(kp.load_model(tmp_path / f"{way}.keras"), stock, atol=1e-5)
