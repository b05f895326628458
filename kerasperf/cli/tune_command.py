"""`kerasperf tune`."""

import math
import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kerasperf import backend
from kerasperf.cli import (
    backend_flag,
    benchmark_command,
    commands,
    flagfiles,
    output,
    output_file,
    parsing,
)
from kerasperf.runs.config import PATHS, overlay
from kerasperf.runtime.cores import usable_cores
from kerasperf.runtime.errors import InputError, check_choice
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import absolute, is_url, location
from kerasperf.tuning import search, search_space, trials

FLAGFILE = "tuned.flags"
MARK = "# Written by kerasperf tune."
# Neither the trials nor the flagfile get these. The last two need a results folder.
_OWN = ("time_budget", "search", "output", "results_dir", "tensorboard", "profile_steps")


def tune(call: commands.Call) -> int:
    budget, also = _budget(call.flags), _also(call.flags)
    if "model" not in call.flags:
        raise InputError("Give --model. `kerasperf tune --help` lists the models.")
    given = {k: _anywhere(k, value) for k, value in call.flags.items() if k not in _OWN}
    backend_flag.choose(call.flags)
    given["backend"] = backend.name()  # what is found holds for this one alone
    _lines(given)  # a value that no flagfile can hold is refused before the search
    runner = benchmark_command.trials_for(given)
    default = location(call.flags.get("results_dir", ""), FLAGFILE)
    flagfile = output_file.Output(call.flags.get("output", default), MARK)

    def measure(group: Sequence[search_space.Settings], *limits: float) -> list[trials.Trial]:
        arguments = [benchmark_command.trial_arguments(overlay(given, own)) for own in group]
        with tempfile.TemporaryDirectory(prefix="kerasperf-tune-") as scratch:
            folders = (Path(scratch, str(number)) for number in range(len(group)))
            return runner.run(list(zip(arguments, folders, strict=True)), *limits)

    at_once = usable_cores() if runner.in_turns else 1
    tuned = search.Search(measure, given, also, budget, at_once).run()
    outcome = _outcome(tuned)
    flagfile.write("\n".join([MARK, f"# {outcome}", *_lines(overlay(given, tuned.settings)), ""]))
    if tuned.untried:
        notice(f"{tuned.untried} changes were not tried. A larger --time_budget would try them.")
    changes = [
        [f"--{name}", str(value), str(tuned.winner[name])]
        for name, value in tuned.start.items()
        if value != tuned.winner[name]
    ]
    if changes:
        print(output.columns([["", "given", "best found"], *changes]), end="\n\n")
    use = shlex.quote(f"--flagfile={flagfile.path}")
    rows = {"trials": str(tuned.trials), "result": outcome, "use": f"kerasperf benchmark {use}"}
    print(output.table(rows))
    return 0


def _budget(flags: Mapping[str, Any]) -> float:
    budget = flags.get("time_budget", search.TIME_BUDGET)
    if not 0 < budget < math.inf:
        raise InputError(f"`time_budget` must be a number of seconds above 0. Received: {budget}.")
    return budget


def _also(flags: Mapping[str, Any]) -> list[str]:
    names = flags.get("search", "").replace(",", " ").split()
    for name in names:
        check_choice("search", name, search_space.ON_REQUEST)
    return names


def _anywhere(name: str, value: Any) -> Any:
    """Makes a path absolute, so that the flagfile works from any folder."""
    may_be_path = name in ("pretrained", "alphabet") and (is_url(value) or os.path.exists(value))
    return absolute(value) if name in PATHS or may_be_path else value


def _lines(flags: Mapping[str, Any]) -> list[str]:
    return [flagfiles.line_for(argument) for argument in parsing.arguments_for(flags)]


def _outcome(tuned: search.Tuned) -> str:
    if tuned.trials == 1:
        return "The time budget had room for one trial only, so the given settings are kept."
    if tuned.winner == tuned.start:
        return "No trial was faster, so the given settings are kept."
    if tuned.ratio is None:
        return "The best found could not be confirmed, so the given settings are kept."
    found = f"speed ratio {tuned.ratio} in {tuned.pairs} new pairs"
    if tuned.is_confirmed:
        return f"Faster than the given settings: {found}."
    return f"Not faster beyond noise, so the given settings are kept: {found}."
