"""Adds the virtual workers' vectors along one fixed binary tree, whichever process holds each.

A process sums the whole subtrees that it holds. The processes then send each other a slice of
those, each finishes the tree for one slice, and all gather the result. With a process for each
worker, that moves the bytes of an ordinary all-reduce.
"""

import functools
from collections.abc import Iterator

from keras import ops

from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job

_SMALL = 2**14  # values, up to which one collective with padding is quicker than two without


@functools.cache
def _parents(count: int) -> dict[range, range]:
    """Each subtree is the range of the workers at its leaves."""
    found, waiting = {}, [range(count)]
    while waiting:
        if len(parent := waiting.pop()) > 1:
            found.update(dict.fromkeys(_halves(parent), parent))
            waiting += _halves(parent)
    return found


def _halves(tree: range) -> tuple[range, range]:
    middle = 1 << (len(tree) - 1).bit_length() - 1
    return tree[:middle], tree[middle:]


def subtrees(workers: range, tree: range) -> Iterator[range]:
    """The fewest that are made of just those `workers`, in order."""
    if workers.start <= tree.start and tree.stop <= workers.stop:
        yield tree
    elif workers.start < tree.stop and tree.start < workers.stop:
        for half in _halves(tree):
            yield from subtrees(workers, half)


class Sum:
    """Adds two subtrees as soon as it has both, so it holds few vectors at a time."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.parts: dict[range, Tensor] = {}

    def add(self, tree: range, vector: Tensor) -> None:
        self.parts[tree] = vector
        parent = _parents(self._count).get(tree)
        if parent is not None and all(half in self.parts for half in _halves(parent)):
            self.add(parent, ops.add(*map(self.parts.pop, _halves(parent))))

    def of_job(self, name: str) -> Tensor:
        """The root. All processes call it together, once they have added their own workers."""
        root, size = range(self._count), job.size()
        held = [list(subtrees(job.workers_of(rank), root)) for rank in range(size)]
        own = [self.parts.pop(tree) for tree in held[job.rank()]]
        is_small = own[0].shape[0] <= _SMALL
        if size == 1:
            total = own[0]
        elif sum(map(len, held)) == 2:  # two addends have no order
            (total,) = job.engine().allreduce(own, name)
        else:
            total = (self._by_table if is_small else self._by_slices)(own, held, name)
        # Padding turns -0.0 into 0.0, so the other routes must too.
        return ops.add(total, ops.zeros_like(total)) if is_small else total

    def _by_table(self, own: list[Tensor], held: list[list[range]], name: str) -> Tensor:
        trees, before = [tree for its in held for tree in its], sum(map(len, held[: job.rank()]))
        rows = [ops.zeros_like(own[0])] * len(trees)
        rows[before : before + len(own)] = own
        (table,) = job.engine().allreduce([ops.stack(rows)], name)
        for tree, row in zip(trees, ops.unstack(table), strict=True):
            self.add(tree, row)
        return self.parts.pop(range(self._count))

    def _by_slices(self, own: list[Tensor], held: list[list[range]], name: str) -> Tensor:
        size, length, most = job.size(), own[0].shape[0], max(map(len, held))
        own = [*own, *own[:1] * (most - len(own))]  # all send as much
        if missing := -length % size:
            own = [ops.concatenate([vector, vector[:missing]]) for vector in own]
        slices = [ops.reshape(vector, (size, -1)) for vector in own]
        sent = slices[0] if most == 1 else ops.concatenate(slices, axis=1)
        received = job.engine().alltoall(sent, f"{name}.slices")
        rows = ops.unstack(ops.reshape(received, (size * most, -1)))
        for rank, trees in enumerate(held):
            for place, tree in enumerate(trees):
                self.add(tree, rows[rank * most + place])
        return job.engine().allgather(self.parts.pop(range(self._count)), name)[:length]
