"""Brings the workers' arrays to rank 0, which alone has the files, and hands them out again.

An array that is the same on all workers is stored once. One that differs, such as a seed or an open
sum of gradients, is stored for each.
"""

import math
import re
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from kerasperf.distribute import job

Arrays = dict[str, np.ndarray]
Spec = tuple[str, list[int]]  # an array's type and shape
Layout = Mapping[str, Spec]
_OWN = re.compile(r"rank\d+/")
_WORD = np.dtype(np.int64)
_PARCEL_WORDS = 2**22


def layout_of(arrays: Arrays) -> Layout:
    return {name: (array.dtype.name, list(array.shape)) for name, array in arrays.items()}


def collect(own: Arrays) -> Arrays:
    """On rank 0, its arrays and, under `rankN/`, those of the others that differ from them."""
    if job.size() == 1:
        return own
    marks = {name: [*spec, zlib.crc32(own[name].data)] for name, spec in layout_of(own).items()}
    first, *others = job.engine().gather_objects(marks, "checkpoint marks")
    collected, differing = dict(own), {}
    for name, mark in first.items():
        theirs = [found.get(name, []) for found in others]
        if all(found[:2] == mark[:2] for found in theirs) and theirs != [mark] * len(theirs):
            differing[name] = mark[:2]
    for parcel in _parcels(differing):
        rows = np.asarray(job.engine().allgather(_pack(own, parcel), "checkpoint rows"))
        for rank, row in enumerate(np.split(rows, job.size())):
            if job.rank() == 0 and rank:
                collected.update({f"rank{rank}/{n}": a for n, a in _unpack(row, parcel).items()})
    return collected


def hand_out(stored: Arrays, layout: Layout, *, only_own: bool) -> Arrays:
    """The arrays that rank 0 has read: all, or only those that are this rank's in the same job."""
    if job.size() == 1:
        return {name: stored[name] for name in layout}
    prefix, found = f"rank{job.rank()}/", {}
    for parcel in _parcels(layout):
        packed = _pack(stored if job.rank() == 0 else {}, parcel)
        received = np.asarray(job.engine().broadcast([packed], "checkpoint")[0])
        for name, array in _unpack(received, parcel).items():
            if name.startswith(prefix) or not (only_own and _OWN.match(name)):
                found[name] = array.copy()  # so that the parcel can be freed
    return of_rank(found, job.rank()) if only_own else found


def of_rank(arrays: Arrays, rank: int) -> Arrays:
    """Those that the rank had, from what `collect` gave."""
    prefix = f"rank{rank}/"
    own = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
    return {name: array for name, array in arrays.items() if not _OWN.match(name)} | own


def _parcels(layout: Layout) -> Iterator[Layout]:
    """Groups arrays, since a collective costs much more than a small array does."""
    parcel, words = {}, 0
    for name, spec in layout.items():
        parcel[name], words = spec, words + _words(spec)
        if words >= _PARCEL_WORDS:
            yield parcel
            parcel, words = {}, 0
    if parcel:
        yield parcel


def _words(spec: Spec) -> int:
    """The room that an array takes: never none, which engines cannot send."""
    return _bytes(spec) // _WORD.itemsize + 1


def _bytes(spec: Spec) -> int:
    return np.dtype(spec[0]).itemsize * math.prod(spec[1])


def _pack(arrays: Arrays, parcel: Layout) -> np.ndarray:
    """The parcel's arrays end to end, with zeros for those that are not given."""
    packed = np.zeros(sum(map(_words, parcel.values())), _WORD)
    for name, place in _unpack(packed, parcel).items():
        place[...] = arrays.get(name, 0)
    return packed


def _unpack(packed: np.ndarray, parcel: Layout) -> Arrays:
    """A view into `packed` for each array."""
    views, start = {}, 0
    for name, spec in parcel.items():
        views[name] = packed[start:].view(np.uint8)[: _bytes(spec)].view(spec[0]).reshape(spec[1])
        start += _words(spec)
    return views
