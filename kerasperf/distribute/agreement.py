"""Lets all workers act on what one of them knows."""

import functools
from collections.abc import Callable
from typing import Any

from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError


def poll(question: str, own: int) -> list[int]:
    """Every worker's answer, in rank order. Cheap enough for each step."""
    if job.size() == 1:
        return [int(own)]
    import tensorflow as tf

    return _asker()(question, tf.constant(int(own), tf.int64)).numpy().tolist()


def from_first(work: Callable[[], Any]) -> Any:
    """Runs `work` on rank 0. Every worker gets its JSON-compatible result, or its `InputError`.

    Hosts need not share a file system, so this is how they learn what a folder holds.
    """
    if job.size() == 1:
        return work()
    result = refusal = None
    try:
        result = work() if job.rank() == 0 else None
    except InputError as error:
        refusal = str(error)
    result, refusal = job.engine().gather_objects([result, refusal], "from rank 0")[0]
    if refusal is not None:
        raise InputError(refusal)
    return result


@functools.cache
def _asker() -> Any:
    import tensorflow as tf

    def from_each(question: str, own: Any) -> Any:
        place = tf.one_hot(job.rank(), job.size(), dtype=tf.int64)
        return job.engine().allreduce([place * own], question)[0]

    return tf.function(from_each, autograph=False)
