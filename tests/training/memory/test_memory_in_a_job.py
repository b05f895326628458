"""Two real workers under a budget, against stock Keras in one process."""

import json
from pathlib import Path

import numpy as np
import pytest
from jobs import needs, run_job
from training.memory import job_cases

pytestmark = pytest.mark.job


def joined(*batches):
    def padded(array):
        missing = max(batch[0].shape[1] for batch in batches) - array.shape[1]
        return np.pad(array, [(0, missing * (axis == 1)) for axis in range(array.ndim)])

    return [np.concatenate(list(map(padded, arrays))) for arrays in zip(*batches, strict=True)]


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param("gloo", marks=needs("gloo")),
        pytest.param("jax", marks=[needs("jax"), pytest.mark.slow]),
    ],
)
def test_all_workers_take_the_plan_that_one_needs(engine, tmp_path):
    done = run_job(Path(job_cases.__file__), 2, engine, [tmp_path])
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["plan"]["shard_optimizer"] and first["plan"]["micro_batches"] > 1
    assert done.stderr.count("shards the optimizer's state and splits each batch") == 1

    stock = job_cases.model()
    stock.compile(job_cases.adam(), "mse")
    for batches in zip(*map(job_cases.batches_of, range(2)), strict=True):
        stock.train_on_batch(*joined(*batches))
    for found, wanted in zip(first["weights"], stock.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=0)
