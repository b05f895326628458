"""Runs benchmarks, each in a process of its own, and says how each ended."""

import contextlib
import dataclasses
import math
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kerasperf.analysis import record
from kerasperf.analysis.runs import Run
from kerasperf.runtime.errors import BAD_INPUT, InputError, JobError
from kerasperf.runtime.storage.paths import Location
from kerasperf.tuning import child_processes

BENCHMARK: Sequence[str] = (sys.executable, "-m", "kerasperf", "benchmark")
OUT_OF_MEMORY, TIMED_OUT = "ran out of memory", "was stopped for taking too long"
_MEMORY_WORDS = re.compile(r"out of memory|MemoryError|bad_alloc|Resource_?Exhausted", re.I)
_ERROR = "kerasperf: error: "
_LOG_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Trial:
    """A benchmark that has ended. `failure` says why `run` has no rate."""

    run: Run
    failure: str | None = None
    is_bad_input: bool = False

    def check(self, name: str) -> None:
        """Raises what the benchmark itself would have."""
        if self.is_bad_input:
            raise InputError(self.failure)
        if self.failure:
            raise JobError(f"{name} {self.failure}.")


class Trials:
    """Runs groups of benchmarks, which take turns unless `in_turns` is false.

    Where a group proves not to fit in memory together, it and all later ones run one by one.
    """

    def __init__(self, *, in_turns: bool) -> None:
        self.in_turns = in_turns

    def run(
        self,
        group: Sequence[tuple[Sequence[str], Location]],
        patience: float = math.inf,
        deadline: float = math.inf,
    ) -> list[Trial]:
        """Takes each one's arguments and results folder, and the limits of `run_in_turns`."""
        together: list[Trial] = []
        if self.in_turns:
            together = self._run_together(group, patience, deadline)
            if len(group) == 1 or all(trial.failure != OUT_OF_MEMORY for trial in together):
                return together
            for _, folder in group:
                (folder / record.SUMMARY).unlink(missing_ok=True)
        alone = [self._run_together([member], patience, deadline)[0] for member in group]
        if all(trial.failure != OUT_OF_MEMORY for trial in alone):
            self.in_turns = False
        return alone

    def _run_together(
        self, group: Sequence[tuple[Sequence[str], Location]], patience: float, deadline: float
    ) -> list[Trial]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(child_processes.exiting_on_signals())
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="kerasperf-"))
            # A child that is killed cannot remove its temporary files.
            variables = {"TMPDIR": scratch, child_processes.TAKES_TURNS: "1" * (len(group) > 1)}
            logs = [Path(scratch, f"{index}.log") for index in range(len(group))]
            started = []
            for (arguments, folder), log in zip(group, logs, strict=True):
                command = [*BENCHMARK, *arguments, f"--results_dir={folder}"]
                started.append(child_processes.Child.start(command, log, variables))
                stack.callback(started[-1].end)
            child_processes.run_in_turns(started, patience, deadline)
            return [
                _outcome(child, folder, log)
                for child, (_, folder), log in zip(started, group, logs, strict=True)
            ]


def _outcome(child: child_processes.Child, folder: Location, log: Path) -> Trial:
    if child.code == 0 and (folder / record.SUMMARY).exists():
        run = Run(folder, record.read_summary(folder))
        return Trial(run, None if run.rate else "timed no steps")
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        text = file.read().decode(errors="replace").strip()
    message = text.rpartition(_ERROR if _ERROR in text else "\n")[2]
    unfinished = Run(folder, {})
    if child.code == BAD_INPUT and _ERROR in text:
        return Trial(unfinished, message, is_bad_input=True)
    if child.timed_out:
        return Trial(unfinished, TIMED_OUT)
    if child.code == -signal.SIGKILL or _MEMORY_WORDS.search(text):
        return Trial(unfinished, OUT_OF_MEMORY)
    return Trial(unfinished, f"failed with code {child.code}: {message}".rstrip(":. "))
