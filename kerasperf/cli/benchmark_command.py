"""`kerasperf benchmark`: once, in parts, or repeated in new processes."""

import dataclasses
import itertools
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kerasperf.analysis import runs
from kerasperf.cli import commands, output, parsing
from kerasperf.distribute import job
from kerasperf.runs.config import RunConfig
from kerasperf.runtime import devices
from kerasperf.runtime.errors import InputError, check_count
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, exists, location
from kerasperf.tuning import child_processes, trials

# What a command decides for the benchmarks that it starts.
_NOT_PASSED_ON = ("results_dir", "repeats")


def benchmark(call: commands.Call) -> int:
    if "repeats" in call.flags:
        return _repeat(call.flags)
    if os.environ.get(child_processes.TAKES_TURNS):
        call = dataclasses.replace(call, callbacks=lambda: _turn_takers(call.flags))
    return commands.benchmark(call, _in_parts if call.flags.get("parts") else None)


def trials_for(*group: Mapping[str, Any]) -> trials.Trials:
    """What runs benchmarks of these flags.

    They cannot take turns in a job, whose engine takes a frozen rank for a lost one, or on a GPU,
    whose memory a frozen process keeps.
    """
    if job.in_job():
        raise InputError(
            "This command starts its own processes. Run it without a launcher, with --workers."
        )
    is_plain = all(flags.get("workers", 1) == 1 and not flags.get("parts") for flags in group)
    return trials.Trials(in_turns=is_plain and not devices.visible_gpus())


def trial_arguments(flags: Mapping[str, Any]) -> list[str]:
    return parsing.arguments_for({k: v for k, v in flags.items() if k not in _NOT_PASSED_ON})


def check_repeats(repeats: int) -> None:
    check_count("repeats", repeats)
    if repeats > runs.MOST_RUNS:
        raise InputError(f"`repeats` must be at most {runs.MOST_RUNS}. Received: {repeats}.")


def new_folders(parent: Location) -> Iterator[Location]:
    """Numbered names in `parent` that are not taken."""
    numbered = (parent / str(number) for number in itertools.count(1))
    is_taken: Any = os.path.lexists if isinstance(parent, Path) else exists
    return (folder for folder in numbered if not is_taken(folder))


def _repeat(flags: Mapping[str, Any]) -> int:
    check_repeats(flags["repeats"])
    if "results_dir" not in flags:
        raise InputError("--repeats needs a --results_dir to keep the runs in.")
    runner, parent = trials_for(flags), location(flags["results_dir"])
    if runs.holds_run(parent):
        raise InputError(f"{parent} holds a run already. Give another --results_dir.")
    rates = []
    for folder in itertools.islice(new_folders(parent), flags["repeats"]):
        (trial,) = runner.run([(trial_arguments(flags), folder)])
        trial.check(f"The run in {folder}")
        rates.append(trial.run.rate or 0)
        notice(f"{folder}: {rates[-1]:.2f} samples/s.")
    spread = f"{statistics.median(rates):.2f} ({min(rates):.2f} to {max(rates):.2f})"
    print(output.table({"runs": str(len(rates)), "samples/s": spread, "results": str(parent)}))
    return 0


def _turn_takers(flags: Mapping[str, Any]) -> Sequence[Any]:
    from kerasperf.tuning.interleaving import TakeTurns

    return [TakeTurns(flags.get("warmup_steps", RunConfig.warmup_steps))]


def _in_parts(config: RunConfig) -> dict[str, Any]:
    from kerasperf.runs import parts

    return parts.benchmark(config)
