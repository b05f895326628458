"""Fetches a batch's bytes from a store, all at once, since each request takes long."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasperf.data import python_calls
from kerasperf.data.tf_data import tf
from kerasperf.runtime.errors import StorageError
from kerasperf.runtime.storage.paths import is_url
from kerasperf.runtime.storage.url import read_ranges


class Fetcher:
    """What it cannot get is empty, so that the pipeline asks `Source.read` for the cause.

    Args:
        range_of: Gives an example's URL or local copy, and where in it that starts and ends.
        unpack: Turns the bytes of such a range into those that the source wants.
    """

    def __init__(
        self,
        range_of: Callable[[int], tuple[str, int, int]],
        unpack: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._range_of, self._unpack = range_of, unpack
        self._failure: StorageError | None = None

    def batch(self, indices: tf.Tensor) -> tf.Tensor:
        """A string for each index."""
        (found,) = tf.nest.flatten(
            python_calls.gate().call(self._read, [indices], [np.array([b""], object)])
        )
        return tf.ensure_shape(found, [None])

    def raise_if_failed(self) -> None:
        """The store is waited for once, and not again for every example."""
        if self._failure:
            raise self._failure

    def _read(self, indices: np.ndarray) -> Any:
        found = [b""] * len(indices)
        try:
            self.raise_if_failed()
            ranges = list(map(self._range_of, indices))
            remote = iter(read_ranges([asked for asked in ranges if is_url(asked[0])]))
            found = [next(remote) if is_url(asked[0]) else _local(*asked) for asked in ranges]
            found = list(map(self._unpack, found))
        except StorageError as error:
            self._failure = error
        return np.array(found, object)


def _local(path: str, start: int, end: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)
    except OSError:
        return b""
