"""A run in Weights & Biases."""

from collections.abc import Mapping, Sequence
from typing import Any

import wandb

from kerasperf.runs.tracking.service import Ending, Point


class Run:
    """A `TrackedRun` in the project that W&B's variables name, online or offline."""

    def __init__(self, id: str | None, name: str, settings: Mapping[str, Any]) -> None:
        own = wandb.setup().settings
        self._run = wandb.init(
            id=id,
            name=own.run_name or name,
            project=own.project or "kerasperf",
            resume=None if id is None or own.mode in ("offline", "dryrun") else "allow",
            settings=wandb.Settings(
                console="off"
            ),  # it would record each frame of the progress bar
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self.id: str = self._run.id
        self._first_step = self._run.step

    def log(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.step >= self._first_step:
                self._run.log(point.values, step=point.step)

    def conclude(self, results: Point) -> None:
        self._run.summary.update(results.values)

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending != "finished"))
