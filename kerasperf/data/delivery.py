"""The last stage of every pipeline: keeps batches ready ahead of the model."""

from collections.abc import Callable, Sequence
from typing import Any

from kerasperf.data.tf_data import tf
from kerasperf.distribute import job
from kerasperf.distribute.sharding.parts import as_dealt
from kerasperf.runtime import settings

_BATCHES_AHEAD = 2


@tf.autograph.experimental.do_not_convert
def deliver(
    batches: tf.data.Dataset, last_step: Callable[..., Any], workers: int = 1
) -> tf.data.Dataset:
    """Applies `last_step`, and keeps its results ready ahead of the model.

    A parallel map buffers as `prefetch` does, which would warn of "severe starvation" whenever
    a batch waits ten seconds, as it does during compilation, validation or a slow step.

    Args:
        workers: How many the examples have been divided among. `fit` then leaves them as they are.
    """
    ready = settings.as_own_pipeline(batches.map(last_step, num_parallel_calls=_BATCHES_AHEAD))
    is_whole_in_a_job = job.virtual_size() > 1 or (job.has_peers() and not job.virtual())
    return ready if workers == 1 and is_whole_in_a_job else as_dealt(ready)


def in_turn(datasets: Sequence[tf.data.Dataset]) -> tf.data.Dataset:
    """Joins those of a process's virtual workers."""
    if len(datasets) == 1:
        return datasets[0]
    turns = tf.data.Dataset.range(len(datasets)).repeat()
    joined = tf.data.Dataset.choose_from_datasets(datasets, turns, stop_on_empty_dataset=False)
    return as_dealt(settings.as_own_pipeline(joined))
