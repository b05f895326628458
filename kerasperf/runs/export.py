"""Writes a run's model as a SavedModel that needs neither kerasperf nor Keras."""

import dataclasses
from typing import Any

import tensorflow as tf

from kerasperf.backend import derived
from kerasperf.runs import stored
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable, written_whole
from kerasperf.runtime.storage.paths import Location
from kerasperf.tasks.task import Task

# The SavedModel format keeps this folder for files that the graph does not read.
EXTRAS = "assets.extra"


def export_run(config: RunConfig, output: Location) -> None:
    """Fills `output`, a new or empty folder, with the model in `config.precision`.

    That must be the global policy too. The task's classes, vocabulary or alphabet go along.
    """
    task, model = stored.open_run(config)
    if model.dtype_policy.name != config.precision:
        model = _rebuilt(task, model)
    try:
        check_writable(output.parent)
        with written_whole(output) as partial:
            (partial / EXTRAS).mkdir(parents=True)
            task.save(partial / EXTRAS)
            model.export(str(partial), verbose=False)
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}.") from error
    except tf.errors.OpError as error:
        raise InputError(f"{output}: cannot write there: {error.message}") from error


def _rebuilt(task: Task[RunConfig], model: Any) -> Any:
    """The same weights, in layers of the global policy."""
    task.config = dataclasses.replace(task.config, pretrained=None)  # nothing is downloaded
    fresh = task.create_model()
    fresh.set_weights(model.get_weights())
    derived.refresh(fresh)
    return fresh
