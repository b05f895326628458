"""What a tracking tool must provide. Imports no backend."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from kerasperf.runtime.errors import import_extra

Ending = Literal["finished", "stopped", "failed"]


class Point(NamedTuple):
    """Metrics after a step, with the time in seconds since 1970."""

    step: int
    time: float
    values: dict[str, float]


class TrackedRun(Protocol):
    """One run in the tool.

    Attributes:
        id: What the tool knows it by.
    """

    id: str

    def log(self, points: Sequence[Point]) -> None:
        """Adds those that the run does not have yet, from before it was killed."""

    def conclude(self, results: Point) -> None:
        """Stores the figures by which runs are compared."""

    def close(self, ending: Ending) -> None:
        """Ends the run, until it is opened again."""


def require_installed(tool: str) -> None:
    """Fails at once, where importing the tool would take seconds."""
    if importlib.util.find_spec(tool) is None:
        import_extra(tool, tool, f"--track={tool}")


def open_run(tool: str, id: str | None, name: str, settings: Mapping[str, Any]) -> TrackedRun:
    """Goes on with the run `id`, or starts a new one."""
    import_extra(tool, tool, f"--track={tool}")
    module = importlib.import_module(f"kerasperf.runs.tracking.{tool}_run")
    return module.Run(id, name, settings)
