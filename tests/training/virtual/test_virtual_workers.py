"""Four virtual workers, on real jobs of one to four processes. tests/runs has `train`'s kills."""

import functools
import importlib.util
import json
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
from contract import whole_batch
from contract.test_whole_batch import assert_alike
from training.virtual import cases

pytestmark = pytest.mark.job
OF_THE_STEP = ["tokens", "two_updates", "draws", "no_mean_of_examples", "synchronized_and_masked"]
MORE = [
    "images", "images_compiled", "sharded_by_the_script", "odd_epochs", "one_batch", "eager",
    "repaired", "heads:2", "any_metric", "own_state",
]  # fmt: skip
LOADERS = [f"{name}_data" for name in ("grain", "torch") if importlib.util.find_spec(name)]
EVERY = [*OF_THE_STEP, "pipeline", "python_data", *LOADERS, *MORE]
# A job's engine, size and cases. Each is compared with one process.
JOBS = {
    "jax": ("jax", 2, ["images", *OF_THE_STEP, "python_data", "refusals"]),
    "gloo": ("gloo", 3, ["pipeline", "two_updates", "refusals"]),
    **{f"all {e} {n}": (e, n, EVERY) for e in ("jax", "tensorflow") for n in (2, 3, 4)},
    **{f"all {e} {n}": (e, n, EVERY) for e, n in (("gloo", 4), ("mpi", 3))},
}


def each_job(*only):
    def marks(name):
        return [jobs.needs(JOBS[name][0]), *[pytest.mark.slow] * name.startswith("all")]

    return [
        pytest.param(name, case, marks=marks(name))
        for name, (_, _, listed) in JOBS.items()
        for case in listed
        if (case in only if only else case != "refusals")
    ]


def run(folder, engine, size, listed):
    """What each rank found."""
    arguments, backend = [folder, *listed], jobs.variables_of(jobs.backend_of(engine))
    if size == 1:
        done = jobs.finish(jobs.start([sys.executable, cases.__file__, *arguments], backend), 1800)
    else:
        done = jobs.run_job(Path(cases.__file__), size, engine, arguments, 1800)
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}of{size}.json").read_text()) for rank in range(size)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def once(engine, size, listed):
        return run(tmp_path_factory.mktemp("virtual"), engine, size, listed)

    def of(name, *, alone=False):
        engine, size, listed = JOBS[name]
        return once(*(jobs.backend_of(engine), 1) if alone else (engine, size), tuple(listed))

    return of


@pytest.mark.parametrize(("name", "case"), each_job())
def test_every_process_ends_on_the_bits_of_one_process(results, name, case):
    (alone,) = results(name, alone=True)
    assert alone[case]["updates"] > 0
    for found in results(name):
        assert found[case] == alone[case]


@jobs.needs("jax")
def test_a_fit_that_stops_on_4_processes_and_on_1_ends_on_3_as_if_left_alone(results, tmp_path):
    seen = [run(tmp_path, "jax", size, ["interrupted"])[0]["interrupted"] for size in (4, 1, 3)]
    assert (seen[0][-1], seen[1][0], seen[1][-1]) == ([2, 1], [2, 1], [3, 3])
    whole = results("jax")[0]["images"]
    assert seen[2] == whole
    assert (whole["steps"], whole["samples"]) == (16, 4 * 43) and 0 < whole["skipped_steps"] < 16


@pytest.mark.parametrize(
    ("name", "case"),
    each_job(
        "no_mean_of_examples", "synchronized_and_masked", "heads:2", "any_metric", "own_state"
    ),
)
def test_the_parts_train_as_stock_keras_does_on_the_whole_batch(results, name, case):
    assert_alike(results(name)[0][case], whole_batch.whole(case.split(":")[0]))


@pytest.mark.parametrize(("name", "case"), each_job("two_updates"))
def test_a_second_gradient_sees_the_first_update_as_under_stock_keras(results, name, case):
    *weights, teacher = results(name)[0][case]["weights"]
    for found, wanted in zip(weights, cases.two_updates()["weights"], strict=False):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert teacher == [0 if JOBS[name][0] == "jax" else 8]  # once a step


@pytest.mark.parametrize(("name", "case"), each_job("draws"))
def test_no_worker_or_step_repeats_the_draws_of_another(results, name, case):
    # The sum over 9 steps of the mean of 4 independent normal draws.
    assert results(name)[0][case]["variances"] == pytest.approx([9 / 4] * 2, rel=0.12)


@pytest.mark.parametrize(("name", "case"), each_job("refusals"))
def test_what_cannot_have_the_same_bits_is_refused_with_the_cure(results, name, case):
    for found in results(name):
        assert "Give all processes all the data" in found[case]["own data"]
        assert "leave virtual_workers out" in found[case]["own loop"]
        assert ["Use keras.random" in text for text in found[case]["draws"]] == [True] * (
            2 * (name != "jax")
        )
