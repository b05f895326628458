"""Finds and claims a results folder. Imports no backend."""

import contextlib
import dataclasses
import datetime
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kerasperf.analysis import record
from kerasperf.callbacks.checkpoint.files import LOCK, CheckpointFiles, changes, claimed
from kerasperf.distribute.agreement import from_first
from kerasperf.models.sources import short_name
from kerasperf.runs.config import PATHS, RunConfig
from kerasperf.runs.presets import PRESETS
from kerasperf.runtime.errors import InputError, JobError
from kerasperf.runtime.files import locked
from kerasperf.runtime.storage.paths import Location, exists, location, rename
from kerasperf.runtime.storage.url import Url

# In a summary, between the saving of the model and the end of its evaluation.
PENDING = "evaluation_pending"
_RESULTS = Path("results")
_LONGEST_SETTING = 60
# These may change when a run is resumed. Data is compared by its content, not by its place.
_FREE = (
    *PATHS,
    *("checkpoint_every", "keep_checkpoints", "profile_steps", "tensorboard", "warmup_steps"),
    *("eval_every", "eval_crop_fraction", "beam_size", "length_penalty", "bleu_tokenizer"),
    *("xla", "sparse", "conv_layout", "on_overflow", "memory_budget", "shard_optimizer"),
)
# No flag sets these, so they differ only if a release has changed a preset. A run keeps its own.
_UNFLAGGED = ("base_learning_rate", "base_batch", "base_warmup_epochs")


def implied_by(folder: Location) -> dict[str, Any]:
    """The flags that give a run of version 1 the recipe which it began with, and had by default."""
    with contextlib.suppress(InputError, OSError):
        stored = record.read_json(folder / record.CONFIG)
        plain = PRESETS.get(str(stored.get("model")), {}).get("optimizer")
        is_old = "packing" not in stored and _has_trained(folder)
        if is_old and plain and stored.get("optimizer") == plain:
            return {"optimizer": plain}
    return {}


def folder_for(configure: Callable[[dict[str, Any]], RunConfig]) -> str:
    """Where a run goes when the user names no folder: where it ran before, or to a new one.

    `configure` makes its settings from what a folder implies.
    """
    config = configure({})
    for folder in sorted(_RESULTS.glob(f"{short_name(config.model)}-*"), reverse=True):
        with contextlib.suppress(InputError, OSError):
            own = dict(vars(configure(implied_by(folder))))
            del own["results_dir"]
            own = {name: value for name, value in own.items() if name in PATHS or name not in _FREE}
            stored = record.read_json(folder / record.CONFIG)
            is_same = not changes({n: v for n, v in stored.items() if n not in _UNFLAGGED}, own)
            if is_same and _has_trained(folder):
                with locked(folder / LOCK, wait=False):
                    return str(folder)
    return str(_RESULTS / f"{short_name(config.model)}-{datetime.datetime.now():%Y%m%d-%H%M%S}")


def deciding_settings(config: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, and the `identity` of the data, that make two runs the same run."""
    flags = {f"--{name}": value for name, value in config.items() if name not in _FREE}
    return {**flags, **{f"the training data ({name})": v for name, v in brief(data).items()}}


def as_begun(config: RunConfig, stored: Mapping[str, Any]) -> RunConfig:
    """`config`, with what no flag can set taken from a run's `deciding_settings`."""
    kept = {name: stored[f"--{name}"] for name in _UNFLAGGED if f"--{name}" in stored}
    return dataclasses.replace(config, **kept)


def brief(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with a hash in the place of each long one."""
    texts = {name: json.dumps(value).encode() for name, value in values.items()}
    long = {name: text for name, text in texts.items() if len(text) > _LONGEST_SETTING}
    return {
        **values,
        **{name: hashlib.sha256(text).hexdigest()[:12] for name, text in long.items()},
    }


def trained_before(config: RunConfig, data: Mapping[str, Any]) -> dict[str, Any] | None:
    """The summary of this run, if its training has ended. Refuses the folder of another run."""
    if config.results_dir is None or not exists(location(config.results_dir, record.SUMMARY)):
        return None
    folder = location(config.results_dir)
    summary = record.read_summary(folder)
    if not (folder / record.MODEL).exists():
        raise _holds_a_run(folder, record.SUMMARY)
    stored = deciding_settings(summary["config"], summary.get("data_identity", {}))
    if difference := changes(stored, deciding_settings(vars(as_begun(config, stored)), data)):
        raise _holds_a_run(folder, difference)
    return summary


def check_unused(folder: Location, *, resumes: bool = False) -> None:
    """Refuses a folder with a finished run, or with what a stopped one left unless it `resumes`."""
    is_stopped = _has_checkpoints(folder)
    taken = [record.SUMMARY] if resumes and is_stopped else [record.SUMMARY, record.MODEL]
    for name in taken:
        if exists(folder / name):
            raise _holds_a_run(folder, name)
    if is_stopped and not resumes:
        raise _holds_a_run(folder, record.CHECKPOINTS)


@contextlib.contextmanager
def held(config: RunConfig) -> Iterator[None]:
    """Keeps other jobs out of the run's folder. One that was made for nothing is removed."""
    with contextlib.ExitStack() as stack:

        def claim() -> None:
            if config.results_dir is not None:
                folder = location(config.results_dir)
                local = (folder, *folder.parents) if isinstance(folder, Path) else ()
                new = [path for path in local if not os.path.exists(path)]
                stack.enter_context(claimed(folder))
                stack.callback(_remove_if_empty, new)

        from_first(claim)
        yield


def begin(folder: Location, config: RunConfig, *, resumable: bool) -> None:
    """Readies a folder for a run that starts at its first step."""
    with writing_to(folder):
        if (folder / record.METRICS).exists():  # of a run that reached no checkpoint
            rename(folder / record.METRICS, f"unfinished-{record.METRICS}")
        if resumable:  # for `folder_for`
            record.write_json(folder / record.CONFIG, vars(config))


@contextlib.contextmanager
def writing_to(folder: Location) -> Iterator[None]:
    """Words the error of a full or broken disk."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        if isinstance(folder, Url):
            cause = error.strerror or cause
        raise JobError(
            f"{folder}: cannot write results there: {cause}. Put that right, and run the same "
            "command again."
        ) from error


def _holds_a_run(folder: Location, sign: str) -> InputError:
    return InputError(f"{folder} holds a run already ({sign}). Give another --results_dir.")


def _has_trained(folder: Location) -> bool:
    return _has_checkpoints(folder) or (folder / record.MODEL).exists()


def _has_checkpoints(folder: Location) -> bool:
    try:
        return bool(CheckpointFiles(folder / record.CHECKPOINTS).paths())
    except InputError:  # claiming the folder will say why
        return False


def _remove_if_empty(folders: list[Path]) -> None:
    """`folders` are the run's, then its parents."""
    with contextlib.suppress(OSError):
        if folders and os.listdir(folders[0]) == [LOCK]:
            (folders[0] / LOCK).unlink()
            for folder in folders:
                folder.rmdir()
