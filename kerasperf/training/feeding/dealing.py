"""Deals one stream of batches out to a process's virtual workers.

Batch i of the data is for worker i mod V. A process skips the others' batches where that cannot
change its own, and otherwise reads them too.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.epochs import Epochs
from kerasperf.backend.interface.steps import Batch, filler, in_turns
from kerasperf.distribute import job
from kerasperf.distribute.sharding import draws, parts, py_datasets
from kerasperf.distribute.sharding.kinds import kind_of
from kerasperf.training.memory.pieces import cut, is_made_of_rows


@dataclasses.dataclass
class Stream:
    """Attributes:
    served: The workers for whom it has a batch in turn, until it ends.
    length: Returns its batches in a pass, as `Lockstep` takes them.
    pieces: Into how many each batch is cut, before they are dealt.
    before_pass: Is told the number of each pass that is about to be opened.
    skip: If there is one, each epoch opens the data anew, after so many batches of its pass. What
        was read ahead would be from before the data has shuffled itself.
    """

    served: range
    length: Callable[[], float | None]
    pieces: int = 1
    before_pass: Callable[[int], None] = lambda _: None
    skip: Callable[[int], None] | None = None

    def lengths(self) -> list[float | None]:
        """Those of this process's workers."""
        length, count = self.length(), len(self.served)
        if length is None or math.isinf(length):
            return [length] * len(job.own_workers())
        total = int(length) * self.pieces
        return [len(range(self.served.index(w), total, count)) for w in job.own_workers()]


def own_part(epochs: Epochs, data: Any, stream: Stream) -> Any:
    """What to read of `data`, which all processes have. Notes in `stream` whom that serves."""
    own, count, kind = job.own_workers(), job.hands(), kind_of(data)
    stream.served = range(count)
    if kind == "tf_data":
        from kerasperf.distribute.sharding.tf_data import virtual_parts

        data, stream.served = virtual_parts.part(data, own, count, is_exact=job.is_exact())
        if job.is_exact():
            stream.before_pass = virtual_parts.seeding_layers(data)
    elif kind == "py_datasets":
        is_indexed = not py_datasets.ignores_the_index(data)
        stream.served = own if is_indexed else stream.served
        seed = draws.common_seed() if job.is_exact() else None
        data = py_datasets.Dealt(data, stream.served, count, seed, epochs.stop_shuffling())
        stream.skip = data.skip if is_indexed else None
    elif kind == "torch_loaders":
        loaders = parts.handler_of(data)
        ordered = loaders.part(data, 0, 1)
        stream.length = lambda: loaders.length(ordered)
        return loaders.with_common_draws(ordered) if job.is_exact() else ordered
    return data


class Hands:
    """One pass over a stream, held ready for this process's workers."""

    def __init__(
        self, model: keras.Model, source: Iterator[Batch], stream: Stream, start: int = 0
    ) -> None:
        self._source, self._model, self._pieces = source, model, stream.pieces
        self._next = itertools.islice(itertools.cycle(stream.served), start, None)
        self._held = {worker: collections.deque[Batch]() for worker in job.own_workers()}

    def has_more(self) -> bool:
        return any(map(self._has_one, self._held))

    def call(self, counts: Sequence[int]) -> Iterator[Batch]:
        """The data of one call, in which each worker is to take so many batches. It is lazy."""
        steps = []
        for step in range(max(counts)):
            batches = {
                turn: _own_piece(held.popleft())
                for turn, (worker, held) in enumerate(self._held.items())
                if step < counts[turn] and self._has_one(worker)
            }
            steps += [in_turns(batches)] if batches else []
        yield from backend.steps.feed(self._model, steps)

    def _has_one(self, worker: int) -> bool:
        while not self._held[worker] and (read := backend.steps.take(self._model, self._source)):
            pieces = (piece for batch in read for piece in _cut(batch, self._pieces))
            for batch, owner in zip(pieces, self._next, strict=False):
                if owner in self._held:
                    self._held[owner].append(batch)
        return bool(self._held[worker])


def _own_piece(batch: Batch) -> Batch:
    """With more processes than workers, those that share a worker divide its rows."""
    count = job.hands()
    sharing = range(job.rank() % count, job.size(), count)
    return _cut(batch, len(sharing))[sharing.index(job.rank())] if count < job.size() else batch


def _cut(batch: Batch, count: int) -> list[Batch]:
    if count == 1 or is_made_of_rows(batch):
        return cut(batch, count)
    return [batch, *[filler(batch)] * (count - 1)]
