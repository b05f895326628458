"""Turns one worker's logs into those of the whole job."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from kerasperf.distribute import job

Logs = dict[str, Any]


class JobMetrics:
    """Merges the state of a model's metrics, rather than their results.

    So a mean is weighted by examples, and precision or AUC is that of all the data. Each worker's
    own state is left as it was.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._merge = tf.function(self._merged, autograph=False)

    def of(self, logs: Mapping[str, Any]) -> Logs:
        """Returns the job's value for each entry of `logs`. All workers call it together."""
        return self._merge({key: tf.cast(value, tf.float32) for key, value in _flat(logs).items()})

    def _merged(self, logs: Logs) -> Logs:
        variables = list({id(v): v for v in self._model.metrics_variables}.values())
        own = [tf.identity(variable.value) for variable in variables]
        keys = sorted(logs)
        # A custom step may log a plain value, even under a metric's name. Such a one is averaged.
        results = self._model.get_metrics_result()
        plain = [_differs(logs[key], results.get(key)) for key in keys]
        shares = [_share(v.aggregation, value) for v, value in zip(variables, own, strict=True)]
        sums = _sum_over_job([*shares, *(logs[key] for key in keys), *plain])

        for variable, total in zip(variables, sums, strict=False):
            variable.assign(tf.cast(total, variable.dtype))
        results = self._model.get_metrics_result()
        merged = {}
        for index, key in enumerate(keys, start=len(variables)):
            merged[key] = tf.cast(sums[index] / job.size(), tf.float32)
            if key in results:
                result = tf.cast(results[key], tf.float32)
                merged[key] = tf.where(sums[index + len(keys)] > 0, merged[key], result)
        for variable, value in zip(variables, own, strict=True):
            variable.assign(value)
        return merged


def as_python(logs: Mapping[str, Any]) -> Logs:
    """Scalars as floats, as callbacks get them."""
    return {key: float(value) if len(value.shape) == 0 else value for key, value in logs.items()}


def _flat(logs: Mapping[str, Any]) -> Logs:
    flat = {}
    for key, value in logs.items():
        flat.update(_flat(value) if isinstance(value, Mapping) else {key: value})
    return flat


def _share(aggregation: str, value: Any) -> Any:
    factor = {"sum": 1, "mean": 1 / job.size()}.get(aggregation, int(job.rank() == 0))
    return tf.cast(value, tf.float64) * factor


def _differs(logged: Any, result: Any) -> Any:
    if result is None:
        return tf.constant(True)
    result = tf.cast(result, tf.float32)
    close = tf.abs(logged - result) <= 1e-5 * tf.abs(result)  # XLA may round it differently
    return ~tf.reduce_all(close | ~(tf.math.is_finite(logged) | tf.math.is_finite(result)))


def _sum_over_job(tensors: list[Any]) -> list[Any]:
    flat = [tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors]
    (total,) = job.engine().allreduce([tf.concat(flat, 0)], "metrics")
    pieces = tf.split(total, tf.stack([tf.size(part) for part in flat]), num=len(flat))
    return [tf.reshape(p, tf.shape(t)) for p, t in zip(pieces, tensors, strict=True)]
