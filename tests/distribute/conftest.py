"""One job of three ranks on each engine makes every call. The tests check what each rank got."""

import functools
import json
import pickle
from pathlib import Path

import jobs
import pytest

from kerasperf.runtime.files import locked

SCRIPT = Path(__file__).parent / "scripts" / "collectives.py"
RANKS = range(3)


def run_once(engine, folder):
    """Two test files need each job, and pytest-xdist may give them to different processes."""
    folder.mkdir(exist_ok=True)
    with locked(folder / "lock"):
        if not (done := folder / "job.pickle").exists():
            done.write_bytes(pickle.dumps(jobs.run_job(SCRIPT, len(RANKS), engine, [folder])))
        return pickle.loads(done.read_bytes())


class Results:
    def __init__(self, engine, folder):
        self.engine, self.job = engine, run_once(engine, folder)
        if self.job.returncode == 0:
            self.ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in RANKS]
            self._arrays = [pickle.loads((folder / f"{r}.pickle").read_bytes()) for r in RANKS]

    def arrays(self, case):
        """The arrays of one case, which must have the same bits on every rank."""
        first, *others = [self.bits(theirs[case]) for theirs in self._arrays]
        assert first and all(theirs == first for theirs in others)
        return self._arrays[0][case]

    @staticmethod
    def bits(arrays):
        return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


@pytest.fixture(scope="session")
def results_on(request, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    run = functools.cache(lambda engine: Results(engine, shared / f"collectives-{engine}"))

    def results_on(engine):
        assert run(engine).job.returncode == 0, run(engine).job.stderr
        return run(engine)

    return results_on


@pytest.fixture(params=jobs.TF_ENGINES + jobs.engines("jax"))
def results(request, results_on):
    return results_on(request.param)


@pytest.fixture(params=jobs.TF_ENGINES)
def on_tensorflow(request, results_on):
    return results_on(request.param)


@pytest.fixture(params=jobs.engines("jax"))
def on_jax(request, results_on):
    return results_on(request.param)
