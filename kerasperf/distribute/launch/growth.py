"""Asks a job that has shrunk to save and stop, once a worker that it lacks can be started."""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from kerasperf.distribute.cluster import variables
from kerasperf.distribute.cluster.progress import Files
from kerasperf.distribute.launch import gpus
from kerasperf.runtime.errors import InputError

_LEAST_SECONDS = 30.0
_MOST_DOUBLINGS = 7
_LOOK_SECONDS = 0.1


class Absent(NamedTuple):
    """A slot that has no worker, its GPU if it has one, and how often it has come back in vain."""

    slot: int
    gpu: str
    relapses: int


def least_seconds() -> float:
    """How long a job trains before it first tries to grow."""
    given = os.environ.get(variables.GROW_AFTER) or _LEAST_SECONDS
    with contextlib.suppress(ValueError):
        if float(given) > 0:
            return float(given)
    raise InputError(
        f"{variables.GROW_AFTER} must be a number of seconds above 0, or inf for a job that never "
        f"grows. Received: {given!r}."
    )


def watch(files: Files, absent: Sequence[Absent], returning: list[int]) -> None:
    """Runs in a thread for as long as the job does. `returning` gets the slots that it asks for.

    Growing costs a start, so the job first trains for as long as its own start took. Each relapse
    doubles that, and so a slot that never recovers takes an ever smaller share of the time.
    """
    started = time.monotonic()
    while not files.training.exists():
        time.sleep(_LOOK_SECONDS)
    began = time.monotonic()
    pause = max(least_seconds(), began - started)
    while math.isfinite(pause):
        time.sleep(pause)
        trained = time.monotonic() - began
        due = [one for one in absent if trained >= pause * 2 ** min(one.relapses, _MOST_DOUBLINGS)]
        lost = gpus.lost([one.gpu for one in due])
        if ready := [one.slot for one in due if one.gpu not in lost]:
            returning[:] = ready
            with contextlib.suppress(OSError):
                files.request.touch()
