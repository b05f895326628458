"""Puts several sentence pairs in one row, so that hardly any of it is padding."""

import collections
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from kerasperf.data.shapes import Shape, group_by_shape

# Attention costs more in a longer row, and a shorter one is harder to fill.
_FEWEST_PAIRS, _MOST_PAIRS = 3, 5
_MULTIPLE, _CHOICES, _LONGEST = 4, 5, 1024
_WELL_MATCHED = 0.01  # the share of a row that a poor ratio of its two sides may waste


@dataclasses.dataclass(frozen=True)
class PackedRows:
    """Row `r` holds the pairs `pairs[ends[r - 1] : ends[r]]`, with `lengths[r]` tokens a side.

    All fit in `shape`, but for pairs that are longer, each of which has a row to itself.
    """

    shape: Shape
    pairs: np.ndarray
    ends: np.ndarray
    lengths: np.ndarray

    def __getitem__(self, row: int) -> np.ndarray:
        return self.pairs[self.ends[row - 1] if row else 0 : self.ends[row]]

    def by_shape(self, in_update: Callable[[Shape], int]) -> dict[Shape, np.ndarray]:
        """As `group_by_shape`, with the numbers of rows."""
        fits = (self.lengths <= self.shape).all(axis=1)
        groups = {self.shape: np.flatnonzero(fits)} if fits.any() else {}
        if len(long := np.flatnonzero(~fits)):
            found = group_by_shape(self.lengths[long], in_update)
            groups |= {shape: long[rows] for shape, rows in found.items()}
        return groups


def pack(lengths: np.ndarray, most_tokens: int | None = None) -> PackedRows:
    """Gives every pair a row.

    Args:
        lengths: Each pair's source and target length.
        most_tokens: The longest that a side of the usual row may be.
    """
    shape = tuple(int(longest) + 1 for longest in lengths.max(axis=0))
    cells = lengths[:, 0].astype("int32") * shape[1] + lengths[:, 1]
    counts = np.bincount(cells, minlength=shape[0] * shape[1])
    # A corpus is often in order of topic, and neighbours in a row always share their update.
    order = np.random.default_rng(0).permutation(len(cells)).astype(np.min_scalar_type(len(cells)))
    order = order[np.argsort(cells[order], kind="stable")]
    starts = (np.cumsum(counts) - counts).reshape(shape)
    row, blocks, sums = _row_shape(lengths, most_tokens), [], []
    for pattern, times in _patterns(counts.reshape(shape), row):
        columns = []
        for cell in pattern:
            columns.append(order[starts[cell] : starts[cell] + times])
            starts[cell] += times
        blocks.append(np.stack(columns, axis=1))
        sums.append(np.sum(pattern, axis=0, dtype=lengths.dtype))
    rows = [len(block) for block in blocks]
    sizes = np.repeat([block.shape[1] for block in blocks], rows)
    pairs = np.concatenate([block.ravel() for block in blocks])
    return PackedRows(row, pairs, np.cumsum(sizes), np.repeat(sums, rows, axis=0))


def _row_shape(lengths: np.ndarray, most_tokens: int | None) -> Shape:
    """The smallest whose sides are in about the ratio of the corpus's."""
    mean = lengths.mean(axis=0)
    least = np.clip(lengths.max(axis=0), _FEWEST_PAIRS * mean, _MOST_PAIRS * mean)
    choices = (np.ceil(least / _MULTIPLE).astype(int)[:, None] + range(_CHOICES)) * _MULTIPLE
    sides = np.minimum(choices, min(most_tokens or _LONGEST, _LONGEST)).tolist()

    def cost(shape: Shape) -> tuple[float, int]:
        waste = 1 - min(shape / mean) * mean.sum() / sum(shape)
        return max(waste, _WELL_MATCHED), sum(shape)

    return min(((source, target) for source in sides[0] for target in sides[1]), key=cost)


def _patterns(counts: np.ndarray, row: Shape) -> Iterator[tuple[list[Shape], int]]:
    """The lengths that share a row, and how many rows are like it. `counts` is by length.

    The work grows with the number of distinct lengths, and not with that of the pairs.
    """
    left = np.zeros((row[0] + 1, row[1] + 1), "int64")
    for source, target in np.argwhere(counts).tolist():
        if source > row[0] or target > row[1]:
            yield [(source, target)], int(counts[source, target])
        else:
            left[source, target] = counts[source, target]
    while left.any():
        pattern = _fill(left.copy(), row)
        needed = collections.Counter(pattern)
        times = min(int(left[cell]) // count for cell, count in needed.items())
        for cell, count in needed.items():
            left[cell] -= count * times
        yield pattern, times


def _fill(left: np.ndarray, room: Shape) -> list[Shape]:
    """Begins with the longest pair, and ends on one or two that fit exactly, where it can."""
    pattern: list[Shape] = []
    while (fitting := left[: room[0] + 1, : room[1] + 1]).any():
        sources, targets = np.nonzero(fitting)
        if not pattern:
            scores = sources + targets
        elif fitting[room]:
            scores = (sources == room[0]) & (targets == room[1])
        else:
            scores = _closing(fitting, sources, targets)
        best = int(np.argmax(scores))
        cell = int(sources[best]), int(targets[best])
        pattern.append(cell)
        left[cell] -= 1
        room = room[0] - cell[0], room[1] - cell[1]
    return pattern


def _closing(fitting: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Scores each pair by the room that stays empty if it and the best one more end the row."""
    sizes = np.add.outer(*map(np.arange, fitting.shape)) * (fitting > 0)
    largest_within = np.maximum.accumulate(np.maximum.accumulate(sizes, axis=0), axis=1)
    room = fitting.shape[0] - 1 - sources, fitting.shape[1] - 1 - targets
    filled = sources + targets + largest_within[room]
    plenty = np.minimum(fitting[sources, targets], np.maximum(fitting[room], 1))
    return filled + plenty / (plenty.max() + 1)
