"""`train_on_batch` in a job."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.distribute import job, sharding
from kerasperf.distribute.sharding.fingerprints import agree, gather
from kerasperf.distribute.sharding.kinds import is_array
from kerasperf.runtime.errors import JobError
from kerasperf.training.job_predict.inputs import checksum

_DATA = ("x", "y", "sample_weight")


def divided(train: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """If all workers have the same batch, each takes its part of the rows."""
    if job.workers() == 1:
        return train(*given, **named)
    names = list(inspect.signature(keras.Model.train_on_batch).parameters)[1:]
    named = dict(**dict(zip(names, given, strict=False)), **named)
    data = [named.get(name) for name in _DATA]
    leaves = tuple(keras.tree.flatten(data))
    arrays = tuple(leaf for leaf in leaves if leaf is not None)
    may_be_whole = all(map(is_array, arrays)) and sharding.parts.origin(arrays) is None
    is_whole = agree(gather(may_be_whole and checksum(arrays))) and may_be_whole
    if job.is_virtual() and not is_whole and job.size() > 1:
        raise JobError(
            "With virtual workers, give train_on_batch the same whole batch in every process."
        )
    if is_whole and not job.is_virtual():  # or the step divides it
        own = sharding.part_of(leaves, job.rank(), job.size())
        named.update(zip(_DATA, keras.tree.pack_sequence_as(data, list(own)), strict=True))
    return train(**named)
