"""A traced step, reduced to what its memory depends on: what each operation reads and makes."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np


class Node(NamedTuple):
    """One run of an operation. Values are known by their numbers.

    Attributes:
        operation: Its place in the backend's trace.
        is_pure: Whether a second run would give the same values, and change nothing.
        is_view: Whether each output shares the memory of the input at its place.
        scratch: The bytes that it needs only while it runs.
        waits_for: If this is a second run, the values before which it must not start.
    """

    operation: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    is_pure: bool = True
    is_view: bool = False
    scratch: int = 0
    waits_for: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Dataflow:
    """Attributes:
    nodes: In the order in which they run.
    sizes: The bytes of each value. What the step is given, such as a weight, has none.
    results: The values that outlast the step.
    """

    nodes: list[Node]
    sizes: list[int]
    results: frozenset[int] = frozenset()

    @functools.cached_property
    def owners(self) -> list[int]:
        """For each value, the one whose memory it uses."""
        owners = list(range(len(self.sizes)))
        for node in self.nodes:
            if node.is_view:
                for view, viewed in zip(node.outputs, node.inputs, strict=False):
                    owners[view] = owners[viewed]
        return owners

    @functools.cached_property
    def lives(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each value: the node that makes it, the last that needs its memory, and its bytes."""
        owners, count = self.owners, len(self.sizes)
        born, needed, own = [0] * count, [0] * count, [0] * count
        for place, node in enumerate(self.nodes):
            for value in node.inputs:
                needed[owners[value]] = place
            for value in node.outputs:
                born[value] = needed[value] = place
                own[value] = 0 if node.is_view else self.sizes[value]
        for value in self.results:
            needed[owners[value]] = len(self.nodes) - 1
        return np.array(born, int), np.array(needed, int), np.array(own, int)

    @functools.cached_property
    def held(self) -> np.ndarray:
        """The bytes in use while each node runs."""
        scratch = np.array([node.scratch for node in self.nodes], int)
        return summed_over(*self.lives, len(self.nodes)) + scratch

    @property
    def peak(self) -> int:
        return int(self.held.max(initial=0))

    def without_unused(self) -> "Dataflow":
        """Without the nodes that the backend drops, because nothing depends on them."""
        wanted, nodes = set(self.results), []
        for node in reversed(self.nodes):
            if not node.is_pure or not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
                nodes.append(node)
        return dataclasses.replace(self, nodes=nodes[::-1])


def summed_over(first: np.ndarray, last: np.ndarray, sizes: np.ndarray, places: int) -> np.ndarray:
    """At each place, the sum of the sizes whose span covers it."""
    changes, lasts = np.zeros(places + 1, int), (first <= last) & (sizes > 0)
    np.add.at(changes, first[lasts], sizes[lasts])
    np.subtract.at(changes, last[lasts] + 1, sizes[lasts])
    return np.cumsum(changes)[:places]
