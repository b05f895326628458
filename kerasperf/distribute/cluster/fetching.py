"""Brings arrays that are divided among the workers to any one that asks, whatever the rest do.

A script may save on one rank, while the others wait in a collective or have come to their end. So
the parts travel on the watchdog's thread, and a worker that holds some does not exit before all do.
"""

import dataclasses
import math
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kerasperf.distribute.cluster.diagnosis import Report
from kerasperf.distribute.cluster.meeting import PATIENCE_SECONDS
from kerasperf.distribute.cluster.rendezvous import name_ranks
from kerasperf.distribute.engines.engine import JobEngine
from kerasperf.runtime.errors import JobError

_BYTES_A_CALL = 2**24
_WORD = 8
_RETRY_SECONDS = 0.05
_NO_VERSION = -1


class Part(NamedTuple):
    """The values of an array of `shape` that one worker has: flattened, those from `start` on."""

    values: np.ndarray
    start: int
    shape: tuple[int, ...]


# Gives a count that changes when the values do, and a part of each array. None: ask again.
Source = Callable[[], tuple[int, Sequence[Part]] | None]


@dataclasses.dataclass
class _Request:
    key: int
    keeps: bool
    deadline: float
    arrays: list[np.ndarray] = dataclasses.field(default_factory=list)
    refusal: str | None = None
    answered: threading.Event = dataclasses.field(default_factory=threading.Event)


class Fetches:
    """The pulse's thread calls `serve` and `close`. `wake` cuts its pause short."""

    def __init__(self, engine: JobEngine, wake: Callable[[], None]) -> None:
        global _fetches
        self._engine, self._wake, self._pid = engine, wake, os.getpid()
        self._sources: dict[int, tuple[Source, Callable[[], object]]] = {}
        self._request: _Request | None = None
        self._asking, self._is_closed = threading.Lock(), False
        _fetches = self

    @property
    def asks(self) -> int:
        """The key of what this worker waits for, or 0."""
        return request.key if (request := self._request) else 0

    @property
    def holds(self) -> bool:
        return bool(self._sources)

    def offer(self, name: str, source: Source, owner: object) -> None:
        unused = [key for key, (_, its_owner) in self._sources.items() if its_owner() is None]
        for key in set(unused).intersection(*self._engine.gather_objects(unused, "unused parts")):
            del self._sources[key]
        self._sources[_key_of(name)] = source, weakref.ref(owner)

    def fetch(self, name: str, keeps: bool) -> list[np.ndarray]:
        if os.getpid() != self._pid:
            raise JobError("A forked process cannot reach the other workers. Save in its parent.")
        with self._asking:
            request = _Request(_key_of(name), keeps, time.monotonic() + PATIENCE_SECONDS)
            self._request = request
            try:
                while not request.answered.is_set():
                    if self._is_closed:
                        raise JobError(
                            "The job has ended, and the other workers' shards with it. Save "
                            "earlier, or compile with shard_optimizer=False."
                        )
                    self._wake()
                    request.answered.wait(_RETRY_SECONDS)
            finally:
                self._request = None
        if request.refusal:
            raise JobError(request.refusal)
        return request.arrays

    def serve(self, reports: Sequence[Report]) -> None:
        """Is called on all workers after each pulse."""
        for key in sorted({report.asks for report in reports} - {0}):
            found = self._sources[key][0]() if key in self._sources else None
            version, parts = found or (_NO_VERSION, ())
            versions = [row[0] for row in self._engine.pulse([version])]
            request = self._request if self.asks == key else None
            if len(set(versions)) == 1 and version != _NO_VERSION:
                arrays = self._join(parts, keeps=request is not None and request.keeps)
                self._answer(request, arrays, None)
            elif request and time.monotonic() > request.deadline:
                others = [rank for rank, theirs in enumerate(versions) if theirs != version]
                refusal = (
                    f"The optimizer's state cannot be put together: the shard of rank "
                    f"{self._engine.rank} is not of the same update as that of "
                    f"{name_ranks(others or range(len(versions)))}. Save between two steps, and "
                    "before any worker loads other state."
                )
                self._answer(request, [], refusal)
            else:
                time.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        self._is_closed = True

    def _answer(
        self, request: _Request | None, arrays: list[np.ndarray], refusal: str | None
    ) -> None:
        if request is not None:
            request.arrays, request.refusal = arrays, refusal
            if self._request is request:
                self._request = None
            request.answered.set()

    def _join(self, parts: Sequence[Part], *, keeps: bool) -> list[np.ndarray]:
        """The arrays lie end to end. A byte is one worker's, so a sum with zeros keeps its bits."""
        places, own, length = [], [], 0
        for values, start, shape in parts:
            size = math.prod(shape) * values.itemsize
            places.append((length, size))
            own.append((length + start * values.itemsize, values.reshape(-1).view(np.uint8)))
            length += size + -size % _WORD
        whole = np.empty(length if keeps else 0, np.uint8)
        for first in range(0, length, _BYTES_A_CALL):
            sent = np.zeros(min(_BYTES_A_CALL, length - first), np.uint8)
            for at, data in own:
                piece = data[max(first - at, 0) : max(first + len(sent) - at, 0)]
                sent[max(at - first, 0) :][: len(piece)] = piece
            total = self._engine.sum_beside(sent.view(np.int64))
            if keeps:
                whole[first : first + len(sent)] = total.view(np.uint8)
        return [
            whole[at : at + size].view(part.values.dtype).reshape(part.shape)
            for (at, size), part in zip(places, parts, strict=True)
            if keeps
        ]


def _key_of(name: str) -> int:
    return zlib.crc32(name.encode()) + 1


_fetches: Fetches | None = None


def offer(name: str, source: Source, owner: object) -> None:
    """All workers call this together. `source` is kept while any has its `owner`, and not that."""
    assert _fetches is not None
    _fetches.offer(name, source, owner)


def fetch(name: str, *, keeps: bool = True) -> list[np.ndarray]:
    """The whole arrays of what was offered. Unless it `keeps` them, this worker only hands in.

    Raises:
        JobError: The job has ended, or the workers' parts do not belong together.
    """
    assert _fetches is not None
    return _fetches.fetch(name, keeps)
