"""`kerasperf compare`."""

import contextlib
import statistics
import tempfile
from collections.abc import Sequence

from kerasperf.analysis import comparison, record, runs
from kerasperf.analysis.comparison import Comparison, Outcome
from kerasperf.cli import benchmark_command, commands, output, parsing
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice, printable
from kerasperf.runtime.storage.paths import Location, exists, is_dir, location

PAIRS = 5
_SIDES = ("A", "B")


def compare(call: commands.Call) -> int:
    if len(call.rest) != 2:
        raise InputError(
            "Give A and B: two folders of repeated runs, or two flagfiles to run. "
            f"Received {len(call.rest)} arguments."
        )
    threshold = call.flags.get("threshold", comparison.THRESHOLD)
    comparison.check_threshold(threshold)
    paths = [location(path) for path in call.rest]
    are_flagfiles = [_is_flagfile(path) for path in paths]
    if all(are_flagfiles):
        sides = _run_pairs(paths, call.flags.get("repeats", PAIRS), call.flags.get("results_dir"))
    elif any(are_flagfiles):
        flagfile, other = paths if are_flagfiles[0] else paths[::-1]
        raise InputError(
            f"{flagfile} is a file and {other} is not. Give two folders of runs, or two flagfiles."
        )
    elif call.flags.keys() & {"repeats", "results_dir"}:
        raise InputError("--repeats and --results_dir are for two flagfiles, not for stored runs.")
    else:
        sides = [runs.find(path) for path in paths]
    found = comparison.compare(sides[0], sides[1], threshold)
    print(_text(found, call.rest, threshold))
    return int(found.outcome is Outcome.REGRESSION)


def _is_flagfile(path: Location) -> bool:
    is_stored = is_dir(path) or path.name in (record.SUMMARY, record.METRICS)
    return exists(path) and not is_stored


def _run_pairs(
    paths: Sequence[Location], pairs: int, results_dir: str | None
) -> list[list[runs.Run]]:
    benchmark_command.check_repeats(pairs)
    flags = [parsing.parse("benchmark", [f"--flagfile={path}"])[0] for path in paths]
    arguments = list(map(benchmark_command.trial_arguments, flags))
    runner = benchmark_command.trials_for(*flags)
    sides: list[list[runs.Run]] = [[], []]
    with contextlib.ExitStack() as stack:
        root = results_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="kerasperf-"))
        folders = [benchmark_command.new_folders(location(root, s)) for s in _SIDES]
        for pair in range(pairs):
            order = (1, 0) if pair % 2 else (0, 1)  # neither always goes first
            ended = runner.run([(arguments[side], next(folders[side])) for side in order])
            for side, trial in zip(order, ended, strict=True):
                if trial.is_bad_input:
                    raise InputError(f"{paths[side]}: {trial.failure}")
                trial.check(f"The run of {paths[side]}")
                sides[side].append(trial.run)
            a, b = (side[-1].rate for side in sides)
            notice(f"pair {pair + 1} of {pairs}: A {a:.2f}, B {b:.2f} samples/s.")
    return sides


def _text(found: Comparison, names: Sequence[str], threshold: float) -> str:
    rows = [
        ["", *(f"{side}: {name}" for side, name in zip(_SIDES, names, strict=True))],
        ["runs", *(str(len(rates)) for rates in found.rates)],
        ["samples/s", *map(_rates, found.rates)],
        *([key, *values] for key, values in found.differences.items()),
    ]
    lines = [output.columns(rows), ""]
    if not found.differences:
        lines.append("The settings, versions and hardware are the same.")
    lines.append(f"Speed of B over A: {found.ratio}{', from paired runs' * found.is_paired}.")
    lines += [f"Caution: {printable(caution)}" for caution in found.cautions]
    return "\n".join([*lines, _conclusion(found, threshold)])


def _rates(rates: Sequence[float]) -> str:
    spread = f" ({min(rates):.2f} to {max(rates):.2f})" if len(rates) > 1 else ""
    return f"{statistics.geometric_mean(rates):.2f}{spread}"


def _conclusion(found: Comparison, threshold: float) -> str:
    ratio, limit = found.ratio, f"{100 * threshold:g}%"
    if found.outcome is Outcome.REGRESSION:
        return f"Regression: B is {1 - ratio.estimate:.1%} slower, past the threshold of {limit}."
    if found.outcome is Outcome.FASTER:
        return f"No regression: B is {ratio.estimate - 1:.1%} faster."
    if found.outcome is Outcome.NO_REGRESSION:
        return f"No regression: B is not slower by more than {limit}."
    if not ratio.has_interval:
        return (
            "Cannot tell: one run of each says nothing of the noise between runs. Repeat them "
            "with `kerasperf benchmark --repeats=5 --results_dir=DIR`."
        )
    return f"Cannot tell whether B is {limit} slower: the interval is too wide. Make more runs."
