"""Goodput: the share of a run's wall time, over all its attempts, that went to steps that it kept.

An attempt is one `fit` of one job. Each counts all its own steps. Those that were kept are counted
apart, and a resume sets that count back to the checkpoint's, so the difference is what was lost.
"""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import psutil

from kerasperf.analysis import record
from kerasperf.analysis.runs import as_number
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location

# The keys of a summary's `wall_seconds`, and their headings.
USES = {
    "kept_steps": "steps that were kept",
    "start_up": "start-up and compiling",
    "lost_steps": "steps that were lost",
    "checkpoints": "checkpoints",
    "evaluation": "evaluation",
    "other": "other callbacks and logs",
    "down": "down",
}
_MEASURED = ("steps", "start_up", "checkpoints", "evaluation")


class Work(NamedTuple):
    """Training steps, and the seconds that they took."""

    steps: int = 0
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Attempt:
    """What is known of one attempt.

    Attributes:
        began, ended: Seconds since the epoch. A killed one ended when it was last heard of.
        steps: All that it took, kept or not.
        seconds: What went to `steps`, `start_up`, `checkpoints` and `evaluation`.
        finished: Whether its `fit` came to the end.
    """

    began: float
    ended: float
    workers: int
    steps: int
    seconds: dict[str, float]
    finished: bool = False


@dataclasses.dataclass(frozen=True)
class History:
    """A run's attempts from the first, and the work that it would keep if it were killed now."""

    attempts: tuple[Attempt, ...] = ()
    kept: Work = Work()

    def to_json(self) -> dict[str, Any]:
        attempts = [dataclasses.asdict(attempt) for attempt in self.attempts]
        return {"attempts": attempts, "kept": self.kept._asdict()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "History":
        """Raises `LookupError`, `TypeError` or `ValueError` unless `to_json` made it."""
        attempts = (
            Attempt(
                began=_number(one["began"]),
                ended=_number(one["ended"]),
                workers=int(_number(one["workers"])),
                steps=int(_number(one["steps"])),
                seconds={key: _number(one["seconds"][key]) for key in _MEASURED},
                finished=bool(one["finished"]),
            )
            for one in stored["attempts"]
        )
        kept = Work(int(_number(stored["kept"]["steps"])), _number(stored["kept"]["seconds"]))
        return cls(tuple(attempts), kept)

    def fields(self) -> dict[str, Any]:
        """Its part of a summary. Hosts' clocks may differ, which can only misstate time down."""
        attempts = self.attempts
        spent = {key: sum(attempt.seconds[key] for attempt in attempts) for key in _MEASURED}
        running = sum(attempt.ended - attempt.began for attempt in attempts)
        # The time until a finished run is made longer is no part of it.
        gaps = (b.began - a.ended for a, b in itertools.pairwise(attempts) if not a.finished)
        seconds = {
            **spent,
            "kept_steps": self.kept.seconds,
            "lost_steps": spent["steps"] - self.kept.seconds,
            "other": running - sum(spent.values()),
            "down": sum(max(0, gap) for gap in gaps),
        }
        return {
            **_shares(seconds),
            "lost_steps": max(0, sum(attempt.steps for attempt in attempts) - self.kept.steps),
            "attempts": [_listed(a.began, a.ended, a.workers, a.steps) for a in attempts],
        }


def read(folder: Location) -> History:
    """The attempts that are recorded in `folder`."""
    stored = record.read_json(path := folder / record.ATTEMPTS)
    try:
        return History.from_json(stored)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{path}: its attempts are damaged.") from None


def merged(first: Iterable[Attempt], second: Iterable[Attempt]) -> tuple[Attempt, ...]:
    """The attempts of two records of one run, each as it was last heard of."""
    latest: dict[float, Attempt] = {}
    for attempt in (*first, *second):
        latest[attempt.began] = max(attempt, latest.get(attempt.began, attempt), key=_end_of)
    return tuple(latest.values())


def process_start() -> float:
    """When this process began, in seconds since the epoch."""
    began = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux tells the time of its boot in whole seconds only
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return min(began, time.time())


def with_evaluation(summary: Mapping[str, Any], began: float, workers: int) -> dict[str, Any]:
    """The summary's fields, once the saving of its model and an evaluation until now are added.

    The evaluation `began` then, in the process that trained or else in a later one.
    """
    if not summary.get("attempts") or "wall_seconds" not in summary:  # of an earlier release
        return {}
    *attempts, last = summary["attempts"]
    seconds, now, start = dict(summary["wall_seconds"]), time.time(), process_start()
    seconds["evaluation"] += now - began
    if start > last["ended"]:
        seconds["down"] += start - last["ended"]
        seconds["start_up"] += began - start
        attempts += [last, _listed(start, now, workers, 0)]
    else:
        seconds["checkpoints"] += max(0, began - last["ended"])
        attempts.append(_listed(last["began"], now, last["workers"], last["steps"]))
    return {**_shares(seconds), "attempts": attempts}


def _shares(seconds: Mapping[str, float]) -> dict[str, Any]:
    known = {use: round(max(0.0, seconds[use]), 6) for use in USES}
    total = sum(known.values())
    return {"goodput": known["kept_steps"] / total if total else None, "wall_seconds": known}


def _listed(began: float, ended: float, workers: int, steps: int) -> dict[str, Any]:
    return {"began": began, "ended": ended, "workers": workers, "steps": steps}


def _end_of(attempt: Attempt) -> float:
    return attempt.ended


def _number(value: Any) -> float:
    if (number := as_number(value)) is None or number < 0:
        raise ValueError(value)
    return number
