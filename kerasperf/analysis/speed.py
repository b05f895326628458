"""Turns step timings into a rate, its uncertainty, and the place where the time goes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

# A step with a new shape is taken to have compiled if it is this much slower than the others.
_COMPILING = 1.5
# Neighbouring steps are not independent, so the uncertainty comes from the means of blocks.
_BLOCKS = 10
# Waiting is the bottleneck when it takes at least this share of the step.
_NOTABLE_SHARE = 0.25

# One call of the model's step function, which `steps_per_execution` can make several steps long.
# A count that is not known is NaN.
CALL = np.dtype(
    [
        ("steps", "i4"),
        ("seconds", "f8"),
        ("samples", "f8"),
        ("objects", "f8"),
        ("padded_objects", "f8"),
        ("input", "f4"),
        ("straggler", "f4"),
        ("communication", "f4"),
        ("new_shape", "?"),
    ]
)
WAITS = ("input", "straggler", "communication")


@dataclasses.dataclass(frozen=True)
class WorkerTotals:
    """What one worker tells the others, so that each can report on the whole job."""

    samples: float
    objects: float
    padded_objects: float
    waits: dict[str, float]
    peak_memory_bytes: int


def steady(calls: np.ndarray, warmup_steps: int) -> np.ndarray:
    """Marks the calls to time: after the warm-up, and not held up by compiling a new shape.

    A run that ends within its warm-up is timed from its second call.
    """
    timed = np.cumsum(calls["steps"]) - calls["steps"] >= warmup_steps
    if not timed.any():
        timed[:] = True
    timed[:1] = False
    seconds = calls["seconds"] / calls["steps"]
    familiar = ~calls["new_shape"]
    if familiar.any():
        timed &= familiar | (seconds <= _COMPILING * np.median(seconds[familiar]))
    return timed


def totals_of(calls: np.ndarray, peak_memory_bytes: int) -> WorkerTotals:
    """Sums one worker's timed calls. Its waits are shares of its time."""
    seconds = calls["seconds"].sum()
    return WorkerTotals(
        samples=float(calls["samples"].sum()),
        objects=float(calls["objects"].sum()),
        padded_objects=float(calls["padded_objects"].sum()),
        waits={wait: _ratio(calls[wait].sum(dtype="f8"), seconds) for wait in WAITS},
        peak_memory_bytes=peak_memory_bytes,
    )


def summarize(calls: np.ndarray, workers: Sequence[WorkerTotals]) -> dict[str, Any]:
    """The speed fields of a summary, from this worker's timed calls. Unknown values are None."""
    seconds = calls["seconds"].sum()
    rate = _ratio(sum(worker.samples for worker in workers), seconds)
    objects = sum(worker.objects for worker in workers)
    per_step = np.repeat(calls["seconds"] / calls["steps"], calls["steps"])
    rates = calls["samples"] / calls["seconds"]
    to_job = _ratio(rate * seconds, calls["samples"].sum())
    shares = _shares(workers)
    fields = {
        "timed_steps": len(per_step),
        "samples_per_second": rate,
        "samples_per_second_error": _standard_error(calls) * to_job,
        "objects_per_second": _ratio(objects, seconds),
        "padding_share": 1 - _ratio(objects, sum(worker.padded_objects for worker in workers)),
        "step_seconds": {
            "mean": _ratio(seconds, len(per_step)),
            "median": _percentile(per_step, 50),
            "p95": _percentile(per_step, 95),
        },
        # The median absolute deviation, scaled to match a normal distribution's deviation.
        "jitter": 1.4826 * _percentile(np.abs(rates - _percentile(rates, 50)), 50) * to_job,
        "time_shares": shares,
        "bottleneck": _bottleneck(shares),
        "peak_memory_bytes": max(worker.peak_memory_bytes for worker in workers),
    }
    return without_nan(fields)


def without_nan(value: Any) -> Any:
    """Replaces NaN and infinity by None, and NumPy's numbers by Python's, at any depth."""
    if isinstance(value, dict):
        return {key: without_nan(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(member) for member in value]
    if isinstance(value, np.generic | np.ndarray):
        return without_nan(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _shares(workers: Sequence[WorkerTotals]) -> dict[str, float]:
    shares = {wait: float(np.mean([w.waits[wait] for w in workers])) for wait in WAITS}
    # While one worker waits for input, the others wait for it. That time is the input's.
    passed_on = min(max(w.waits["input"] for w in workers) - shares["input"], shares["straggler"])
    if passed_on > 0:
        shares["input"] += passed_on
        shares["straggler"] -= passed_on
    return {**shares, "compute": 1 - sum(shares.values())}


def _bottleneck(shares: dict[str, float]) -> str | None:
    notable = [wait for wait in WAITS if shares[wait] >= _NOTABLE_SHARE]
    if notable:
        return max(notable, key=shares.__getitem__)
    return None if math.isnan(shares["compute"]) else "compute"


def _standard_error(calls: np.ndarray) -> float:
    if len(calls) < 2:
        return math.nan
    blocks = np.array_split(calls, min(_BLOCKS, len(calls)))
    rates = [block["samples"].sum() / block["seconds"].sum() for block in blocks]
    return float(np.std(rates, ddof=1) / math.sqrt(len(rates)))


def _percentile(values: np.ndarray, percent: float) -> float:
    return float(np.percentile(values, percent)) if len(values) else math.nan


def _ratio(top: float, bottom: float) -> float:
    return float(top / bottom) if bottom else math.nan
