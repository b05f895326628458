"""`kp.shard` and `kp.as_shard`, and the questions that `fit` asks about its data."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from kerasperf.distribute import job
from kerasperf.distribute.sharding.fingerprints import agree, gather
from kerasperf.distribute.sharding.kinds import Origin, is_dataset, kind_of, mark, origin_of
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.settings import with_data_threads

_reading = _dealt_among = 0
_left_whole: set[str | None] = set()  # the kinds of data that `shard` has
_KERAS_BATCH_SIZE = 32


def shard(dataset: Any, *, even: bool = False) -> Any:
    """Returns this worker's part: elements `rank`, `rank + size`, and so on.

    `fit`, `evaluate` and `predict` do this themselves. Call it to divide the data at an earlier
    point, such as its file names, or for a loop of your own. All workers call it together, and
    any shuffle that came before it is made the same on all. With virtual workers it returns the
    data whole, and `fit` divides it.

        files = kp.shard(tf.data.Dataset.list_files("train-*.tfrecord"))
        model.fit(files.interleave(tf.data.TFRecordDataset).map(decode).batch(64))

    Args:
        dataset: Anything that `fit` takes, a list, or a tuple or dict of arrays and lists of one
            length. Data that is this worker's part already is returned as it is.
        even: Whether all workers get the same number of elements, as a loop of your own needs.
            Those that would be one short repeat an element of the last round. It is for arrays,
            lists and a `tf.data.Dataset`.
    """
    if isinstance(dataset, tuple) and dataset and all(map(is_dataset, dataset)):
        return tuple(shard(member, even=even) for member in dataset)
    if job.workers() > 1 and origin(dataset):
        return dataset
    if job.is_exact():
        handler = handler_of(dataset)
        _left_whole.add(kind_of(dataset))
        return handler.left_whole(dataset) if is_dataset(dataset) else dataset
    is_together = threading.current_thread() is threading.main_thread() and not _reading
    if job.size() > 1 and is_together and kind_of(dataset):
        dataset, _ = compare(dataset, declared=True)
    return part_of(dataset, job.rank(), job.size(), even=even)


def has_stood_aside() -> bool:
    """Whether `shard` has left any data whole, for virtual workers."""
    return job.is_exact() and bool(_left_whole)


def is_left_whole(data: Any) -> bool:
    """Whether `shard` may have left it whole, so that the script counts each worker's steps."""
    is_noted = is_dataset(data) and handler_of(data).is_left_whole(data)
    # What is built from other data than a dataset cannot be recognised.
    return job.is_exact() and (is_noted or bool(_left_whole - {"tf_data"}))


def batch_size_of(data: Any, given: int | None) -> int | None:
    """The rows in a batch of what `fit` was given, where that can be told without reading."""
    if kind_of(data) == "arrays":
        return int(given or _KERAS_BATCH_SIZE)
    found = handler_of(data).batch_size(data) if is_dataset(data) else None
    found = found or getattr(data, "batch_size", None)
    return found if isinstance(found, int) else None


def as_dealt(dataset: Any) -> Any:
    """`as_shard`, for data that has a batch for each of this process's workers in turn."""
    global _dealt_among
    _dealt_among = job.virtual_size()
    return mark(dataset, Origin.DEALT if job.virtual() else Origin.OWN)


def is_dealt(data: Any) -> bool:
    """Whether `as_dealt` has marked it, for as many workers as there are now."""
    return origin(data) is Origin.DEALT and _dealt_among == job.virtual_size()


def as_shard(dataset: Any) -> Any:
    """Says that `dataset` is this worker's own, so that `fit` takes it as it is. Returns it.

    That is needed only where it does not show, as when each worker samples at random from all
    the data.

        model.fit(kp.as_shard(random_batches()), steps_per_epoch=100)
    """
    handler_of(dataset)
    if not isinstance(dataset, tuple | dict):
        return mark(dataset, Origin.OWN)
    for member in dataset.values() if isinstance(dataset, dict) else dataset:
        if member is not None:
            as_shard(member)
    return dataset


def compare(data: Any, *, declared: bool = False) -> tuple[Any, bool]:
    """Finds out whether every worker has all of `data`, in whatever order. Collective.

    Args:
        data: As for `shard`, so a list is one of examples.
        declared: Whether the user has said so, by calling `shard`.

    Returns:
        What to use in its place, and the answer. Data that is the same now has one order on all
        workers, and is ready for `part_of`. A generator has lost nothing by being looked at.

    Raises:
        JobError: It cannot be told.
    """
    found = gather([kind_of(data), origin(data) is not None])
    if not agree(found, 0) or found[0][0] is None:
        return data, False
    if any(is_known for _, is_known in found) and not is_dataset(data):
        return data, False
    with reading():
        return handler_of(data).compare(data, declared=declared)


def part_of(data: Any, rank: int, size: int, *, even: bool = False) -> Any:
    """Rows or batches `rank`, `rank + size` and so on. In a job, all workers call it together."""
    handler = handler_of(data)
    data = with_data_threads(data) if is_dataset(data) else data
    if kind_of(data) in ("arrays", "tf_data"):
        return handler.part(data, rank, size, even=even)
    if even:
        raise InputError(
            "`even=True` is for arrays, lists and a tf.data.Dataset. Received: "
            f"{type(data).__name__}."
        )
    return data if size == 1 else handler.part(data, rank, size)


def is_part(data: Any) -> bool:
    """Whether `shard` made it with no repeats, or the dataset that it is built on."""
    return origin(data) is Origin.PART


def origin(data: Any) -> Origin | None:
    """Where it came from, if it is known to be this worker's."""
    return getattr(handler_of(data), "origin", origin_of)(data) if kind_of(data) else None


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Data is being read, at each worker's own pace. A call of `shard` in it waits for no one."""
    global _reading
    _reading += 1
    try:
        yield
    finally:
        _reading -= 1


def handler_of(data: Any) -> ModuleType:
    """Each has `compare` and `part`. It imports the data's library, which is loaded by then."""
    if (kind := kind_of(data)) is None:
        raise InputError(
            "kp.shard takes arrays, tables, lists, a tuple or dict of those, a tf.data.Dataset, a "
            "PyDataset, a generator, a PyTorch DataLoader or a Grain dataset. Received: "
            f"{type(data).__name__}."
        )
    return importlib.import_module(f"kerasperf.distribute.sharding.{kind}")
