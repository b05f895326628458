"""Makes a model's `fit` and `evaluate` those of the whole job."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from kerasperf.callbacks.throughput import share_among_workers
from kerasperf.distribute import job, sharding
from kerasperf.distribute.saves import make_saves_atomic
from kerasperf.optimizers.distributed import DistributedOptimizer
from kerasperf.training.job_callbacks import Closing, Opening, for_this_rank, share_weights
from kerasperf.training.job_metrics import JobMetrics


class JobFit:
    """Wraps the two methods of one model. They still run Keras's loops."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._fitting: Opening | None = None
        self._metrics, self._loss_tracker = JobMetrics(model), model.metrics[0]

    def install(self) -> None:
        self._model.fit = self.fit
        self._model.evaluate = self.evaluate
        make_saves_atomic(self._model)

    def fit(self, *arguments: Any, **options: Any) -> Any:
        model = self._model
        if not isinstance(model.optimizer, DistributedOptimizer):  # the user has compiled it anew
            return type(model).fit(model, *arguments, **options)
        options = _by_name(keras.Model.fit, arguments, options)
        data = options.get("x")
        endless = isinstance(data, tf.data.Dataset) and (
            data.cardinality() == tf.data.INFINITE_CARDINALITY
        )
        opening = Opening(self._job_metrics(), bool(endless) or not options.get("steps_per_epoch"))
        callbacks = _callbacks_in(options)
        share_among_workers(callbacks)
        options["callbacks"] = [opening, *callbacks, Closing()]
        if "validation_data" in options:
            options["validation_data"] = sharding.for_evaluation(options["validation_data"])
        self._fitting = opening
        try:
            return type(model).fit(model, **options)
        finally:
            self._fitting = None
            opening.release()

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        model = self._model
        if not isinstance(model.optimizer, DistributedOptimizer):
            return type(model).evaluate(model, *arguments, **options)
        options = _by_name(keras.Model.evaluate, arguments, options)
        return_dict, options["return_dict"] = options.get("return_dict"), True
        running = getattr(options.get("callbacks"), "callbacks", [])
        if self._fitting is not None and self._fitting in running:  # `fit` is validating
            opening = self._fitting
            type(model).evaluate(model, **options)
        else:
            if self._fitting is None:
                share_weights(model)
            opening = Opening(self._job_metrics())
            options["callbacks"] = [opening, *_callbacks_in(options)]
            options["x"] = sharding.for_evaluation(options.get("x"))
            try:
                type(model).evaluate(model, **options)
            finally:
                opening.release()
        return dict(opening.evaluation) if return_dict else _in_order(model, opening.evaluation)

    def _job_metrics(self) -> JobMetrics:
        """Kept, so as to be traced once, until compiling gives the model new metrics."""
        if self._loss_tracker is not self._model.metrics[0]:
            self._metrics, self._loss_tracker = JobMetrics(self._model), self._model.metrics[0]
        return self._metrics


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


def _in_order(model: Any, logs: dict[str, Any]) -> Any:
    """Orders the results as Keras does: by the model's metrics, and the rest by name."""
    names = [
        member.name
        for metric in model.metrics
        for member in (metric.metrics if metric.name == "compile_metrics" else [metric])
    ]
    values = [logs[name] for name in [*names, *sorted(set(logs) - set(names))] if name in logs]
    return values[0] if len(values) == 1 else values
