"""Claims a results folder, and puts a run's summary together."""

import dataclasses
import datetime
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

from kerasperf.analysis import record
from kerasperf.distribute import job
from kerasperf.runtime import settings
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.version import VERSION
from kerasperf.tasks.config import RunConfig


def new_folder_name(model: str) -> str:
    """Where a run goes when the user names no folder."""
    return f"results/{model}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds a finished run or a model."""
    for name in (record.SUMMARY, record.MODEL):
        if os.path.exists(folder / name):
            raise InputError(f"{folder} holds a run already ({name}). Give another --results_dir.")


def claim(folder: Path) -> None:
    """Makes sure, before any training, that the run can be stored in `folder`."""
    try:
        check_unused(folder)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if (folder / record.METRICS).exists():  # from a run that did not finish
            (folder / record.METRICS).replace(folder / f"unfinished-{record.METRICS}")
    except OSError as error:
        raise InputError(f"{folder}: cannot write results there: {error.strerror}.") from error


def describe(config: RunConfig, model: Any) -> dict[str, Any]:
    """The part of a summary that says what ran, and where."""
    import keras
    import tensorflow as tf

    chosen = settings.current()
    return {
        "model": config.model,
        "precision": config.precision,
        "workers": job.size(),
        "engine": job.engine().name,
        "config": dataclasses.asdict(config),
        "environment": {
            "kerasperf": VERSION,
            "keras": keras.__version__,
            "tensorflow": tf.__version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
            **(dataclasses.asdict(chosen) if chosen else {}),
            "xla": bool(model.jit_compile),
        },
    }
