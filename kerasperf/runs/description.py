"""What a run's summary says of its settings and its machine."""

import dataclasses
import datetime
import platform
from typing import Any

import keras

from kerasperf import backend
from kerasperf.distribute import job
from kerasperf.runs.config import RunConfig
from kerasperf.runtime import settings
from kerasperf.runtime.version import VERSION


def describe(config: RunConfig, model: keras.Model) -> dict[str, Any]:
    chosen = settings.current()
    return {
        "model": config.model,
        "precision": config.precision,
        "backend": backend.name(),
        "finished": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        "workers": job.size(),
        "virtual_workers": job.virtual_size(),
        "engine": job.engine().name,
        "config": dataclasses.asdict(config),
        "environment": {
            "kerasperf": VERSION,
            "keras": keras.__version__,
            backend.name(): backend.setup.version(),
            "python": platform.python_version(),
            "platform": platform.platform(),
            **(dataclasses.asdict(chosen) if chosen else {}),
            "xla": bool(model.jit_compile),
        },
    }
