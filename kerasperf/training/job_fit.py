"""Makes a model's `fit` and `evaluate` those of the whole job."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.backend.adapter import PHASES, Adapter
from kerasperf.callbacks.checkpoint.callback import timings_of
from kerasperf.callbacks.throughput.callback import share_among_workers
from kerasperf.distribute import job
from kerasperf.distribute.saves import make_saves_atomic
from kerasperf.training import one_batch
from kerasperf.training.job_callbacks import (
    Opening,
    closing_for,
    evaluating_alone,
    for_this_rank,
    run_alone,
    share_weights,
)


class JobFit:
    """Wraps the methods of one model. They still run Keras's loops."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._fitting: Opening | None = None
        self._layouts: dict[
            str, object
        ] = {}  # the layout of the job for which each function was made
        self._set_aside: dict[tuple[str, object], Any] = {}

    def install(self) -> None:
        adapter = Adapter.of(self._model)
        adapter.wrap("fit", JobFit, self._fit)
        adapter.wrap("evaluate", JobFit, self._evaluate)
        adapter.wrap("train_on_batch", JobFit, one_batch.divided)
        adapter.wrap("test_on_batch", JobFit, run_alone)
        for name in (f"{phase}_function" for phase in PHASES):
            adapter.wrap(f"make_{name}", JobFit, functools.partial(self._make, name))
        if job.size() > 1 or job.has_peers():
            make_saves_atomic(self._model)

    def _fit(self, fit: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if job.workers() == 1:
            return fit(*arguments, **options)
        options = _by_name(keras.Model.fit, arguments, options)
        validates = options.get("validation_data") is not None or options.get("validation_split")
        plan = {"epochs": int(options.get("epochs", 1)), "validation": bool(validates)}
        plan["validation_freq"] = options.get("validation_freq", 1)
        callbacks = _callbacks_in(options)
        timings = timings_of(callbacks)
        job.require_same("calls of fit", {**plan, "Checkpoint callbacks": len(timings)})
        opening = Opening(callbacks)
        share_among_workers(callbacks)
        closing = closing_for(callbacks, opening, next(iter(timings), None))
        options["callbacks"] = [opening, *callbacks, closing]
        self._fitting = opening
        try:
            with evaluating_alone(self._model, callbacks):
                return fit(**options)
        finally:
            self._fitting = None
            Adapter.of(self._model).remove_hook(closing)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        running = getattr(options.get("callbacks"), "callbacks", [])
        if job.workers() == 1 or (self._fitting is not None and self._fitting in running):
            return evaluate(*arguments, **options)  # in the second case, `fit` is validating
        options = _by_name(keras.Model.evaluate, arguments, options)
        if self._fitting is None:
            share_weights(self._model)
        return evaluate(**{**options, "callbacks": _callbacks_in(options)})

    def _make(self, name: str, make: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """A function has the job's collectives built in, so `kp.alone()` gets one of its own."""
        if (earlier := self._layouts.get(name, now := job.layout())) != now:
            self._set_aside[name, earlier] = getattr(self._model, name)
            setattr(self._model, name, self._set_aside.pop((name, now), None))
        self._layouts[name] = now
        return make(*given, **named)


def _by_name(method: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    inspect.signature(method).bind(None, *arguments)  # refuses too many
    names = list(inspect.signature(method).parameters)[1:]
    options = dict(**dict(zip(names, arguments, strict=False)), **options)
    return options if job.rank() == 0 else {**options, "verbose": 0}


def _callbacks_in(options: dict[str, Any]) -> list[Any]:
    given = options.get("callbacks") or []
    if isinstance(given, keras.callbacks.CallbackList):
        given = given.callbacks
    return for_this_rank(keras.tree.flatten(given))
