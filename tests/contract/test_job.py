"""Real jobs, against stock Keras in one process with the whole batch."""

import functools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from contract import job_cases, job_ways_in
from contract.job_parts import GLOBAL_BATCH, ROWS_EXAMPLES, adagrad, adam, sgd
from jobs import backend_of, chosen, needs, run_job
from toy import data, dense_model, embedding_model, fit, token_data

import kerasperf as kp

pytestmark = pytest.mark.job
EXCHANGE = [
    "plain_compile", "sparse_dense", "sparse_gather", "sparse_auto_small_table",
    "xla_accumulating", "overflow_on_one_rank", "compression_extremes", "missing_gradients",
]  # fmt: skip
WHOLE_JOB = [
    "unequal_batches", "float16_compressed", "bfloat16", "built_in_the_first_step",
    "eager_first_step", "statistics_and_seeds", "evaluation", "stops_and_files",
    "custom_step", "own_compiled_step", "loop_in_a_method", "different_lengths",
    "callbacks_on_one_rank", "alone", "refusals", "one_batch", "writer_that_evaluates",
    "by_rows",
]  # fmt: skip
OWN = {
    "tensorflow": ["two_optimizers", "noise_in_a_step"],
    "jax": ["host_reads"],
}  # by backend
ENGINES = ("tensorflow", "gloo", "mpi", "jax")
RESUMING = [(engine, 2) for engine in ENGINES]
EVERY = [(engine, workers) for engine in ENGINES for workers in (2, 3)]
SOME = [("tensorflow", 2), ("gloo", 3), ("jax", 2), ("jax", 3)]
SLOW = [("mpi", 2), *((engine, 3) for engine in ENGINES)]
TRANSLATION = [
    (("tensorflow", 2), "uneven_tokens_dense"),
    (("gloo", 2), "uneven_tokens_gather"),
    (("jax", 2), "uneven_tokens_gather"),
]


def on(jobs, slow=SLOW):
    params = [
        pytest.param(
            job, marks=[needs(job[0]), *[pytest.mark.slow] * (job in slow)], id=f"{job[0]}-{job[1]}"
        )
        for job in jobs
    ]
    return pytest.mark.parametrize("job", params)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Returns what each rank found in a case. Each job runs once, with all its cases."""
    resuming = [p["job"] for p in chosen(request, test_a_killed_job_resumes_to_the_same_bits)]

    @functools.cache
    def run(engine, workers):
        folder = tmp_path_factory.mktemp(f"{engine}{workers}")
        cases = EXCHANGE + (WHOLE_JOB + OWN[backend_of(engine)]) * ((engine, workers) in SOME)
        cases += [case for job, case in TRANSLATION if job == (engine, workers)]
        if (engine, workers) in resuming:
            killed = run_job(Path(job_cases.__file__), workers, engine, [folder, "killed"])
            assert killed.returncode != 0
            cases += ["uninterrupted", "resumed"]
        return folder, run_job(Path(job_cases.__file__), workers, engine, [folder, *cases], 1200)

    def of(job, case):
        folder, done = run(*job)
        assert done.returncode == 0, done.stderr
        if case is None:
            return done.stderr
        return [json.loads((folder / f"{rank}.json").read_text())[case] for rank in range(job[1])]

    return of


def alone(model, optimizer, arrays, **options):
    model.compile(optimizer, "mse", metrics=options.pop("metrics", None))
    options = {"batch_size": GLOBAL_BATCH, "epochs": 2, **options}
    return {"history": fit(model, *arrays, **options).history, "weights": model.get_weights()}


@functools.cache
def dense_alone(frozen=False):
    model = dense_model()
    model.get_layer("first").trainable = not frozen
    return alone(model, sgd(), data(36))


@functools.cache
def table_alone(vocabulary, optimizer=adam, count=36):
    """The same model with a dense gradient, since stock Adam mishandles repeated rows."""
    layers = [keras.layers.Dense(4, use_bias=False), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3, vocabulary)), *layers])
    model.set_weights(embedding_model(0, vocabulary).get_weights())
    tokens, y = token_data(count, 0, vocabulary)
    return alone(model, optimizer(), (np.eye(vocabulary, dtype="f4")[tokens], y))


def assert_one_worker_result(ranks, expected, atol=1e-5):
    assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
    for found, wanted in zip(ranks[0]["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(found, wanted, atol=atol, rtol=0)


@on(EVERY)
def test_the_wrapper_alone_is_enough(results, job):
    assert_one_worker_result(results(job, "plain_compile"), dense_alone(frozen=True))


@on(EVERY)
@pytest.mark.parametrize(
    ("case", "vocabulary", "route"),
    [
        ("sparse_dense", 100, "dense"),
        ("sparse_gather", 100, "gather"),
        ("xla_accumulating", 100, "gather"),
        ("sparse_auto_small_table", 4, "dense"),
    ],
)
def test_no_route_changes_the_result(results, job, case, vocabulary, route):
    ranks = results(job, case)
    assert_one_worker_result(ranks, table_alone(vocabulary))
    for rank in ranks:
        assert rank["history"]["loss"] == pytest.approx(table_alone(vocabulary)["history"]["loss"])
        assert rank["report"]["exchanges"] == 6
        assert list(rank["report"]["routes"].values()) == [{"dense": 0, "gather": 0, route: 6}]


@on(SOME)
@pytest.mark.parametrize("vocabulary", [1000, 999, 4])
def test_an_update_by_rows_gives_the_same(results, job, vocabulary):
    ranks = [rank[str(vocabulary)] for rank in results(job, "by_rows")]
    assert_one_worker_result(ranks, table_alone(vocabulary, adagrad, ROWS_EXAMPLES))
    assert all(rank["by_rows"] for rank in ranks) or vocabulary == 4


@on(EVERY)
def test_bytes_are_those_of_a_ring(results, job):
    floats, workers = 100 * 4 + 12 * 2 + 2, job[1]
    dense, gather = (results(job, f"sparse_{r}")[0]["report"]["bytes"] for r in ("dense", "gather"))
    assert dense == pytest.approx(6 * 2 * (workers - 1) / workers * 4 * floats)
    assert gather < dense


@on(EVERY)
def test_an_overflow_on_one_rank_is_skipped_by_all(results, job):
    ranks = results(job, "overflow_on_one_rank")
    kept = np.r_[:GLOBAL_BATCH, 2 * GLOBAL_BATCH : 36]
    assert_one_worker_result(ranks, alone(dense_model(), sgd(), [a[kept] for a in data(36)]))
    assert [rank["scaling"] for rank in ranks] == [[2, 2**13]] * job[1]


@on(EVERY)
def test_compression_neither_overflows_nor_hides_an_overflow(results, job):
    for rank in results(job, "compression_extremes"):
        assert rank == pytest.approx([6e4, 3e30, 1e-12, 6e5, np.inf], rel=2e-3, abs=0)


@on(EVERY)
def test_a_gradient_missing_on_some_ranks_counts_as_zeros(results, job):
    assert results(job, "missing_gradients") == [[-0.5, 0.5 - 6 / job[1], 1]] * job[1]


@on(SOME)
def test_gradients_and_metrics_are_weighted_by_examples(results, job):
    ranks, total = results(job, "unequal_batches"), sum(range(job[1] + 1))
    metrics = [keras.metrics.RootMeanSquaredError()]
    options = {"batch_size": total, "epochs": 1, "validation_data": data(7, 1), "metrics": metrics}
    expected = alone(dense_model(), sgd(), data(36), **options)
    assert_one_worker_result(ranks, expected)
    for rank in ranks:
        for name, values in expected["history"].items():
            assert rank["history"][name] == pytest.approx(values, rel=1e-5)
        assert rank["batch_losses"] == ranks[0]["batch_losses"]
        summary = rank["summary"]
        assert summary["samples"] == 36
        assert summary["samples_per_second"] * summary["step_seconds"]["mean"] == pytest.approx(
            total
        )


@on([job for job, _ in TRANSLATION])
def test_uneven_token_counts_give_the_one_worker_transformer(results, job):
    model = job_cases.transformer()
    # Wrapped, as LazyAdam alone also moves a row that was looked up but got a zero gradient.
    optimizer = kp.DistributedOptimizer(kp.optimizers.LazyAdam(0.01, epsilon=1e-3))
    model.compile(optimizer, kp.models.TokenCrossentropy(0.1))
    (source, target), _ = job_cases.sentences()
    batches = [((source[rows], target[rows]), target[rows]) for rows in np.split(np.arange(24), 2)]
    losses = [model.train_on_batch(*batch) for batch in batches * 2]
    ranks = results(job, dict(TRANSLATION)[job])
    assert_one_worker_result(ranks, {"weights": model.get_weights()})
    tokens = [np.count_nonzero(labels) for _, labels in batches]
    expected = np.average(np.reshape(losses, (2, 2)), axis=1, weights=tokens)
    assert ranks[0]["history"]["loss"] == pytest.approx(expected, rel=1e-5)


@on(SOME)
@pytest.mark.parametrize(("case", "atol"), [("float16_compressed", 3e-3), ("bfloat16", 2e-2)])
def test_low_precisions(results, job, case, atol):
    assert_one_worker_result(results(job, case), dense_alone(), atol)


@on(SOME)
def test_weights_made_in_the_first_step_start_from_rank_0(results, job):
    first, *others = results(job, "built_in_the_first_step")
    assert others == [first] * len(others)


@on(SOME)
@pytest.mark.parametrize("case", ["eager_first_step", "loop_in_a_method"])
def test_an_eager_gradient_of_replaced_weights_is_not_used(results, job, case):
    ranks = [{"weights": weights} for weights in results(job, case)]
    expected = alone(dense_model(), keras.optimizers.SGD(0.1), data(8), epochs=1)
    assert_one_worker_result(ranks, expected)


@on(SOME)
def test_statistics_agree_and_stay_finite_while_dropout_differs(results, job):
    ranks = results(job, "statistics_and_seeds")
    assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
    *others, centre, floor, kernel, bias = ranks[0]["weights"]
    assert all(np.isfinite(weight).all() for weight in [*others, centre, kernel, bias])
    assert (np.abs(centre).min() > 1e-4, floor) == (True, -np.inf)
    assert np.abs(ranks[0]["weights"][4]).min() > 0  # the moving mean has moved
    assert len({tuple(rank["mask"]) for rank in ranks}) == job[1]


@on(SOME)
def test_evaluation_counts_each_example_once_even_with_idle_workers(results, job):
    model = dense_model()
    model.compile(
        "sgd", "mse", metrics=[keras.metrics.Precision(thresholds=0.3, name="precision"), "mae"]
    )
    x, y = data(25)
    expected = model.evaluate(x, np.float32(y > 0), verbose=0)
    of_one = model.evaluate(x[:1], np.float32(y[:1] > 0), verbose=0)
    for as_dict, as_list, arrays, one_example in results(job, "evaluation"):
        assert as_list == pytest.approx(expected, rel=1e-5)
        assert arrays == pytest.approx(expected, rel=1e-5)
        assert one_example == pytest.approx(of_one, rel=1e-5)
        assert [as_dict[name] for name in ("loss", "precision", "mae")] == pytest.approx(expected)


@on(SOME)
def test_all_decide_alike_and_one_writes(results, job):
    first, *others = results(job, "stops_and_files")
    assert first["files"] == ["backup", "best.keras", "log.csv"]
    assert (first["steps"], first["epochs"], first["loads"]) == (11, 2, True)
    assert first["rates"] == pytest.approx([0.01, 0.01, 0.005, 0.0025])
    assert others == [{**first, "files": []}] * len(others)


@on(SOME)
def test_what_callbacks_on_one_rank_decide_holds_for_all(results, job):
    (x, y), callbacks = data(36), job_ways_in.deciding_callbacks()
    options = {"epochs": 9, "validation_data": (x, -y), "callbacks": callbacks}
    expected = alone(dense_model(), sgd(), (x, y), **options)
    ranks = results(job, "callbacks_on_one_rank")
    assert_one_worker_result(ranks, expected)
    assert {rank["epochs"] for rank in ranks} == {len(expected["history"]["loss"])} != {9}


@on(SOME)
def test_a_batch_that_all_workers_are_given_counts_once(results, job):
    (model := dense_model()).compile(sgd(), keras.losses.MeanSquaredError(reduction="sum"))
    loss, ranks = model.train_on_batch(*data(5)), results(job, "one_batch")
    assert_one_worker_result(ranks, {"weights": model.get_weights()})
    assert [rank["loss"] for rank in ranks] == pytest.approx([loss] * job[1])


@on(SOME)
def test_a_callback_that_runs_on_rank_0_alone_can_evaluate(results, job):
    (model := dense_model()).compile("sgd", "mse")
    first, *others = results(job, "writer_that_evaluates")
    assert first == pytest.approx([model.evaluate(*data(5), verbose=0)] * 2) and not any(others)


@on(SOME[:2])
def test_noise_differs_by_worker_under_one_seed(results, job):
    for drawn in zip(*results(job, "noise_in_a_step"), strict=True):
        assert len(set(drawn)) == job[1]


@on(SOME)
def test_a_worker_that_is_alone_waits_for_nobody(results, job):
    second, model = results(job, "alone")[1], dense_model()
    assert_one_worker_result([second], dense_alone())
    model.compile("sgd", "mse")
    whole, few = (model.evaluate(*data(count), verbose=0) for count in (36, 5))
    found = [second[name] for name in ("job", "again", "alone", "batch", "size")]
    assert found == pytest.approx([whole, whole, few, few, 1], rel=1e-5)


@on(SOME)
def test_a_step_that_the_user_compiled_takes_fillers(results, job):
    expected = alone(dense_model(), sgd(), data(GLOBAL_BATCH + 1))
    assert_one_worker_result(results(job, "own_compiled_step"), expected)


@on([job for job in SOME if job[0] != "jax"])
def test_two_optimizers_in_one_step(results, job):
    twice = {"weights": dense_alone()["weights"] * 2}
    assert_one_worker_result(results(job, "two_optimizers"), twice)
    for rank in results(job, "two_optimizers"):
        assert rank["history"]["loss"] == pytest.approx(dense_alone()["history"]["loss"], rel=1e-5)


@on(SOME)
def test_a_custom_step_keeps_xla_on_jax_alone(results, job):
    ranks = results(job, "custom_step")
    assert_one_worker_result(ranks, dense_alone())
    assert ranks[0]["history"]["rank"] == [(job[1] - 1) / 2] * 2
    assert ("runs without XLA" in results(job, None)) == (job[0] != "jax")


@on(SOME)
def test_batches_may_differ_in_size_and_length(results, job):
    model = job_cases.tagger()
    model.compile(
        keras.optimizers.SGD(0.5), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    for steps in ([0, 1], [2, 3]):
        parts = [job_cases.ragged_batch(step, rank)[0] for step in steps for rank in range(job[1])]
        ids = np.concatenate([np.pad(ids, [(0, 0), (0, 9 - ids.shape[1])]) for ids in parts])
        model.train_on_batch(ids, ids % 5)
    ranks = results(job, "different_lengths")
    assert_one_worker_result(ranks, {"weights": model.get_weights()})
    assert list(ranks[0]["report"]["routes"].values()) == [{"dense": 0, "gather": 2}]


@on([("jax", 2)])
def test_no_step_reads_from_the_device(results, job):
    assert results(job, "host_reads") == [[0] * 8] * 2


@on(RESUMING, slow=[*SLOW, ("gloo", 2)])
def test_a_killed_job_resumes_to_the_same_bits(results, job):
    for resumed, whole in zip(results(job, "resumed"), results(job, "uninterrupted"), strict=True):
        assert (resumed["steps"], whole["steps"]) == (7, 10)
        assert resumed["weights"] == whole["weights"]


@on(SOME)
@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        ("model", "(5, 3) float32"),
        ("rate", "learning_rate"),
        ("route", "sparse"),
        ("plain", "with kp.alone():"),
        ("xla", "cannot be exchanged inside"),
        ("activation", "elu"),
        ("unwrapped", "not wrapped"),
        ("recompiled", "plain optimizer"),
        ("validation", "validation"),
        ("built", "built on some ranks only"),
        ("plain_weights", "kp.alone()"),
        ("plain_epochs", "kp.alone()"),
        ("stateful", "Give each worker sequences of its own"),
        ("drift", "last/bias` differs between rank 0 and rank 1"),
    ],
)
def test_every_rank_refuses(results, job, attempt, words):
    if job[0] == "jax" and attempt in ("unwrapped", "built"):
        pytest.skip("on JAX a step has one optimizer, and Keras builds the model before it")
    for rank in results(job, "refusals"):
        assert words in rank[attempt]


@on(SOME)
def test_a_baseline_that_all_ranks_compute_alike_is_not_refused(results, job):
    assert not any("baseline" in rank for rank in results(job, "refusals"))
