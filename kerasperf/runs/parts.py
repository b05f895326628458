"""`benchmark --parts`: the rates of the input pipeline alone, the model alone, and both."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf import backend
from kerasperf.analysis import record
from kerasperf.distribute import job
from kerasperf.runs import results, training
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import location
from kerasperf.tasks import task as tasks

_ROUNDS = 3
_FEWEST_CALLS, _MOST_STEPS = 2, 32  # in a turn, whose batches stay in memory
_READY_BATCHES = 6  # more than a pipeline makes ahead while nothing reads it
_INPUT_SECONDS = 1.0


def benchmark(config: RunConfig) -> training.Summary:
    """Runs the benchmark, then times its parts on the same model, and adds `parts` to it."""
    task = tasks.create(config)
    if not task.has_real_data:
        raise InputError(f"--parts times the input pipeline, so give it {task.data_flags}.")
    if job.virtual():
        raise InputError("--parts times one worker's batches. Leave --virtual_workers out.")
    witness = keras.callbacks.Callback()  # `fit` hands it the model
    summary = training.benchmark(config, [witness])
    notice("timing the input pipeline alone, the model alone, and both, in turns.")
    data = task.training_data()
    steps = min(_MOST_STEPS, summary["steps"] / _ROUNDS)
    calls = max(_FEWEST_CALLS, math.ceil(steps / config.steps_per_execution))
    with training.explained_errors(task):
        own = measure(witness.model, iter(data.dataset), calls, _counter(data.count_objects))
    workers = job.engine().gather_objects(own, "parts")
    summary["parts"] = {part: sum(rates[part] for rates in workers) for part in own}
    if config.results_dir is not None and job.rank() == 0:
        with results.writing_to(folder := location(config.results_dir)):
            record.write_json(folder / record.SUMMARY, summary)
    return summary


def measure(
    model: Any, batches: Iterator[Any], calls: int, count: Callable[[Any], float]
) -> dict[str, float]:
    """This worker's samples a second: the medians of a few turns, each of `calls` calls.

    The model alone trains on the batches of the turn before, from memory. Made-up ones would
    differ in their lengths and classes, and so in their work.
    """
    found: dict[str, list[float]] = {"input": [], "synthetic": [], "both": []}
    for _ in range(_ROUNDS):
        found["input"].append(_read(batches, count))  # it leaves the pipeline's buffers empty
        rate, seen = _train(model, batches, calls, count)
        found["both"].append(rate)
        found["synthetic"].append(_train(model, iter(seen), calls, count)[0])
    return {part: statistics.median(rates) for part, rates in found.items()}


def _read(batches: Iterator[Any], count: Callable[[Any], float]) -> float:
    list(itertools.islice(batches, _READY_BATCHES))
    samples, start = 0.0, time.perf_counter()
    for number in itertools.count(1):
        samples += count(next(batches))
        if number >= _READY_BATCHES and time.perf_counter() - start >= _INPUT_SECONDS:
            break
    return samples / (time.perf_counter() - start)


def _train(
    model: Any, batches: Iterator[Any], calls: int, count: Callable[[Any], float]
) -> tuple[float, list[Any]]:
    """The rate of `calls` calls after an untimed one, and the batches of all."""
    seen: list[Any] = []
    ends = []
    for _ in range(calls + 1):
        seen += itertools.islice(batches, model.steps_per_execution)
        logs = backend.steps.train(model, seen[-model.steps_per_execution :])
        keras.ops.convert_to_numpy(keras.tree.flatten(logs)[0])  # waits for the device
        ends.append(time.perf_counter())
    return sum(map(count, seen[model.steps_per_execution :])) / (ends[-1] - ends[0]), seen


def _counter(count_objects: Callable[[Any], tuple[float, ...]] | None) -> Callable[[Any], float]:
    """Counts a batch's samples as `Throughput` does."""

    def count(batch: Any) -> float:
        counts = count_objects(batch) if count_objects else ()
        return float(counts[2] if len(counts) > 2 else keras.tree.flatten(batch)[0].shape[0])

    return count
