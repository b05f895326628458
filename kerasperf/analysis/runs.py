"""Finds stored runs, and reads their summaries without trusting any field to be there."""

import dataclasses
import datetime
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kerasperf.analysis import record
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, PathLike, exists, location

MOST_RUNS = 200
# The keys of a summary's `parts`, and their headings.
PARTS = {"input": "input alone", "synthetic": "model alone (synthetic)", "both": "both"}
# Settings that differ from one repeat to the next, and have no effect on its speed.
_INCIDENTAL = ("results_dir", "seed", "cache_dir")


@dataclasses.dataclass(frozen=True)
class Run:
    """A results folder. `summary` is empty for a run that has not finished."""

    folder: Location
    summary: dict[str, Any]

    def get(self, *keys: str) -> Any:
        """The summary's value under these nested keys, or None."""
        value: Any = self.summary
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def number(self, *keys: str) -> float | None:
        """The same, if it is a finite number."""
        return as_number(self.get(*keys))

    @property
    def rate(self) -> float | None:
        rate = self.number("samples_per_second")
        return rate if rate and rate > 0 else None

    @property
    def finished(self) -> float | None:
        """When it ended, in seconds since the epoch."""
        try:
            return datetime.datetime.fromisoformat(self.get("finished")).timestamp()
        except (TypeError, ValueError):
            return None

    def settings(self) -> dict[str, Any]:
        """What was asked for."""
        keys = ("model", "precision", "backend", "workers", "engine", "data")
        named = {key: self.get(key) for key in keys}
        found = dict(_flatten(self.get("config")))
        found.update({key: value for key, value in named.items() if value is not None})
        return {key: value for key, value in found.items() if key not in _INCIDENTAL}

    def environment(self) -> dict[str, Any]:
        """The versions, the hardware and the runtime settings, under dotted names."""
        return dict(_flatten(self.get("environment")))


def as_number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) < 1e300 and math.isfinite(value) else None


def find(path: PathLike) -> list[Run]:
    """The run at `path`, which may name its summary, or else the runs in its subfolders."""
    path = location(path)
    try:
        if path.name in (record.SUMMARY, record.METRICS) and path.is_file():
            path = path.parent
        inside: Iterable[Location] = [path] if holds_run(path) else path.iterdir()
        folders = list(filter(holds_run, inside))
    except OSError as error:
        raise InputError(f"{path}: cannot read runs there: {error.strerror}.") from error
    if not folders:
        raise InputError(
            f"{path}: there is no run here or one folder down; a run has a {record.SUMMARY} or a "
            f"{record.METRICS}. Give `train` or `benchmark` a --results_dir."
        )
    if len(folders) > MOST_RUNS:
        raise InputError(f"{path}: it holds {len(folders)} runs, and the limit is {MOST_RUNS}.")
    return [
        Run(folder, record.read_summary(folder) if (folder / record.SUMMARY).exists() else {})
        for folder in sorted(folders, key=_natural_order)
    ]


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each run's value, as text, of the settings, versions and hardware on which they differ."""
    facts = [{**run.settings(), **run.environment()} for run in runs]
    # A setting that an older release does not record is no difference.
    unknown = {key for run in runs for key in run.settings()}
    unknown = {key for key in unknown if any(key not in own for own in facts)}
    found = {
        key: [_text(own.get(key)) for own in facts]
        for key in dict.fromkeys(key for own in facts for key in own)
        if key not in unknown
    }
    return {key: values for key, values in found.items() if len(set(values)) > 1}


def holds_run(folder: Location) -> bool:
    return any(exists(folder / name) for name in (record.SUMMARY, record.METRICS))


def _natural_order(folder: Location) -> list[Any]:
    parts = re.split(r"([0-9]+)", folder.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, member in value.items() if isinstance(value, dict) else ():
        if isinstance(member, dict):
            yield from _flatten(member, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", member


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "none"
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)
