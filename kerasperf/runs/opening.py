"""Loads a stored run's model: the finished one or a checkpoint, in any precision."""

import dataclasses
import os
import tempfile
from typing import Any

import keras

from kerasperf.analysis import record
from kerasperf.backend import derived, promotion
from kerasperf.callbacks.checkpoint.callback import MONITORED_ON
from kerasperf.callbacks.checkpoint.files import CheckpointFiles, Manifest, step_of
from kerasperf.callbacks.checkpoint.restore import restore_weights
from kerasperf.distribute.agreement import from_first
from kerasperf.runs import evaluations, results, stored_config
from kerasperf.runs.config import RunConfig
from kerasperf.runs.divergence import require_finite_weights
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, absolute, exists, location
from kerasperf.tasks import task as tasks


@dataclasses.dataclass(frozen=True)
class Opened:
    """A stored model, and the task that it was trained for.

    Attributes:
        step: The steps that it was trained for, if that is known.
        checkpoint: The name of its file, unless it is the finished model.
    """

    task: tasks.Task[RunConfig]
    model: Any
    step: int | None = None
    checkpoint: str | None = None


def open_stored(config: RunConfig, checkpoint: str | None = None) -> Opened:
    """The model of the run in `config.results_dir`, computing in `config.precision`.

    All workers call it together.

    Args:
        config: The run's settings.
        checkpoint: "best", "latest", or a kept checkpoint's step or file. By default it is the
            finished model, and in a run that has none the latest checkpoint.
    """
    task = tasks.create(config)
    if config.results_dir is None:
        if checkpoint is not None:
            raise InputError("--checkpoint needs a --results_dir: the run that has it.")
        task.restore(None)
        return Opened(task, task.create_model())
    folder = location(config.results_dir)
    summary = record.read_summary(folder) if exists(folder / record.SUMMARY) else {}
    manifest = from_first(lambda: _choose(folder, summary, checkpoint, task.quality))
    trained_in = stored_config.read(folder).precision
    if exists(folder / record.MODEL):
        task.restore(folder)
        model = (
            task.open_model(folder / record.MODEL) if manifest is None else _blank(task, trained_in)
        )
    else:
        _restore_unfinished(task, folder)
        model = _blank(task, trained_in)
    step, name = summary.get("steps"), None
    if manifest is not None:
        restore_weights(model, results.checkpoints_of(folder), manifest)
        step, name = manifest["position"]["step"], manifest["file"]
    task.check_restored(model)
    if trained_in != config.precision:
        model = _converted(task, model)
    require_finite_weights(model)
    return Opened(task, model, step, name)


def _choose(
    folder: Location, summary: dict[str, Any], wanted: str | None, quality: tuple[str, str]
) -> Manifest | None:
    """The checkpoint to use, or None for the finished model."""
    files, has_model = results.checkpoints_of(folder), exists(folder / record.MODEL)
    if wanted is None and has_model:
        _mention_later(files, summary)
        return None
    if not files.paths():
        if wanted is None:
            raise InputError(
                f"{folder / record.MODEL} does not exist. `train` saves a model; `benchmark` "
                "does not."
            )
        raise InputError(f"{folder} has no checkpoints. Leave --checkpoint out.")
    if wanted in (None, "latest", "best"):
        manifest = files.newest(best=wanted == "best")
    else:
        manifest = files.sound(_name_of(files, str(wanted)))
    if manifest is None:
        raise InputError(
            f"{folder} has no best checkpoint. `train` keeps one with --eval_every and data to "
            f"evaluate on. {_kept(files)}"
        )
    metric, mode = quality
    if wanted == "best" and has_model:
        last = evaluations.final(summary, manifest["best"].get(MONITORED_ON)).get(metric)
        best = manifest["best"][f"val_{metric}"]
        if last is None:
            notice("the finished model has no score on the data that picked the best checkpoint.")
        elif last >= best if mode == "max" else last <= best:
            notice(f"using the finished model, since no checkpoint has a better {metric}.")
            return None
    state = "the run has not finished; using its latest checkpoint," if wanted is None else "using"
    notice(f"{state} {files.folder / manifest['file']}.")
    return manifest


def _name_of(files: CheckpointFiles, wanted: str) -> str:
    """A step may have been stored twice, as it ended and as its epoch did. Their weights agree."""
    for path in reversed(files.paths()):
        if wanted.isdecimal():
            is_meant = int(wanted) == step_of(path)
        else:
            is_meant = wanted in (path.name, os.path.join(record.CHECKPOINTS, path.name))
        if is_meant or absolute(wanted) == absolute(path):
            return path.name
    raise InputError(
        f"--checkpoint={wanted}: it must be best, latest, or the step or the file of a checkpoint "
        f"in {files.folder}. {_kept(files)}"
    )


def _kept(files: CheckpointFiles) -> str:
    steps = dict.fromkeys(str(step_of(path)) for path in files.paths())
    return f"Kept are the steps {', '.join(steps)}."


def _mention_later(files: CheckpointFiles, summary: dict[str, Any]) -> None:
    last = max(map(step_of, files.paths()), default=0)
    if isinstance(steps := summary.get("steps"), int) and last > steps:
        notice(
            f"using the model that finished at step {steps}. The run has since gone on to step "
            f"{last}, which is --checkpoint=latest."
        )


def _restore_unfinished(task: tasks.Task[RunConfig], folder: Location) -> None:
    if results.IDENTITY in results.begun(folder):
        task.restore(folder)
        return
    # An earlier release stored the classes, the vocabulary or the alphabet only at the end.
    trainer = tasks.create(stored_config.read(folder, model=task.config.model))
    identity = trainer.training_data().identity_in_any_release
    if difference := from_first(lambda: results.other_data(folder, identity)):
        raise InputError(
            f"The run in {folder} needs its training data to be opened, and that has changed: "
            f"{difference}."
        )
    with tempfile.TemporaryDirectory(prefix="kerasperf-") as scratch:
        trainer.save(location(scratch))
        task.restore(location(scratch))


def _blank(task: tasks.Task[RunConfig], precision: str) -> Any:
    """A new model in this precision, for which nothing is downloaded."""
    policy, config = keras.config.dtype_policy(), task.config
    keras.config.set_dtype_policy(precision)
    task.config = dataclasses.replace(config, pretrained=None, precision=precision)
    try:
        return task.create_model()
    finally:
        keras.config.set_dtype_policy(policy)
        task.config = config


def _converted(task: tasks.Task[RunConfig], model: Any) -> Any:
    """The same weights, in layers of the task's precision."""
    fresh = _blank(task, task.config.precision)
    fresh.set_weights(model.get_weights())
    derived.refresh(fresh)
    if task.config.precision == "float32":  # also layers that name a precision of their own
        promotion.promote(fresh, promotion.narrow_parts(fresh))
    else:
        promotion.promote(fresh, promotion.parts_at(fresh, promotion.places_of(model)))
    return fresh
