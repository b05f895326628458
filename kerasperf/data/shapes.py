"""Chooses the few padded shapes that sentences or recordings are batched in."""

from collections.abc import Callable, Iterator

import numpy as np

Shape = tuple[int, int]  # source length, target length

MULTIPLE = 8
MAX_SHAPES = 12

_LEAST_SAVING = 0.0025  # of all tokens: XLA compiles once more for each shape
_CHUNK = 1 << 16


def round_up(length: int) -> int:
    return -(-length // MULTIPLE) * MULTIPLE


def group_by_shape(lengths: np.ndarray, rows: Callable[[Shape], int]) -> dict[Shape, np.ndarray]:
    """Gives every pair a shape that holds it, so that few tokens are computed in all.

    Args:
        lengths: Each pair's source and target length.
        rows: How many pairs of a shape make one update. A shape's last update may not be full,
            which is why a rare shape can cost more than padding its pairs to a common one.

    Returns:
        For each of at most `MAX_SHAPES` shapes, the numbers of its pairs.
    """
    side = round_up(int(lengths.max())) // MULTIPLE + 1
    counts = np.zeros(side * side, "int64")
    for _, cells in _cells(lengths, side):
        counts += np.bincount(cells, minlength=side * side)
    occupied = np.flatnonzero(counts)
    exact = np.stack(np.divmod(occupied, side), axis=1) * MULTIPLE
    shapes = _choose(exact, counts[occupied], rows)

    home = np.zeros(side * side, "uint8")
    home[occupied] = _fits(exact, shapes).argmax(axis=0)
    homes = np.empty(len(lengths), "uint8")
    for start, cells in _cells(lengths, side):
        homes[start : start + _CHUNK] = home[cells]
    dtype = np.min_scalar_type(len(lengths))
    groups = {shape: np.flatnonzero(homes == i).astype(dtype) for i, shape in enumerate(shapes)}
    return {shape: pairs for shape, pairs in groups.items() if len(pairs)}


def _cells(lengths: np.ndarray, side: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each pair's place in a grid of padded lengths, a bounded number of pairs at a time."""
    for start in range(0, len(lengths), _CHUNK):
        units = -(-lengths[start : start + _CHUNK].astype("int64") // MULTIPLE)
        yield start, units[:, 0] * side + units[:, 1]


def _fits(exact: np.ndarray, shapes: list[Shape]) -> np.ndarray:
    return np.asarray((np.array(shapes)[:, None] >= exact).all(axis=2))


def _choose(exact: np.ndarray, counts: np.ndarray, rows: Callable[[Shape], int]) -> list[Shape]:
    """Starts from the shape that holds everything, and adds whichever saves the most.

    The result is ordered by size: a pair goes to the first shape that holds it.
    """

    def ordered(shapes: list[Shape]) -> list[Shape]:
        return sorted(shapes, key=lambda shape: (sum(shape), shape))

    def tokens(shapes: list[Shape]) -> int:
        shapes = ordered(shapes)
        pairs = np.bincount(_fits(exact, shapes).argmax(axis=0), counts, len(shapes))
        return sum(
            -(-int(count) // rows(shape)) * rows(shape) * sum(shape)
            for shape, count in zip(shapes, pairs, strict=True)
        )

    commonest = exact[np.argsort(-counts, kind="stable")[:128]].tolist()
    squares = np.unique(exact.max(axis=1)).tolist()
    candidates = sorted({(s, t) for s, t in commonest} | {(n, n) for n in squares})
    chosen = [(int(exact[:, 0].max()), int(exact[:, 1].max()))]
    while len(chosen) < MAX_SHAPES:
        best = min(candidates, key=lambda shape: tokens([*chosen, shape]))
        if tokens([*chosen, best]) > tokens(chosen) * (1 - _LEAST_SAVING):
            break
        chosen.append(best)
    return ordered(chosen)
