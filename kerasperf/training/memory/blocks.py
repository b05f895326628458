"""Chooses the blocks of a forward pass whose activations are dropped, and computed again.

It works on the step's trace, after the gradients have been taken. So a block needs no layer around
it, and nothing is done twice but arithmetic: a seed is read once, and a statistic is moved once.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerasperf.backend.dataflow import Dataflow, Node, summed_over

_SHARES = 0.8 ** np.arange(2, 18)  # of all that is saved: the sizes of a first block to try
_MOST_PEAKS = 3  # a GAN's step has two
_NEGLIGIBLE = 1e-5  # of the peak: such a value is kept
_AS_LOW = 1.03  # as the lowest peak, which is not worth more recomputing


class _Block(NamedTuple):
    """The nodes to run again, and the place of the first node that needs what they make."""

    nodes: list[Node]
    dropped: set[int]
    needed_at: int
    bytes: int


def recomputed(flow: Dataflow, allowance: float) -> Dataflow:
    """`flow` with the fewest second runs that keep it within `allowance`, or nearest to that."""
    for _ in range(_MOST_PEAKS):
        if flow.peak <= allowance or (lower := _Peak(flow).lowered(allowance)) is None:
            break
        flow = lower
    return flow


def blocks_in(flow: Dataflow) -> int:
    waits = (node.waits_for for node in flow.nodes)
    return sum(key is not None for key, _ in itertools.groupby(waits))


class _Peak:
    """The turn from a forward to a backward pass, and the values that are saved across it."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow, self._turn = flow, int(flow.held.argmax())
        self._born, needed, sizes = flow.lives
        self._last_early = np.zeros_like(needed)  # the last use of its memory up to the turn
        self._first_late: dict[int, int] = {}
        for place, node in enumerate(flow.nodes):
            for value in node.inputs:
                if place > self._turn:
                    self._first_late.setdefault(value, place)
                else:
                    self._last_early[flow.owners[value]] = place
        is_large = sizes > _NEGLIGIBLE * flow.peak
        is_saved = is_large & (self._born <= self._turn) & (needed > self._turn)
        self._saved = np.bincount(self._born, sizes * is_saved, len(flow.nodes)).cumsum()
        self._crossing = summed_over(self._born + 1, self._last_early, sizes, len(flow.nodes) + 1)
        self._start = int(self._born[is_saved].min(initial=self._turn))
        self._end = int(needed[is_saved].max(initial=self._turn))
        self._may_drop = is_large.copy()
        self._may_drop[[flow.owners[value] for value in flow.results]] = False
        for node in flow.nodes:
            if not node.is_pure or node.waits_for is not None:
                self._may_drop[list(node.outputs)] = False

    def lowered(self, allowance: float) -> Dataflow | None:
        ways = [self._blocks(share * self._saved[self._turn]) for share in _SHARES]
        heights = list(map(self._height, ways))
        goal = allowance if min(heights) <= allowance else _AS_LOW * min(heights)
        fewest = [
            self._fewest(way, goal) for way, h in zip(ways, heights, strict=True) if h <= goal
        ]
        cheapest = min(fewest, key=lambda blocks: sum(block.bytes for block in blocks))
        return self._with(cheapest) if cheapest else None

    def _fewest(self, blocks: list[_Block], goal: float) -> list[_Block]:
        """The first blocks. They run again last, when most else has been freed."""
        counts = range(len(blocks))
        return blocks[: bisect.bisect(counts, 0, key=lambda n: self._height(blocks[:n]) <= goal)]

    def _height(self, blocks: Sequence[_Block]) -> int:
        end = self._end + sum(len(block.nodes) for block in blocks)
        return int(self._with(blocks).held[self._start : end + 1].max())

    def _blocks(self, most: float) -> list[_Block]:
        """Each saves from a half to all of `most`, and ends where least is handed on.

        That is kept while the later blocks run again, so they must be smaller by as much.
        """
        cuts, saved, least = [0], self._saved[: self._turn + 1], most / 4
        while cuts[-1] <= self._turn:
            before = saved[cuts[-1] - 1] if cuts[-1] else 0
            first, last = np.searchsorted(saved, [before + most / 2, before + most], "right")
            ends = np.arange(max(last, first + 1), first, -1)
            is_last = last > self._turn
            cuts.append(self._turn + 1 if is_last else int(ends[self._crossing[ends].argmin()]))
            most = max(most - self._crossing[cuts[-1]], least)
        found = itertools.starmap(self._block, itertools.pairwise(cuts))
        return [block for block in found if block.nodes]

    def _block(self, start: int, end: int) -> _Block:
        flow = self._flow

        def is_dropped(value: int) -> bool:
            owner = flow.owners[value]
            is_within = start <= self._born[owner] and self._last_early[owner] < end
            return is_within and self._may_drop[owner]

        made = (value for node in flow.nodes[start:end] for value in node.outputs)
        dropped = {value for value in made if value in self._first_late and is_dropped(value)}
        needed_at = min(map(self._first_late.__getitem__, dropped), default=0)
        nodes = []
        for node in reversed(flow.nodes[start:end]):
            if not dropped.isdisjoint(node.outputs):
                dropped.update(filter(is_dropped, node.inputs))
                nodes.append(node)
        size = sum(flow.lives[2][value] for node in nodes for value in node.outputs)
        return _Block(nodes[::-1], dropped, needed_at, size)

    def _with(self, blocks: Sequence[_Block]) -> Dataflow:
        flow, sizes = self._flow, list(self._flow.sizes)
        nodes, copies, since = flow.nodes[: self._turn + 1], dict[int, int](), self._turn + 1

        def reading_copies(node: Node) -> Node:
            if copies.keys().isdisjoint(node.inputs):
                return node
            return node._replace(inputs=tuple(copies.get(value, value) for value in node.inputs))

        waits_for: tuple[int, ...] = ()
        for block in sorted(blocks, key=lambda block: block.needed_at):
            before, since = flow.nodes[since : block.needed_at], block.needed_at
            nodes += map(reading_copies, before)
            waits_for = self._still_needed(before, block.needed_at) or waits_for
            for node in block.nodes:
                outputs = tuple(range(len(sizes), len(sizes) + len(node.outputs)))
                sizes += [sizes[value] for value in node.outputs]
                nodes.append(reading_copies(node)._replace(outputs=outputs, waits_for=waits_for))
                pairs = zip(node.outputs, outputs, strict=True)
                copies.update(pair for pair in pairs if pair[0] in block.dropped)
        return Dataflow([*nodes, *map(reading_copies, flow.nodes[since:])], sizes, flow.results)

    def _still_needed(self, nodes: Sequence[Node], place: int) -> tuple[int, ...]:
        """The gradients so far. Once they are made, the block before has freed its memory."""
        _, needed, sizes = self._flow.lives
        made = (value for node in nodes for value in node.outputs)
        return tuple(value for value in made if sizes[value] and needed[value] >= place)
