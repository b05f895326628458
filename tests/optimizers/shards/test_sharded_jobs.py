"""Real jobs with a sharded optimizer, against stock Keras in one process with the whole batch."""

import functools
import json
import os
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from contract.job_parts import GLOBAL_BATCH, adagrad, adam
from jobs import needs, run_job
from optimizers.shards import shard_cases
from toy import assert_same_weights, data, dense_model, embedding_model, fit, token_data

import kerasperf as kp

pytestmark = pytest.mark.job
QUICK = {
    ("gloo", 2): ["few_optimizers", "fitted"],
    ("jax", 2): ["fitted", "sharded_midway", "resumed"],
}
SLOW = [("tensorflow", 3), ("gloo", 3), ("mpi", 2), ("jax", 3)]
CASES = [
    *("few_optimizers", "other_optimizers", "fitted", "sharded_midway"),
    *("lazy_rows", "resumed", "own_step_by_batch", "loaded_on_rank_0"),
]


def running(case):
    params = [
        pytest.param(
            job, marks=[needs(job[0]), *[pytest.mark.slow] * (job in SLOW)], id=f"{job[0]}-{job[1]}"
        )
        for job in [*QUICK, *SLOW]
        if case in QUICK.get(job, CASES)
    ]
    return pytest.mark.parametrize("job", params)


def alone(model, optimizer, arrays, **options):
    model.compile(optimizer, "mse", run_eagerly=True)
    fit(model, *arrays, **{"batch_size": GLOBAL_BATCH, "epochs": 2, **options})
    return model


def narrow(epochs, folder):
    return shard_cases.narrow(epochs, 12, folder, run_eagerly=True)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Returns a job's folder, and what each rank found in a case. Each job runs once."""

    @functools.cache
    @mock.patch.dict(os.environ, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    def run(job):
        folder = tmp_path_factory.mktemp(f"{job[0]}{job[1]}")
        narrow(1, folder / "checkpoints")
        if job in SLOW:
            alone(dense_model(), adam(), data(36)).save_weights(folder / "stock.weights.h5")
        arguments = [folder, *QUICK.get(job, CASES)]
        return folder, run_job(Path(shard_cases.__file__), job[1], job[0], arguments, 900)

    def of(job, case):
        folder, done = run(job)
        assert done.returncode == 0, done.stderr
        files = [folder / f"{rank}.json" for rank in range(job[1])]
        return folder, [json.loads(file.read_text())[case] for file in files]

    return of


def assert_weights(ranks, expected, atol=1e-5):
    assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
    for found, wanted in zip(ranks[0]["weights"], expected, strict=True):
        np.testing.assert_allclose(found, np.asarray(wanted, "f8"), atol=atol, rtol=0)


def assert_same_state(found, expected, atol=1e-5):
    for ours, theirs in zip(found.variables, expected.variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=atol, rtol=0)


def check_optimizers(ranks):
    for name in ranks[0]:
        assert_weights([rank[name] for rank in ranks], ranks[0][name]["stock"])
        assert ranks[0][name]["is_sharded"] == (name != "Coupled")


@running("few_optimizers")
def test_clipping_decay_and_steps_by_whole_tensors_stay_right(results, job):
    check_optimizers(results(job, "few_optimizers")[1])


@running("other_optimizers")
def test_every_optimizer_of_keras_stays_right(results, job):
    check_optimizers(results(job, "other_optimizers")[1])


@functools.cache
def without_the_bad_batch():
    x, y = (np.delete(array, range(12, 24), axis=0) for array in data(36))
    swap = keras.callbacks.SwapEMAWeights()
    return alone(dense_model(), adam(), (x, y), callbacks=[swap], validation_data=data(6, 1))


@running("fitted")
def test_a_fit_with_accumulation_skips_and_ema_ends_on_one_workers_weights(results, job):
    _, ranks = results(job, "fitted")
    expected = without_the_bad_batch()
    assert_weights(ranks, expected.get_weights())
    assert ranks[0]["history"]["val_loss"] == pytest.approx(expected.history.history["val_loss"])
    assert [rank["skipped"] for rank in ranks] == [2] * job[1]
    slots, values = [rank["slots"] for rank in ranks], expected.count_params()
    assert sum(slots) == 2 * values and max(slots) == 2 * -(-values // job[1])


@running("fitted")
def test_what_rank_0_saves_alone_is_whole(results, job):
    folder, _ = results(job, "fitted")
    last = kp.load_model(folder / "last.keras")
    assert_same_state(last.optimizer.inner_optimizer, without_the_bad_batch().optimizer)
    first, expected = kp.load_model(folder / "first.keras"), dense_model()
    expected.compile(adam(), "mse", run_eagerly=True)
    expected.train_on_batch(*(array[:12] for array in data(36)))
    assert_same_weights(first, expected, atol=1e-5)
    assert_same_state(first.optimizer.inner_optimizer, expected.optimizer)


@running("sharded_midway")
def test_sharding_may_begin_in_the_middle_of_a_fit(results, job):
    _, ranks = results(job, "sharded_midway")
    model = embedding_model(0, 1000)
    kp.compile(model, adagrad(), "mse", run_eagerly=True)  # stock Keras mishandles repeated rows
    fit(model, *token_data(24, 0, 1000), batch_size=GLOBAL_BATCH, epochs=2)
    assert_weights(ranks, model.get_weights())
    assert ranks[0]["before"] == [[True, False], [True, True]]
    assert sum(rank["values"] for rank in ranks) == 4000


@running("lazy_rows")
def test_lazy_rows_stay_lazy(results, job):
    expected = alone(embedding_model(0, 41), kp.optimizers.LazyAdam(0.1), token_data(24, 0, 41))
    assert_weights(results(job, "lazy_rows")[1], expected.get_weights())


@running("resumed")
def test_checkpoints_carry_masters_and_slots_between_one_worker_and_shards(results, job, tmp_path):
    folder, ranks = results(job, "resumed")
    assert sum(rank["slots"] for rank in ranks) == 2 * dense_model().count_params()
    restored = narrow(2, folder / "checkpoints")
    assert_weights(ranks, restored.get_weights(), atol=0)
    # A worker rounds the gradient of its own rows to 16 bits.
    assert_same_state(restored.optimizer, narrow(2, tmp_path).optimizer, atol=2e-3)
    saved = narrow(1, tmp_path / "other")
    saved.load_weights(folder / "by_all.weights.h5")
    assert_same_state(saved.optimizer, restored.optimizer, atol=0)


@running("own_step_by_batch")
def test_a_users_own_step_is_sharded_too_and_any_rank_may_save_it(results, job):
    folder, ranks = results(job, "own_step_by_batch")
    expected, loaded = (alone(shard_cases.OwnStep(), adam(), data(12), epochs=n) for n in (3, 1))
    assert sum(rank["slots"] for rank in ranks) == 2 * expected.count_params()
    loaded.load_weights(folder / "own.weights.h5")
    assert_weights(ranks, loaded.get_weights(), atol=0)
    assert_same_state(loaded.optimizer, expected.optimizer, atol=1e-3)  # they were compressed


@running("loaded_on_rank_0")
def test_what_rank_0_loads_alone_reaches_every_shard(results, job):
    _, ranks = results(job, "loaded_on_rank_0")
    expected = alone(dense_model(), adam(), data(36))
    fit(expected, *data(36), batch_size=GLOBAL_BATCH, epochs=2)
    assert_weights(ranks, expected.get_weights())
    assert "cannot train alone" in ranks[0]["alone"]
