"""The last stage of every pipeline: keeps batches ready ahead of the model."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kerasperf.runtime import settings

_BATCHES_AHEAD = 2


@tf.autograph.experimental.do_not_convert
def deliver(batches: tf.data.Dataset, last_step: Callable[..., Any]) -> tf.data.Dataset:
    """Applies `last_step`, and keeps its results ready ahead of the model.

    A parallel map buffers as `prefetch` does, which would warn of "severe starvation" whenever
    a batch waits ten seconds, as it does during compilation, validation or a slow step.
    """
    return with_options(batches.map(last_step, num_parallel_calls=_BATCHES_AHEAD))


def with_options(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Runs `dataset` on tf.data's private threads, and stops tf.data adding a `prefetch`."""
    options = tf.data.Options()
    options.autotune.enabled = False  # nothing is left to tune, and it times every element
    options.experimental_optimization.inject_prefetch = False
    return settings.with_data_threads(dataset.with_options(options))
