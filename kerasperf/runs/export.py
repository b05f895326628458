"""Writes a run's model, with the stages before and after it, to be served without kerasperf."""

from contextlib import nullcontext

import tensorflow as tf

from kerasperf.exports import formats, writing
from kerasperf.exports.pipeline import Pipeline
from kerasperf.runs import stored
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable, written_whole
from kerasperf.runtime.storage.paths import Location
from kerasperf.tasks.own.building import failing_as
from kerasperf.tasks.task import Task


def export_run(
    config: RunConfig,
    output: Location,
    checkpoint: str | None = None,
    *,
    format: str = formats.SAVED_MODEL,
) -> None:
    """Fills `output`, a new or empty folder, with the model in `config.precision`.

    That must be the global policy too, and float32 for any format but a SavedModel. The task's
    classes, vocabulary or alphabet go along.
    """
    formats.require(format)
    task, model = stored.open_run(config, checkpoint=checkpoint)
    pipeline = task.pipeline(model, portable=format != formats.SAVED_MODEL)
    # A user's model has so far met only batches of a known size.
    cure = "It must take a batch of any size: read that with keras.ops.shape(x)[0]."
    with failing_as(f"{config.model} cannot be exported", cure) if task.own else nullcontext():
        _fill(output, task, format, pipeline)


def _fill(output: Location, task: Task[RunConfig], format: str, pipeline: Pipeline) -> None:
    try:
        check_writable(output.parent)
        with written_whole(output) as partial:
            (partial / writing.EXTRAS).mkdir(parents=True)
            task.save(partial / writing.EXTRAS)
            writing.write(partial, format, pipeline)
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}.") from error
    except tf.errors.OpError as error:
        raise InputError(f"{output}: cannot write there: {error.message}") from error
