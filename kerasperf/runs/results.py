"""Finds and claims a results folder, and tells whether it holds this run. Imports no backend."""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kerasperf.analysis import record
from kerasperf.callbacks.checkpoint.files import LOCK, CheckpointFiles, changes, claimed
from kerasperf.distribute.agreement import from_first
from kerasperf.models.sources import is_file, short_name
from kerasperf.runs.config import PATHS, RunConfig
from kerasperf.runs.presets import PRESETS, QUICK
from kerasperf.runtime.errors import InputError, JobError
from kerasperf.runtime.files import locked
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, exists, location, rename
from kerasperf.runtime.storage.url import Url

# In a summary, between the saving of the model and the end of its evaluation.
PENDING = "evaluation_pending"
# In a summary. In the settings' file it also says that the task's own files are stored.
IDENTITY = "data_identity"
Configure = Callable[[dict[str, Any]], RunConfig]  # makes the settings from what a folder implies
_RESULTS = Path("results")
_LONGEST_SETTING = 60
_DATA = "the training data ({})"
_LENGTHS = ("epochs", "steps")
# These may change when a run is resumed. Data is compared by its content, not by its place, and
# the length by `_is_longer`.
_FREE = (
    *PATHS,
    *(*_LENGTHS, "alphabet", "track", "encoding", "columns"),
    *("checkpoint_every", "keep_checkpoints", "profile_steps", "tensorboard", "warmup_steps"),
    *("eval_every", "eval_crop_fraction", "beam_size", "length_penalty", "bleu_tokenizer"),
    *("xla", "sparse", "conv_layout", "on_overflow", "memory_budget", "shard_optimizer"),
)
# No flag sets these, so they differ only if a release has changed a preset. A run keeps its own.
_UNFLAGGED = ("base_learning_rate", "base_batch", "base_warmup_epochs")


def begun(folder: Location) -> dict[str, Any]:
    """The settings that the run in `folder` last trained with, if it has any that can be read."""
    with contextlib.suppress(InputError, OSError):
        return record.read_json(folder / record.CONFIG)
    return {}


def implied_by(folder: Location) -> dict[str, Any]:
    """The flags that give a run of version 1 the recipe which it began with, and had by default."""
    stored = begun(folder)
    plain = PRESETS.get(str(stored.get("model")), {}).get("optimizer")
    is_old = plain and "packing" not in stored and stored.get("optimizer") == plain
    return {"optimizer": plain} if is_old and has_trained(folder) else {}


def kept_when_longer(folder: Location, flags: Mapping[str, Any]) -> dict[str, Any]:
    """A quick preset has another dropout for a long run. One that is made longer keeps its own."""
    stored = begun(folder)
    quick = QUICK.get(str(stored.get("model")), {})
    is_quick = "dropout" in quick and all(
        stored.get(name) == quick[name] for name in ("dropout", "optimizer")
    )
    is_kept = is_quick and flags.keys() & _LENGTHS and has_trained(folder)
    return {"dropout": quick["dropout"]} if is_kept else {}


def folders_like(configure: Configure) -> list[str]:
    """The idle runs in `results/` that have these settings, on any data. The likeliest is first."""
    found = []
    for folder in sorted(_RESULTS.glob(f"{short_name(configure({}).model)}-*"), reverse=True):
        with contextlib.suppress(InputError, OSError):
            stored, config = begun(folder), configure(implied_by(folder))
            if stored and not (_differences(stored, config) or _other_length(stored, config)):
                with locked(folder / LOCK, wait=False):
                    found.append(folder)
    return [str(folder) for folder in sorted(found, key=has_trained, reverse=True)]


def trained_on(folders: list[str], data: Mapping[str, Any]) -> list[str]:
    """Those of the runs that can be read, and whose training data has this `identity`."""
    found = []
    for folder in folders:
        with contextlib.suppress(InputError):
            found += [] if other_data(Path(folder), data) else [folder]
    return found


def new_folder(config: RunConfig) -> str:
    """A name in `results/` that no run has."""
    name = str(_RESULTS / f"{short_name(config.model)}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not os.path.lexists(name))


def other_data(folder: Location, data: Mapping[str, Any]) -> str:
    """Words how data of this `identity` differs from what the run trained on, or is empty."""
    if not data:
        return ""
    if IDENTITY in (stored := begun(folder)):
        known = deciding_settings({}, stored[IDENTITY])
    elif exists(folder / record.SUMMARY):
        known = deciding_settings({}, record.read_summary(folder).get(IDENTITY, {}))
    else:
        known = (checkpoints_of(folder).newest() or {}).get("settings", {})
    return changes(known, deciding_settings({}, data))


def deciding_settings(config: Mapping[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, and the `identity` of the data, that make two runs the same run."""
    flags = {f"--{name}": value for name, value in config.items() if name not in _FREE}
    if is_file(str(flags.get("--model"))):  # the identity has its content, wherever it lies
        del flags["--model"]
    return {**flags, **{_DATA.format(name): value for name, value in brief(data).items()}}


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


def trained_before(
    config: RunConfig, data: Mapping[str, Any], *, may_grow: bool = True
) -> dict[str, Any] | None:
    """The summary of this run, if it has no step left. Refuses the folder of another run.

    Args:
        config: The run's settings.
        data: The `identity` of its data, as far as that is known yet.
        may_grow: Whether the run in the folder may be a shorter one, which is then trained on.
    """
    if config.results_dir is None:
        return None
    folder = location(config.results_dir)
    summary = record.read_summary(folder) if exists(folder / record.SUMMARY) else None
    if summary is not None and not (folder / record.MODEL).exists():
        raise _holds_a_run(folder, record.SUMMARY)
    can_resume = _has_checkpoints(folder)
    if summary is None and not can_resume:
        return None
    stored = summary["config"] if summary else begun(folder)
    is_done = summary is not None and not _other_length(stored, config)
    if can_resume and not is_done:
        stored = begun(folder) or stored  # it may have been stopped while it was made longer
    length = _other_length(stored, config)
    grows = may_grow and _is_longer(stored, config)
    difference = _differences(stored, config) or ("" if grows else length)
    if difference := difference or other_data(folder, data):
        raise _holds_a_run(folder, difference)
    if not (is_done or can_resume):
        raise InputError(
            f"The run in {folder} cannot be made longer, since its checkpoints are gone. To start "
            f"a new run from its model, give --fine_tune={folder} and another --results_dir."
        )
    return summary if is_done else None


def check_unused(folder: Location, *, resumes: bool = False) -> None:
    """Refuses a folder with anything that a run has left, unless that run `resumes` and can."""
    is_stopped = _has_checkpoints(folder)
    if resumes and is_stopped:
        return
    for name in (record.SUMMARY, record.MODEL):
        if exists(folder / name):
            raise _holds_a_run(folder, name)
    if is_stopped:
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


def begin(folder: Location, config: RunConfig, data: Mapping[str, Any]) -> None:
    """Readies a folder for a run that starts at its first step, on data of this `identity`."""
    with writing_to(folder):
        if (folder / record.METRICS).exists():  # of a run that reached no checkpoint
            rename(folder / record.METRICS, f"unfinished-{record.METRICS}")
        if (folder / record.TRACKING).exists():
            stored = begun(folder)
            is_other = _differences(stored, config) or _other_length(stored, config)
            if is_other or other_data(folder, data):
                (folder / record.TRACKING).unlink()


def store_settings(
    folder: Location, config: RunConfig, data: Mapping[str, Any], *, resumed: bool
) -> None:
    """Writes what lets the run be found, resumed and used before it has finished."""
    settings, stored = vars(config), begun(folder) if resumed else {}
    if _is_longer(stored, config):
        notice(
            f"the run is made longer ({_other_length(stored, config)}). From here on, its learning "
            "rate is that of a run which was this long from the start."
        )
    if stored and "packing" not in stored:  # so that `implied_by` still knows it
        settings = {name: value for name, value in settings.items() if name != "packing"}
    record.write_json(folder / record.CONFIG, {**settings, IDENTITY: brief(data)})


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


def write_with_room(folder: Location, write: Callable[[], None]) -> None:
    """Calls `write`, and on a full disk again, once an old checkpoint has made room."""
    with writing_to(folder):
        checkpoints_of(folder).with_room(write)


def checkpoints_of(folder: Location) -> CheckpointFiles:
    return CheckpointFiles(folder / record.CHECKPOINTS)


def has_trained(folder: Location) -> bool:
    return _has_checkpoints(folder) or exists(folder / record.MODEL)


def _differences(stored: Mapping[str, Any], config: RunConfig) -> str:
    """Words how `config` differs from a run's `stored` one, in all but its length and its data."""
    known = deciding_settings({"fine_tune": None, **stored} if stored else {}, {})
    now = deciding_settings(vars(as_begun(config, known)), {})
    if "model" in stored and ("--model" in known) != ("--model" in now):  # just one is a file
        return changes({"--model": stored["model"]}, {"--model": config.model})
    return changes(known, now)


def _other_length(stored: Mapping[str, Any], config: RunConfig) -> str:
    known = {f"--{name}": stored[name] for name in _LENGTHS if name in stored}
    return changes(known, {f"--{name}": getattr(config, name) for name in _LENGTHS})


def _is_longer(stored: Mapping[str, Any], config: RunConfig) -> bool:
    """Whether `config` has more epochs than the run, or more steps if that counts in steps."""
    lengths = [(stored.get(name), getattr(config, name)) for name in _LENGTHS]
    return any(isinstance(was, int) and now is not None and now > was for was, now in lengths)


def _holds_a_run(folder: Location, sign: str) -> InputError:
    return InputError(f"{folder} holds a run already ({sign}). Give another --results_dir.")


def _has_checkpoints(folder: Location) -> bool:
    try:
        return bool(checkpoints_of(folder).paths())
    except InputError:  # claiming the folder will say why
        return False


def _remove_if_empty(folders: list[Path]) -> None:
    """`folders` are the run's, then its parents."""
    with contextlib.suppress(OSError):
        if folders and os.listdir(folders[0]) == [LOCK]:
            (folders[0] / LOCK).unlink()
            for folder in folders:
                folder.rmdir()
