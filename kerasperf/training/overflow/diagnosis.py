"""Examines the batches on which `fit` has failed, and has all workers agree on what to do."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras

from kerasperf.backend.interface.steps import Batch, in_turns, is_filler, turns_of
from kerasperf.backend.promotion import Place, parts_at, places_of, widened
from kerasperf.distribute import job
from kerasperf.training.overflow.causes import cause_of
from kerasperf.training.overflow.probe import probe
from kerasperf.training.overflow.report import describe
from kerasperf.training.overflow.search import Search
from kerasperf.training.overflow.values import SMALLEST

# A probe holds all activations in float32, so a large step is first tried a few rows at a time.
_FEW_ROWS, _MANY_VALUES, _MANY_WEIGHTS = 8, 2**18, 2**22
Numbered = tuple[int, Batch]  # a batch, after its number in the epoch


@dataclasses.dataclass
class Diagnosis:
    """What all workers have found.

    Attributes:
        cure: The parts that must compute in float32, if precision is the cause.
        fault: A sentence on where the precisions part.
        cause: Sentences on a batch that fails in float32 too, or on why none could be examined.
        scale: A loss scale that suits the model with that cure.
    """

    cure: list[keras.Layer] = dataclasses.field(default_factory=list)
    fault: str = ""
    cause: str = ""
    scale: float = math.inf


class _Finding(NamedTuple):
    """One worker's, in a form that can be sent."""

    places: list[Place]
    fault: str
    cause: str
    scale: float


def diagnose(model: keras.Model, batches: Sequence[Numbered]) -> Diagnosis:
    """All workers call it together. The variables must be current, and stay as they are."""
    found = Diagnosis()
    while True:  # until the cure suits every batch, since two cures together may not
        with widened(found.cure):
            own = [_examine(model, one, is_first=not found.cure) for one in _by_worker(batches)]
        everyone = job.engine().gather_objects(own, "overflow")
        findings = [_Finding(*one) for theirs in everyone for one in theirs]
        found.fault = found.fault or next(filter(None, (one.fault for one in findings)), "")
        found.cause = next(filter(None, (one.cause for one in findings)), "")
        found.scale = min(one.scale for one in findings)
        places = sorted({(number, kind) for one in findings for number, kind in one.places})
        if not (parts := parts_at(model, map(list, places))):
            return found
        found.cure += parts


def is_widespread(model: keras.Model, batch: Batch) -> bool:
    """Whether, on any worker, both halves of the batch fail. One odd example would spoil one."""
    fails = any(_both_halves_fail(model, own) for own in turns_of(batch).values())
    return any(job.engine().gather_objects(fails, "overflow"))


def _both_halves_fail(model: keras.Model, batch: Batch) -> bool:
    rows = _rows_in(batch)
    size = _FEW_ROWS if _is_large(model, batch) and rows > 2 * _FEW_ROWS else rows // 2
    halves = (_rows_of(batch, start, size) for start in (0, rows - size))
    probes = (probe(model, half, SMALLEST, backward=False) for half in halves)
    return size > 0 and all(one.error is None and not one.is_finite for one in probes)


def some_rows(model: keras.Model, batch: Batch) -> Batch:
    """Few enough for a quick look."""
    return in_turns({turn: next(_pieces(model, own), own) for turn, own in turns_of(batch).items()})


def _by_worker(batches: Sequence[Numbered]) -> list[list[Numbered]]:
    """Those of each of this process's workers."""
    each = [(number, turns_of(batch)) for number, batch in batches]
    turns = range(len(job.own_workers()))
    return [[(number, own[turn]) for number, own in each if turn in own] for turn in turns]


def _examine(model: keras.Model, batches: Sequence[Numbered], *, is_first: bool) -> _Finding:
    cause, scale = "", math.inf
    for number, batch in batches:
        where = f"batch {number}" + f" on rank {job.rank()}" * (job.size() > 1)
        for rows in _pieces(model, batch):
            search = Search(model, rows, SMALLEST)
            error = search.wide.error or (search.narrow.error if is_first else None)
            if error is not None:
                problem = str(error).strip().partition("\n")[0]
                cause = cause or f"The step could not be run op by op, to look into it: {problem}"
                break
            if not search.wide.is_finite:
                cause = cause or cause_of(model, batch, rows, search.wide, where)
                break
            scale = min(scale, search.usable_scale())
            if search.cure:
                fault = describe(search.partings[0]) if search.partings else ""
                return _Finding(places_of(model, search.cure), fault, cause, scale)
            if not is_first and rows is not batch:
                break  # the cure runs, and a fault that is left will show in training
    return _Finding([], "", cause, scale)


def _pieces(model: keras.Model, batch: Batch) -> Iterator[Batch]:
    """The whole batch comes last: a sum over its rows may be what overflows."""
    rows = _rows_in(batch)
    if rows > 2 * _FEW_ROWS and _is_large(model, batch):
        for start in range(0, rows, _FEW_ROWS):
            yield _rows_of(batch, min(start, rows - _FEW_ROWS), _FEW_ROWS)
    if rows:
        yield batch


def _shapes_in(batch: Batch) -> list[tuple[int, ...]]:
    leaves = [] if is_filler(batch) else keras.tree.flatten(batch)
    return [tuple(size or 0 for size in leaf.shape) for leaf in leaves if hasattr(leaf, "shape")]


def _rows_in(batch: Batch) -> int:
    return next((shape[0] for shape in _shapes_in(batch) if shape), 0)


def _is_large(model: keras.Model, batch: Batch) -> bool:
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    return sum(map(math.prod, _shapes_in(batch))) > _MANY_VALUES or weights > _MANY_WEIGHTS


def _rows_of(batch: Batch, start: int, count: int) -> Batch:
    """A batch with a sparse tensor, or one that is not all rows, stays whole."""
    leaves = [leaf for leaf in keras.tree.flatten(batch) if leaf is not None]
    is_dense = not any(hasattr(leaf, "indices") for leaf in leaves)
    if not is_dense or len({shape[:1] for shape in _shapes_in(batch)}) > 1:
        return batch
    return keras.tree.map_structure(
        lambda leaf: None if leaf is None else leaf[start : start + count], batch
    )
