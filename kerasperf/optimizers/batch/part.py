"""One worker's micro-batch, as a part of the batch of a whole update."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.steps import Batch, is_filler
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job, replicas
from kerasperf.distribute.virtual import rounds


class CollectiveInXlaError(Exception):
    """The forward pass needs the other workers, so it must be traced without XLA."""


def examples_in(batch: Batch) -> Tensor:
    """How many count, as a float32."""
    if is_filler(batch):
        return ops.zeros((), "float32")
    sized = [leaf for leaf in keras.tree.flatten(batch) if len(getattr(leaf, "shape", ()))]
    return ops.cast(ops.shape(sized[0])[0] if sized else 1, "float32")


def totals(tensors: Sequence[Tensor], name: str, *, is_awaited: bool = True) -> list[Tensor]:
    """Each tensor's sum over the workers, in one collective. Their shapes are fixed."""
    if job.workers() == 1 or not tensors:
        return list(tensors)
    flat = [ops.reshape(ops.cast(tensor, backend.tensors.WIDEST_FLOAT), [-1]) for tensor in tensors]
    total = replicas.total(ops.concatenate(flat), name, is_awaited=is_awaited)
    pieces = unflattened(total, [tensor.shape for tensor in tensors])
    return [ops.cast(piece, tensor.dtype) for piece, tensor in zip(pieces, tensors, strict=True)]


def unflattened(vector: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """The tensors of these shapes that lie end to end in `vector`."""
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    pieces = ops.split(vector, ends[:-1]) if len(ends) > 1 else [vector]
    return list(map(ops.reshape, pieces, shapes))


def worker(after: Tensor) -> Tensor:
    """The number of the worker whose step this is. `after` is any tensor of the step."""
    return rounds.worker(after) if job.is_virtual() else job.rank()


def joined(name: str, rows: Tensor, count: Tensor | None) -> Tensor:
    """Those of all workers, in order: `count` of them, or one of each."""
    if job.is_virtual():
        return rounds.joined(rows, name, job.workers() if count is None else count)
    return job.engine().allgather(rows, name)


@dataclasses.dataclass
class Part:
    """What a forward pass needs in order to take in the other workers' parts.

    In the update this part's gradients count by its `examples`.

    Attributes:
        phase: Tells the names of its collectives from those of the other phase.
        calls: How many collectives the step has traced so far, which gives the next its name.
    """

    phase: str
    examples: Tensor
    is_filler: bool
    calls: int = 0

    def next_name(self) -> str:
        if backend.tensors.is_compiling():
            raise CollectiveInXlaError
        self.calls += not backend.steps.is_rehearsing()
        return f"{self.phase}.forward.{self.calls}"

    def counted(self, value: Tensor) -> Tensor:
        """Zeros for a filler, whatever it has computed."""
        return ops.zeros_like(value) if self.is_filler else value

    def total(self, value: Tensor) -> Tensor:
        """The sum over the workers. Its gradient brings back what all their losses make of it."""
        name = self.next_name()

        @ops.custom_gradient
        def summed(own: Tensor) -> tuple[Tensor, object]:
            def gradient(upstream: Tensor) -> Tensor:
                weighted = self.counted(upstream * ops.cast(self.examples, upstream.dtype))
                total = replicas.total(weighted, f"{name}.gradient")
                return total / ops.cast(ops.maximum(self.examples, 1), total.dtype)

            return replicas.total(self.counted(own), name), gradient

        return summed(value)
