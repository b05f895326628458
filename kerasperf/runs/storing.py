"""Writes a run's files, making room on a full disk, and saving elsewhere what still has none."""

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Any

from kerasperf.analysis import record
from kerasperf.backend.adapter import replaced
from kerasperf.runs import results
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import JobError
from kerasperf.runtime.files import written_whole
from kerasperf.runtime.storage.paths import Location, exists
from kerasperf.tasks.task import Task


def store_start(
    folder: Location, task: Task[RunConfig], model: Any, data: dict[str, Any], *, resumed: bool
) -> None:
    """Writes what a checkpoint needs beside it to be used. The settings say that it is there."""

    def write() -> None:
        task.save(folder)
        if task.own and not resumed:  # no preset knows its layers, and its source may go away
            with (
                written_whole(folder / record.INITIAL_MODEL) as partial,
                replaced(model, optimizer=None, compiled=False),
            ):
                model.save(partial)
        results.store_settings(folder, task.config, data, resumed=resumed)

    results.write_with_room(folder, write)


def store_summary(folder: Location, summary: dict[str, Any]) -> None:
    results.write_with_room(folder, lambda: record.write_json(folder / record.SUMMARY, summary))


def store_model(
    folder: Location, task: Task[RunConfig], model: Any, summary: dict[str, Any]
) -> None:
    """The summary comes last, since it says that the rest is whole."""

    def write(to: Location) -> None:
        task.save(to)
        with written_whole(to / record.MODEL) as partial:
            model.save(partial)

    try:
        results.write_with_room(folder, lambda: write(folder))
    except JobError as error:  # the last checkpoint may have failed too
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_whole:
            spare = Path(tempfile.mkdtemp(prefix="kerasperf-run-"))
            unless_whole.callback(shutil.rmtree, spare, ignore_errors=True)
            write(spare)
            record.write_json(spare / record.SUMMARY, summary)
            unless_whole.pop_all()
            raise JobError(f"{error} Meanwhile, the trained model is saved in {spare}.") from error
        raise
    store_summary(folder, summary)
    with contextlib.suppress(OSError):
        if exists(folder / record.INITIAL_MODEL):
            (folder / record.INITIAL_MODEL).unlink()
