"""Says which worker updates which values of the weights, and moves tensors into that form."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keras import ops

from kerasperf.backend.interface.tensors import Tensor

# How finely a weight may be cut: not at all, between its rows, or anywhere.
WHOLE, ROWS, VALUES = range(3)


class Span(NamedTuple):
    """The values from `start` to `stop` of a flattened weight, and the shape that they take."""

    start: int
    stop: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.stop - self.start


class Layout:
    """Gives each worker about as many values. Weights go by their places in `shapes`.

    Those that must stay whole are dealt first, from the largest on. The others then fill up one
    worker after another, so that no more are cut than there are workers.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], grains: Sequence[int], workers: int, rank: int
    ) -> None:
        self.shapes, self.rank = list(shapes), rank
        self.spans: list[dict[int, Span]] = [{} for _ in range(workers)]  # of each worker
        sizes, loads = list(map(math.prod, shapes)), [0] * workers
        whole = [p for p, grain in enumerate(grains) if grain == WHOLE or sizes[p] <= 1]
        for place in sorted(whole, key=lambda place: -sizes[place]):
            owner = loads.index(min(loads))
            self.spans[owner][place] = Span(0, sizes[place], shapes[place])
            loads[owner] += sizes[place]
        level, owner = _level(loads, sum(sizes)), 0
        for place in sorted(set(range(len(shapes))) - set(whole)):
            row, start = shapes[place][1:] if grains[place] == ROWS else (), 0
            unit = math.prod(row)
            while start < sizes[place]:
                while loads[owner] >= level:
                    owner += 1
                count = min(-((loads[owner] - level) // unit) * unit, sizes[place] - start)
                shape = shapes[place] if count == sizes[place] else (count // unit, *row)
                self.spans[owner][place] = Span(start, start + count, shape)
                start, loads[owner] = start + count, loads[owner] + count
        self.own = self.spans[rank]

    def is_cut(self, place: int) -> bool:
        """Whether this worker has some of that weight, but not all."""
        return place in self.own and self.own[place].size < math.prod(self.shapes[place])

    def take(self, tensor: Tensor, place: int) -> Tensor:
        """This worker's part of a tensor that is shaped as that weight."""
        if not self.is_cut(place):
            return tensor
        return ops.reshape(_flat(tensor, self.own[place]), self.own[place].shape)

    def loads(self, places: Sequence[int]) -> list[int]:
        """How many values of these weights each worker has."""
        return [sum(spans[p].size for p in places if p in spans) for spans in self.spans]

    def by_worker(self, tensors: Mapping[int, Tensor], dtype: str) -> Tensor:
        """A matrix with a row for each worker: its parts end to end, and then zeros."""
        loads, pieces = self.loads(list(tensors)), []
        for spans, load in zip(self.spans, loads, strict=True):
            pieces += [_flat(tensor, spans[p]) for p, tensor in tensors.items() if p in spans]
            pieces.append(ops.zeros((max(loads) - load,), dtype))
        return ops.reshape(ops.concatenate(pieces), (len(loads), max(loads)))

    def from_own_row(self, row: Tensor, places: Sequence[int]) -> dict[int, Tensor]:
        """This worker's parts, from its row of `by_worker`."""
        spans = {place: self.own[place] for place in places if place in self.own}
        pieces = _split(row, [span.size for span in spans.values()])
        shapes = (span.shape for span in spans.values())
        return dict(zip(spans, map(ops.reshape, pieces, shapes), strict=True))

    def from_all(self, joined: Tensor, places: Sequence[int]) -> dict[int, Tensor]:
        """Whole tensors, from all workers' parts end to end."""
        order = [(p, spans[p].size) for spans in self.spans for p in places if p in spans]
        pieces = collections.defaultdict(list)
        for (place, _), piece in zip(order, _split(joined, [n for _, n in order]), strict=True):
            pieces[place].append(piece)
        return {p: ops.reshape(ops.concatenate(pieces[p]), self.shapes[p]) for p in places}


def _level(loads: Sequence[int], total: int) -> int:
    """The load up to which workers are filled, where some may have more than that already."""
    rest = sorted(loads)
    while rest[-1] * len(rest) > total:
        total -= rest.pop()
    return -(-total // len(rest))


def _flat(tensor: Tensor, span: Span) -> Tensor:
    flat = ops.reshape(tensor, (-1,))
    return flat if span.size == flat.shape[0] else flat[span.start : span.stop]


def _split(vector: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    pieces, start = [], 0
    for size in sizes:
        pieces.append(vector[start : start + size])
        start += size
    return pieces
