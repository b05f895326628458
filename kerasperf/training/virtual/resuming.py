"""Has a `fit` that resumes on another number of processes go on as the same experiment.

It trains as the stopped run's workers. A script may itself follow the number of processes, in its
batch size or its schedule, so a checkpoint keeps both.
"""

import dataclasses
import functools
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf.backend.adapter import Adapter
from kerasperf.callbacks.checkpoint.callback import newest_of
from kerasperf.callbacks.checkpoint.workers import workers_to_keep
from kerasperf.distribute import job
from kerasperf.distribute.sharding.parts import batch_size_of
from kerasperf.optimizers.distributed import distributed_in, driver_of
from kerasperf.optimizers.held import optimizers_of
from kerasperf.optimizers.internals import rate_of
from kerasperf.optimizers.update.driver import make_room_for_collectives
from kerasperf.runtime.notices import notice
from kerasperf.training.arguments import Arguments

_KEY = "recipe"
_resumed: weakref.WeakKeyDictionary[keras.Model, job.Virtual] = weakref.WeakKeyDictionary()


def keep_workers_on_resume(model: keras.Model) -> None:
    """Its wrapper must lie around all those that ask for the job's workers."""
    Adapter.of(model).wrap("fit", _fit, functools.partial(_fit, model))


def _fit(model: keras.Model, fit: Callable[..., Any], *given: Any, **named: Any) -> Any:
    arguments = Arguments(keras.Model.fit, given, named)
    stored = newest_of(arguments.callbacks())
    rows = batch_size_of(arguments.get("x"), arguments.get("batch_size"))
    virtual = workers_to_keep(stored) if stored else _resumed.get(model)
    was = (stored or {}).get("kept", {}).get(_KEY, {})
    if virtual is not None and stored is not None:
        virtual = virtual.for_batch_size(was.get("batch_size"), rows)
        _restore_schedules(model, was.get("schedules", {}))
        _resumed[model] = dataclasses.replace(virtual, steps=None)  # its later fits are the run's
        virtual = dataclasses.replace(virtual, rows=was.get("first_rows"))

    def recipe() -> dict[str, Any]:
        found = {path: holder[key] for path, holder, key in _schedule_numbers(model)}
        sizes = {"batch_size": rows, "first_rows": Adapter.of(model).first_rows}
        return {**sizes, "schedules": {path: float(number) for path, number in found.items()}}

    Adapter.of(model).keep(_KEY, recipe, lambda _: None)
    is_cut = any(driver_of(one).shards.layout is not None for one in distributed_in(model))
    with job.restoring_virtual():
        if virtual is not None and not is_cut:  # shards that exist hold the processes together
            make_room_for_collectives(model)
            job.set_virtual(virtual)
        return fit(*given, **named)


def _restore_schedules(model: keras.Model, stored: dict[str, float]) -> None:
    for path, holder, key in list(_schedule_numbers(model)):
        if stored.get(path, holder[key]) != holder[key]:
            name = path.rpartition("/")[2]
            notice(f"the schedule keeps the run's {name} of {stored[path]:g}, not {holder[key]:g}.")
            is_whole = isinstance(holder[key], numbers.Integral) and stored[path].is_integer()
            holder[key] = int(stored[path]) if is_whole else stored[path]


def _schedule_numbers(model: keras.Model) -> Iterator[tuple[str, Any, Any]]:
    """For each number in a schedule: its path, and the dict or list that has it, with the key."""

    def within(value: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
        if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
            holder, keys, path = vars(value), [*vars(value)], f"{path}/{type(value).__name__}"
        else:
            holder, keys = value, [*range(len(value))] if isinstance(value, list) else []
        for key in keys:
            if isinstance(holder[key], numbers.Real) and not isinstance(holder[key], bool):
                yield f"{path}/{key}", holder, key
            else:
                yield from within(holder[key], f"{path}/{key}")

    for place, optimizer in enumerate(optimizers_of(model)):
        yield from within(rate_of(optimizer), str(place))
