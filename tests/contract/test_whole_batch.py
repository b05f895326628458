"""Workers and accumulation against stock Keras on the whole batch, for any loss and metric."""

import functools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from contract import whole_batch
from jobs import chosen, needs, run_job
from toy import assert_same_weights, fit, seeded

import kerasperf as kp

ACCUMULATED = [
    "heads", "masked", "masked_beside_activity", "class_ignored_in_a_function", "own_masked_mean",
    "summed_beside_a_regularizer", "own_sum", "by_sample_weights", "added_losses",
    "function_of_a_batch",
]  # fmt: skip
IN_A_JOB = [
    *(f"{case}:1" for case in ACCUMULATED),
    "masked_in_compute_loss:1", "function_of_a_batch:2", "heads_with_metrics:1",
    "summed_in_own_step:1", "masked_in_own_step:1",
    "own_compute_loss:1", "no_mean_of_examples:1", "any_metric:1", "numpy_metric:1",
    "synchronized:1", "synchronized_and_masked:1", "own_state:1",
    "heads:2", "masked:2", "summed_beside_a_regularizer:2",
]  # fmt: skip
# One process tests these on both backends, so a job on the second one is a repeat.
ON_JAX_ALONE = [
    "masked_beside_activity:1", "class_ignored_in_a_function:1", "own_masked_mean:1",
    "summed_beside_a_regularizer:1", "own_sum:1", "by_sample_weights:1", "function_of_a_batch:1",
    "summed_in_own_step:1", "heads:1", "heads:2", "masked:2",
]  # fmt: skip
ON_TENSORFLOW_ALONE = ["masked:1", "added_losses:1", "summed_beside_a_regularizer:2"]
SLOW = {"tensorflow": ON_JAX_ALONE, "jax": ON_TENSORFLOW_ALONE, "gloo": IN_A_JOB}
JOBS = [
    pytest.param(engine, case, marks=[needs(engine), *[pytest.mark.slow] * (case in slow)])
    for engine, slow in SLOW.items()
    for case in IN_A_JOB
]


def assert_alike(found, expected):
    for weight, wanted in zip(found["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(weight, wanted, atol=1e-5, rtol=0)
    for part in ("history", "evaluation"):
        assert set(found[part]) == set(expected[part])
        for name, wanted in expected[part].items():
            # With changing batch sizes, TensorFlow's Keras weighs an output's loss by chance.
            if not name.endswith("_loss"):
                assert found[part][name] == pytest.approx(wanted, rel=1e-5, abs=1e-6), (part, name)
    assert found["last_step"] == pytest.approx(expected["last_step"], rel=1e-5)
    if "a_loss" in (history := found["history"]):
        parts = [history[f"{name}_loss"] for name in "abc"]
        np.testing.assert_allclose(np.dot([2, 1, 0.5], parts), history["loss"], rtol=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("case", ACCUMULATED)
def test_accumulation(case):
    assert_alike(whole_batch.in_parts(case, 2), whole_batch.whole(case))


@pytest.mark.integration
@pytest.mark.parametrize("case", ["summed_in_own_step", "masked_in_own_step"])
def test_accumulation_under_a_step_that_reduces_its_own_loss(case):
    found, expected = whole_batch.in_parts(case, 2), whole_batch.whole(case)
    for weight, wanted in zip(found["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(weight, wanted, atol=1e-5, rtol=0)


@pytest.mark.integration
@pytest.mark.parametrize("way", ["file", "checkpoint"])
def test_an_open_window_of_several_sums_is_stored(way, tmp_path):
    def create():
        model, options, arrays = whole_batch.masked_beside_activity()
        kp.compile(seeded(model), keras.optimizers.SGD(0.1), accumulation_steps=3, **options)
        return model, arrays

    (whole, arrays), (first, _), (second, _) = create(), create(), create()
    fit(whole, *arrays, batch_size=6, epochs=2)
    if way == "file":
        fit(first, *arrays, batch_size=6)
        first.save(tmp_path / "model.keras")
        fit(second := kp.load_model(tmp_path / "model.keras"), *arrays, batch_size=6)
    else:
        for model, epochs in ((first, 1), (second, 2)):
            saving = [kp.callbacks.Checkpoint(tmp_path)]
            fit(model, *arrays, batch_size=6, epochs=epochs, callbacks=saving)
    assert int(second.optimizer.iterations) == 1
    assert_same_weights(second, whole)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    @functools.cache
    def run(engine):
        folder = tmp_path_factory.mktemp(engine)
        cases = [p["case"] for p in chosen(request, test_a_job) if p["engine"] == engine]
        cases = [case for case in cases if not (engine == "jax" and "numpy" in case)]
        return folder, run_job(Path(whole_batch.__file__), 2, engine, [folder, *cases], 900)

    def of(engine):
        folder, done = run(engine)
        assert done.returncode == 0, done.stderr
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    return of


@pytest.mark.job
@pytest.mark.parametrize(("engine", "case"), JOBS)
def test_a_job(results, engine, case):
    if engine == "jax" and "numpy" in case:
        pytest.skip("on JAX, Keras traces a metric to build it")
    first, second = results(engine)
    assert first[case] == second[case]
    assert_alike(first[case], (first | second)[case.split(":")[0]])
