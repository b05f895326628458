"""Runs the processes of peers.py, so that a machine whose speed drifts favours none of them.

They start one after the other. On a CPU each then waits, frozen, and they take one step each in
turn, back and forth, so all must fit in memory together. On a GPU each runs to its end.
"""

import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from peers_workloads import Trace, Trial

from kerasperf.tuning import child_processes

Name = TypeVar("Name")
_PEAK_SIDE = 1536


@dataclasses.dataclass(frozen=True)
class Run:
    """`seconds` are those of the timed steps. The first step counts from the process's start."""

    trace: Trace
    seconds: list[float]
    first_step_seconds: float


def race(
    commands: Mapping[Name, Callable[[Path], list[str]]], trial: Trial, dtypes: Collection[str]
) -> tuple[dict[Name, Run], dict[str, float]]:
    """Returns each one's run, and on a CPU the FLOP/s of a product in `dtypes` between the turns.

    A command is made from the file into which it must write its `Trace`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(child_processes.exiting_on_signals())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        reports = {name: folder / f"{number}.json" for number, name in enumerate(commands)}
        started, running, peaks = {}, [], []
        for name, report in reports.items():
            print(f"starting {name}", file=sys.stderr)
            started[name] = time.time()
            child = child_processes.Child.start(
                commands[name](report), report.with_suffix(".log"), {}
            )
            stack.callback(child.end)
            running.append(child)
            _take_turn(child)
        while any(child.code is None for child in running):
            running.reverse()
            peaks.append({dtype: _peak_flops(dtype) for dtype in dtypes})
            for child in running:
                child.resume()
                _take_turn(child)
        runs = {name: _read(name, reports[name], started[name], trial) for name in commands}
    return runs, {dtype: statistics.median(p[dtype] for p in peaks) for dtype in dtypes if peaks}


def _take_turn(child: child_processes.Child) -> None:
    while child.is_running():
        time.sleep(0.05)


def _peak_flops(dtype: str) -> float:
    matrix = np.full((_PEAK_SIDE, _PEAK_SIDE), 0.5, np.float32)
    if dtype != "float32":  # NumPy has no quick product in 16 bits
        import torch

        matrix = torch.from_numpy(matrix).to(getattr(torch, dtype))
    seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=3))
    time.sleep(0.2)  # until the threads stop spinning
    return 2 * _PEAK_SIDE**3 / seconds


def _read(name: object, report: Path, started: float, trial: Trial) -> Run:
    if not report.exists():
        sys.exit(f"{name} failed:\n{report.with_suffix('.log').read_text()[-3000:]}")
    trace = Trace(**json.loads(report.read_text()))
    if not np.isfinite(trace.losses).all():
        sys.exit(f"The loss of {name} is not finite, so its speed means nothing.")
    seconds = np.subtract(trace.ends[1:], trace.starts[:-1])[trial.warmup_steps - 1 :]
    return Run(trace, seconds.tolist(), trace.ends[0] - started)
