"""Brings the workers' arrays to rank 0, which alone has the files, and hands them out again.

An array that is the same on all workers is stored once. One that differs, such as a seed or an open
sum of gradients, is stored for each.
"""

import re
import zlib
from collections.abc import Mapping

import numpy as np

from kerasperf.distribute import job

Arrays = dict[str, np.ndarray]
Layout = Mapping[str, tuple[str, list[int]]]  # each array's type and shape
_OWN = re.compile(r"rank(\d+)/(.*)")


def layout_of(arrays: Arrays) -> Layout:
    return {name: (array.dtype.name, list(array.shape)) for name, array in arrays.items()}


def collect(own: Arrays) -> Arrays:
    """On rank 0, its arrays and, under `rankN/`, those of the others that differ from them."""
    if job.size() == 1:
        return own
    marks = {name: [*spec, zlib.crc32(own[name].data)] for name, spec in layout_of(own).items()}
    first, *others = job.engine().gather_objects(marks, "checkpoint marks")
    collected = dict(own)
    for name, mark in first.items():
        theirs = [found.get(name, []) for found in others]
        if all(found[:2] == mark[:2] for found in theirs) and theirs != [mark] * len(theirs):
            rows = np.asarray(job.engine().allgather(own[name].reshape(1, -1), "checkpoint rows"))
            for rank in range(1, job.size()) if job.rank() == 0 else ():
                collected[f"rank{rank}/{name}"] = rows[rank].reshape(own[name].shape)
    return collected


def hand_out(stored: Arrays, layout: Layout, *, to_each_its_own: bool) -> Arrays:
    """This worker's arrays, from those that rank 0 has read. Otherwise all get rank 0's."""
    own = {}
    for name, (dtype, shape) in layout.items():
        owner = _OWN.fullmatch(name)
        if owner and not to_each_its_own:
            continue
        array = stored[name] if job.rank() == 0 else np.zeros(shape, dtype)
        if job.size() > 1 and array.size:
            array = np.asarray(job.engine().broadcast([array], "checkpoint")[0])
        if not owner or int(owner[1]) == job.rank():
            own[owner[2] if owner else name] = array
    return own
