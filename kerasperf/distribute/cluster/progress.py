"""How far an elastic job has come, and whether it is to stop so that it can grow.

Rank 0's `Checkpoint` and the launcher tell each other through files in the job's folder. A request
is no signal, so a script that cannot save, or has ended its `fit`, is never stopped by one.
"""

import contextlib
import math
import os
import time
from pathlib import Path

from kerasperf.distribute.cluster import variables

GROW_EXIT_CODE = 76
_LOOK_SECONDS = 0.5
_saved: dict[object, int] = {}  # by each `Checkpoint` of this process


class Files:
    """The files in a job's `folder`.

    Attributes:
        steps: Holds the steps that have been saved.
        training: Exists once a step has run under a `Checkpoint`.
        request: Exists while the launcher wants the job to stop.
        stopped: Exists once the job has saved its work for that.
    """

    def __init__(self, folder: Path) -> None:
        self.steps, self.training = folder / "steps", folder / "training"
        self.request, self.stopped = folder / "request", folder / "stopped"

    def saved_steps(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            return int(self.steps.read_text())
        return 0


class Reporter:
    """A `Checkpoint`'s end of it. It acts only in rank 0 of a job that has `--min_workers`."""

    def __init__(self) -> None:
        is_worker = os.environ.get(variables.JOINED, str(os.getpid())) == str(os.getpid())
        folder = os.environ.get(variables.EXITS) if variables.SLOTS in os.environ else None
        is_first = is_worker and os.environ.get(variables.RANK) == "0"
        self._files = Files(Path(folder)) if folder and is_first else None
        self._looked, self._is_asked = -math.inf, False

    def saved(self, step: int, size: int) -> None:
        """Call it as `fit` begins, too. One on fewer ranks, under `kp.alone()`, is ignored."""
        if size != len(os.environ.get(variables.PORTS, "").split(",")):
            self._files = None
        if self._files:
            _saved[self] = step
            with contextlib.suppress(OSError):
                partial = self._files.steps.with_suffix(".partial")
                partial.write_text(str(sum(_saved.values())))
                partial.replace(self._files.steps)

    def is_asked_to_stop(self) -> bool:
        """Call it after each step."""
        if self._files and time.monotonic() - self._looked > _LOOK_SECONDS:
            self._looked, self._is_asked = time.monotonic(), self._files.request.exists()
            with contextlib.suppress(OSError):
                self._files.training.touch()
        return self._is_asked

    def answer(self, is_stored: bool) -> bool:
        """Returns whether the job stops. It goes on if its checkpoint could not be written."""
        self._is_asked = False
        if self._files:
            with contextlib.suppress(OSError):
                if is_stored:
                    self._files.request.replace(self._files.stopped)
                    return True
                self._files.request.unlink()
        return False
