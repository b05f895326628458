"""Times several pieces of work in turn, so that a machine whose speed drifts slows all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Name = TypeVar("Name")


def seconds_in_turns(
    work: Mapping[Name, Callable[[], Any]], rounds: int, calls: int = 1, lead_in: int = 0
) -> dict[Name, list[float]]:
    """The seconds that a call of each took, by round. Each is first called once, to trace it.

    A turn is `lead_in` untimed calls, which use up what a pipeline has buffered, then `calls`.
    """
    for call in work.values():
        call()
    seconds: dict[Name, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, call in work.items():
            for _ in range(lead_in):
                call()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            seconds[name].append((time.perf_counter() - start) / calls)
    return seconds


def buffered_batches(data_threads: int) -> int:
    """The most batches that kerasperf's image pipeline holds ready, and so a lead-in's length."""
    return 3 * data_threads + 4


def speed_ratio(seconds: list[float], baseline: list[float]) -> float:
    """How many times as fast as the baseline: the median of the rounds' own ratios."""
    return statistics.median(b / s for s, b in zip(seconds, baseline, strict=True))


def rate_cells(heading: str, amount: float, seconds: list[float]) -> dict[str, Any]:
    """A row's median rate of `amount` a call, and the range of the rounds."""
    spread = f"{amount / max(seconds):.4g}-{amount / min(seconds):.4g}"
    return {heading: amount / statistics.median(seconds), "range": spread}


def training_step(model: Any, dataset: Any) -> Callable[[], float]:
    """A call that trains the compiled `model` on the next batch, and waits for the device."""
    model.make_train_function()
    step, batches = model.train_function, iter(dataset)
    step(batches)
    return lambda: float(step(batches)["loss"])


def with_fresh_gradients(model: Any, use: Callable[[list[Any]], Any]) -> Callable[[], Any]:
    """Like a backward pass, it makes new tensors each time, which `use` may overwrite."""
    import tensorflow as tf

    def run(value: Any) -> Any:
        return use([tf.fill(weight.shape, value) for weight in model.trainable_weights])

    traced = tf.function(run, autograph=False)
    return lambda: traced(tf.constant(1e-3))
