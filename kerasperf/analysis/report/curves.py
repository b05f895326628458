"""Reads a run's `metrics.jsonl` into curves of a size that a chart can show."""

import array
import dataclasses
import io
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasperf.analysis.runs import as_number
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location
from kerasperf.runtime.text_files import encoding_of

POINTS = 300
MAX_BYTES = 2**30
_STEP_KEYS = ("step", "seconds", "samples", "samples_per_second", "loss", "loss_scale")

Curve = tuple[np.ndarray, np.ndarray]  # steps and values; a value that is not known is NaN


@dataclasses.dataclass(frozen=True)
class Curves:
    """A run's course.

    Attributes:
        steps: The last step that was logged.
        rate: Samples a second of all workers, without the first call.
        loss_scale: The lowest in each stretch of steps, so that no dip is averaged away.
        evaluations: By the metric's name, without "val_".
        unreadable: The numbers of the lines that were left out.
    """

    steps: int
    rate: Curve
    loss: Curve
    loss_scale: Curve
    evaluations: dict[str, Curve]
    unreadable: list[int]


def read(path: Location, workers: float | None) -> Curves:
    """Reads the file, which may be missing or cut short. `workers` is None where not known."""
    values = array.array("d")
    evaluations: dict[str, dict[float, float]] = {}
    unreadable, step = [], 0.0
    for number, line in enumerate(_lines(path), start=1):
        if (entry := _entry_in(line)) is None:
            unreadable.append(number)
        elif (logged := as_number(entry.get("step"))) is not None:
            step = logged
            values.extend(_or_nan(entry.get(key)) for key in _STEP_KEYS)
        else:
            for key, value in entry.items():
                if key.startswith("val_"):
                    evaluations.setdefault(key.removeprefix("val_"), {})[step] = _or_nan(value)
    table = np.array(values).reshape(-1, len(_STEP_KEYS))
    # A run that resumed has logged some steps twice. The later lines are those that counted.
    table = table[::-1][np.unique(table[::-1, 0], return_index=True)[1]]
    steps, seconds, samples, recent_rate, loss, scale = table.T
    if workers is None:
        rate = _thinned(steps[1:], recent_rate[1:])
    else:
        at, mean_samples = _thinned(steps[1:], samples[1:] * workers)
        mean_seconds = _thinned(steps[1:], seconds[1:])[1]
        rate = at, mean_samples / np.where(mean_seconds > 0, mean_seconds, np.nan)
    return Curves(
        steps=int(steps.max(initial=0)),
        rate=rate,
        loss=_thinned(steps, loss),
        loss_scale=_thinned(steps, scale, lowest=True),
        evaluations={
            name: _thinned(np.array(list(points)), np.array(list(points.values())))
            for name, points in evaluations.items()
        },
        unreadable=unreadable,
    )


def _lines(path: Location) -> Iterator[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MAX_BYTES >> 30} GB.")
        with path.open("rb") as file:
            encoding = encoding_of(file.peek(4)[:4])
            yield from io.TextIOWrapper(file, encoding, errors="replace")
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _entry_in(line: str) -> dict[str, Any] | None:
    try:
        entry = json.loads(line) if line.strip() else {}
    except (ValueError, RecursionError):
        return None
    is_sound = isinstance(entry, dict) and as_number(entry.get("step", 0)) is not None
    return entry if is_sound else None


def _or_nan(value: Any) -> float:
    number = as_number(value)
    return math.nan if number is None else number


def _thinned(steps: np.ndarray, values: np.ndarray, *, lowest: bool = False) -> Curve:
    """The mean, or the lowest, of the known values in each of `POINTS` stretches."""
    if len(steps) <= POINTS:
        return steps, values
    starts = np.linspace(0, len(steps), POINTS, endpoint=False).astype(int)
    ends = steps[np.append(starts[1:], len(steps)) - 1]
    if lowest:
        return ends, np.fmin.reduceat(values, starts)
    known = np.add.reduceat(np.isfinite(values).astype(int), starts)
    return ends, np.add.reduceat(np.nan_to_num(values), starts) / np.where(known, known, np.nan)
