"""Turns step timings into a rate, its uncertainty, and the place where the time goes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# Neighbouring steps are not independent, so the uncertainty comes from the means of blocks.
_BLOCKS = 10
_KEPT_STRETCHES = 512
_KEPT_CALLS = 4096
# Waiting is the bottleneck when it takes at least this share of the step.
_NOTABLE_SHARE = 0.25

# One call of the model's step function, which `steps_per_execution` can make several steps long.
# A count that is not known is NaN.
SUMMED = (
    *("steps", "seconds", "samples", "objects", "padded_objects"),
    *("straggler", "communication", "bytes"),
    "cpu",  # the processor seconds of all threads
    "pipeline_cpu",  # those of the input pipeline's threads
    "watched",  # the call's seconds if its batches were seen, as the next three need; else 0
    "input",
    "input_cpu",  # the processor seconds spent during that wait
    "elements",  # the numbers in the batches
)
_MARKS = ("new_shape", "may_compile", "profiled")
CALL = np.dtype([*((name, "f8") for name in SUMMED), *((name, "?") for name in _MARKS)])
WAITS = ("input", "straggler", "communication")

Sums = dict[str, float]


class Tally:
    """What is kept of any number of calls, in bounded memory.

    Attributes:
        calls: How many it has been given.
        sums: Each column's total.
        drawn: Calls drawn at random for the percentiles; all of them in a short run.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.sums: Sums = dict.fromkeys(SUMMED, 0.0)
        self.drawn = np.zeros(0, CALL)
        self._lots = np.zeros(0)
        self._random = np.random.default_rng(0)
        self._stretches, self._width = np.zeros((_KEPT_STRETCHES, 2)), 1

    def add(self, calls: np.ndarray) -> None:
        numbers = self.calls + np.arange(len(calls))
        self.calls += len(calls)
        for name in SUMMED:
            self.sums[name] += float(calls[name].sum())
        while self.calls > self._width * _KEPT_STRETCHES:
            pairs = self._stretches[::2] + self._stretches[1::2]
            self._stretches = np.concatenate([pairs, np.zeros_like(pairs)])
            self._width *= 2
        measured = np.stack([calls["samples"], calls["seconds"]], axis=1)
        np.add.at(self._stretches, numbers // self._width, measured)
        lots = np.concatenate([self._lots, self._random.random(len(calls))])
        kept = np.argsort(lots)[:_KEPT_CALLS]
        self._lots, self.drawn = lots[kept], np.concatenate([self.drawn, calls])[kept]

    def standard_error(self) -> float:
        """That of this worker's samples a second."""
        stretches = self._stretches[: math.ceil(self.calls / self._width)]
        if len(stretches) < 2:
            return math.nan
        blocks = np.array_split(stretches, min(_BLOCKS, len(stretches)))
        rates = [ratio(*block.sum(axis=0)) for block in blocks]
        return float(np.std(rates, ddof=1) / math.sqrt(len(rates)))


def summarize(own: Tally, workers: Sequence[Sums]) -> dict[str, Any]:
    """The speed fields of a summary, from the timed calls of this worker and the sums of all."""
    seconds, drawn = own.sums["seconds"], own.drawn
    samples, objects, padded = (
        sum(worker[name] for worker in workers) for name in ("samples", "objects", "padded_objects")
    )
    per_step = np.repeat(drawn["seconds"] / drawn["steps"], drawn["steps"].astype(int))
    rates = drawn["samples"] / drawn["seconds"]
    to_job = ratio(samples, own.sums["samples"])
    shares = _shares(workers)
    return {
        "timed_steps": int(own.sums["steps"]),
        "samples_per_second": ratio(samples, seconds),
        "samples_per_second_error": own.standard_error() * to_job,
        "objects_per_second": ratio(objects, seconds),
        "padding_share": 1 - ratio(objects, padded),
        "step_seconds": {
            "mean": ratio(seconds, own.sums["steps"]),
            "median": _percentile(per_step, 50),
            "p95": _percentile(per_step, 95),
        },
        # The median absolute deviation, scaled to match a normal distribution's deviation.
        "jitter": 1.4826 * _percentile(np.abs(rates - _percentile(rates, 50)), 50) * to_job,
        "time_shares": shares,
        "bottleneck": _bottleneck(shares),
    }


def wait_share(worker: Sums, wait: str) -> float:
    """The share of one worker's step that it spends in one of `WAITS`."""
    return ratio(worker[wait], worker["watched" if wait == "input" else "seconds"])


def slowest(workers: Sequence[Sums]) -> int:
    """The rank that the others wait for: the one that waits least for them."""
    return int(np.argmin([worker["straggler"] for worker in workers]))


def without_nan(value: Any) -> Any:
    """Replaces NaN and infinity by None, and NumPy's numbers by Python's, at any depth."""
    if isinstance(value, dict):
        return {key: without_nan(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(member) for member in value]
    if isinstance(value, np.generic | np.ndarray):
        return without_nan(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def ratio(top: float, bottom: float) -> float:
    """NaN where `bottom` is 0."""
    return float(top / bottom) if bottom else math.nan


def _shares(workers: Sequence[Sums]) -> dict[str, float]:
    """The step as the workers see it who wait for the slowest, whose own view hides that wait."""
    last = slowest(workers)
    others = [worker for rank, worker in enumerate(workers) if rank != last] or workers
    shares = {wait: float(np.mean([wait_share(w, wait) for w in others])) for wait in WAITS}
    # While one worker waits for input, the others wait for it. That time is the input's.
    passed_on = min(wait_share(workers[last], "input") - shares["input"], shares["straggler"])
    if passed_on > 0:
        shares["input"] += passed_on
        shares["straggler"] -= passed_on
    return {**shares, "compute": 1 - sum(shares.values())}


def _bottleneck(shares: dict[str, float]) -> str | None:
    notable = [wait for wait in WAITS if shares[wait] >= _NOTABLE_SHARE]
    if notable:
        return max(notable, key=shares.__getitem__)
    return None if math.isnan(shares["compute"]) else "compute"


def _percentile(values: np.ndarray, percent: float) -> float:
    return float(np.percentile(values, percent)) if len(values) else math.nan
