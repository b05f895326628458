"""A run of two virtual workers that tests take machines from, and the same run left alone."""

import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import jobs
import pytest

from kerasperf.runtime.cores import cores_per_worker

SCRIPT = Path(__file__).parent / "distribute" / "scripts" / "elastic_fit.py"
EXAMPLES = Path(__file__).parents[1] / "examples" / "clusters"
STEPS = 200


def variables_for(engine, *, sets_threads=True):
    """The threads are those that `kerasperf launch` gives each of two workers."""
    names = ("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC") if sets_threads else ()
    threads = dict.fromkeys(names, str(cores_per_worker(2)))
    return {"KERAS_BACKEND": jobs.backend_of(engine), **threads}


@functools.cache
def bits_left_alone(backend):
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder))
        run.hurry()
        variables = {**variables_for(backend), "KERASPERF_VIRTUAL_WORKERS": "2"}
        done = jobs.finish(jobs.start(run.program, variables))
        assert done.returncode == 0, done.stderr
        return run.read("result")["bits"]


class Run:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "log"
        self.program = [sys.executable, os.fspath(SCRIPT), os.fspath(folder)]
        self.log.touch()
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._processes:
            jobs.kill(process)
            process.wait()

    def start(self, command, variables=None):
        """Its output goes to the log, and it ends with the `with` block at the latest."""
        with self.log.open("a") as log:
            self._processes.append(jobs.start(command, variables, stdout=log, stderr=log))
        return self._processes[-1]

    def read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / name).read_text())
        return {}

    def wait_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or all(p.poll() is not None for p in self._processes):
                assert condition(), self.log.read_text()
            time.sleep(0.1)

    def wait_for_steps(self, size, steps=11):
        """Until a job of that size has saved some steps, and has taken three more."""
        self.wait_until(
            lambda: (at := self.read("rank0")).get("size") == size <= steps <= at["steps"]
        )

    def hurry(self):
        (self.folder / "hurry").touch()

    def check(self, engine, sizes):
        """It has ended as if left alone, after jobs of these sizes, and knows of them all."""
        result = self.read("result")
        summary, seconds = result["summary"], result["summary"]["wall_seconds"]
        attempts = summary["attempts"]
        assert [one["workers"] for one in attempts if one["steps"]] == sizes, self.log.read_text()
        assert sum(one["steps"] for one in attempts) - summary["lost_steps"] == STEPS
        wall = attempts[-1]["ended"] - attempts[0]["began"]
        assert sum(seconds.values()) == pytest.approx(wall, rel=0.01)
        assert min(seconds["start_up"], seconds["down"], seconds["lost_steps"]) > 0
        assert result["bits"] == bits_left_alone(jobs.backend_of(engine))
