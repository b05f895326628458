"""The settings that `tune` tries. Imports no backend."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kerasperf.analysis.runs import Run
from kerasperf.models.registry import CONV_LAYOUTS, entry
from kerasperf.models.sources import is_own
from kerasperf.runtime import gpu_paths
from kerasperf.runtime.precision import PRECISIONS
from kerasperf.runtime.threads import plan_threads

Settings = dict[str, Any]  # by the names of flags

ON_REQUEST = ("batch_size", "precision")  # they change the maths
_LONGER_CALL = 8
_SHORT_STEP_SECONDS = 0.2  # beside a longer step, a call's millisecond is nothing


@dataclasses.dataclass(frozen=True)
class Space:
    """What may change.

    Attributes:
        start: The values in force in the run as it was given.
        moves: Changes to try, the most promising first.
    """

    start: Settings
    moves: list[Settings]


def around(run: Run, given: Mapping[str, Any], also: Collection[str]) -> Space:
    """The space around a finished `run` of the `given` flags, with `also` from `ON_REQUEST`."""
    choices = {name: (now, values) for name, now, values in _choices(run, given)}
    start = {name: now for name, (now, _) in choices.items()}
    # A badly set run is most often cured by going back to all the defaults at once.
    moves = [{name: values[0] for name, (_, values) in choices.items()}]
    singles = [
        (rank, {name: value})
        for name, (_, values) in choices.items()
        for rank, value in enumerate(dict.fromkeys(values))
    ]
    for name, now, values in _requested(run, also):
        start[name] = now
        moves += [{name: value} for value in values]
    # Each setting's first alternative comes before any second one, and its default last.
    moves += [move for _, move in sorted(singles, key=lambda single: single[0] or len(singles))]
    return Space(start, moves)


def _choices(run: Run, given: Mapping[str, Any]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each setting's name, its value in the run, and the values to try, from the default."""
    config, environment = run.get("config"), run.get("environment")
    threads, cores = environment["threads"], environment["worker_cores"]
    on_gpu = environment["device"]["kind"] == "GPU"
    plan = plan_threads(cores, on_gpu=on_gpu)
    half, quarter = max(1, cores // 2), max(1, cores // 4)
    # A backend that has no such pool has none of these switches either, and always needs XLA.
    has_switches = threads["inter_op"] > 0
    is_users = is_own(config["model"])  # its layers may be any, and its layout is fixed

    if has_switches:
        yield "xla", environment["xla"], [on_gpu, not on_gpu]
    elif on_gpu:
        own = list(gpu_paths.PATHS) if is_users else gpu_paths.of_task(entry(config["model"]).task)
        but_one = [",".join(name for name in own if name != left) for left in own]
        now = ",".join(name for name in own if name in environment.get("gpu_paths", ())) or "none"
        yield "gpu_paths", now, ["none", ",".join(own), *but_one]
    if run.get("data") == "real":
        yield "data_threads", threads["data"], [plan.data, half, 2 * cores, quarter]
    is_short = (run.number("step_seconds", "median") or 0) < _SHORT_STEP_SECONDS
    yield "steps_per_execution", config["steps_per_execution"], [1, *[_LONGER_CALL] * is_short]
    if has_switches and not on_gpu:
        yield "onednn", environment["onednn"] is not False, [True, False]
    if not on_gpu:
        yield "allocator", given.get("allocator", True), [True]
    if run.get("objects") == "images" and not is_users:
        yield "data_format", config["data_format"], ["channels_last", "channels_first"]
    if config["model"].startswith("deepspeech2") and not is_users:
        yield "conv_layout", config["conv_layout"] or "BTFC", list(CONV_LAYOUTS)
    if has_switches:
        yield "inter_op_threads", threads["inter_op"], [plan.inter_op, 1, 2, min(4, max(2, cores))]
    if has_switches and on_gpu:
        yield "gpu_threads", threads["gpu"], [plan.gpu, 1, 4]
    if has_switches or not on_gpu:
        yield "intra_op_threads", threads["intra_op"], [plan.intra_op, half, quarter]


def _requested(run: Run, also: Collection[str]) -> Iterator[tuple[str, Any, list[Any]]]:
    if "precision" in also:
        units = ["float32", *run.get("environment", "device", "fast_dtypes")]
        usable = [name for name in PRECISIONS if name.removeprefix("mixed_") in units]
        yield "precision", run.get("precision"), usable
    if "batch_size" in also:
        name = "batch_size" if run.get("config", "batch_size") else "batch_tokens"
        size = run.get("config", name)
        yield name, size, [2 * size, 4 * size, max(1, size // 2)]
