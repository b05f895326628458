"""Has a `fit` that resumes on another number of processes train as the stopped one's workers."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.backend.adapter import Adapter
from kerasperf.callbacks.checkpoint.callback import stored_workers
from kerasperf.distribute import job
from kerasperf.optimizers.distributed import distributed_in, driver_of
from kerasperf.optimizers.update.driver import make_room_for_collectives
from kerasperf.training.arguments import Arguments


def keep_workers_on_resume(model: keras.Model) -> None:
    """Its wrapper must lie around all those that ask for the job's workers."""
    Adapter.of(model).wrap("fit", _fit, functools.partial(_fit, model))


def _fit(model: keras.Model, fit: Callable[..., Any], *given: Any, **named: Any) -> Any:
    stored = stored_workers(Arguments(keras.Model.fit, given, named).callbacks())
    is_cut = any(driver_of(one).shards.layout is not None for one in distributed_in(model))
    with job.restoring_virtual():
        if stored is not None and not is_cut:  # shards that exist hold the processes together
            make_room_for_collectives(model)
            job.set_virtual(stored)
        return fit(*given, **named)
