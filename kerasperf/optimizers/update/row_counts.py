"""Settles how many rows of each table an update has, for a backend whose shapes are fixed.

That depends on the other workers' batches, and on the window's. So the hosts agree in each step on
a power of two that holds them. Where a table has few more rows than that, it is updated whole.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Rows, Variable
from kerasperf.distribute import job
from kerasperf.optimizers.update.gradients import Gradients
from kerasperf.optimizers.update.state import State

Counts = tuple[int | None, ...]


def with_settled_rows(
    then: Callable[[Gradients], None],
    gradients: Gradients,
    tables: Sequence[int],
    state: State,
    variables: Sequence[Variable],
    name: str,
) -> None:
    """Calls `then` on gradients whose `indices` have the same sizes on all workers.

    Args:
        then: May use only `variables`.
        gradients: A micro-batch's. With accumulation, only the result's `indices` count, and are
            those of the whole window.
        tables: The places that may stay rows, the same on all workers.
        state: The optimizer's.
        variables: Its own, and those that it trains.
        name: That of the collective.
    """

    def choose(tensors: dict[str, Any]) -> tuple[Counts, dict[str, Any]]:
        own = tensors["indices"]
        if state.sums:
            noted = {place: rows.take() for place, rows in state.touched.items()}
            own = {place: rows for place, rows in noted.items() if rows is not None}
        needs = [own[p].shape[0] if p in own else None for p in tables]
        everyones = job.engine().gather_objects(needs, name) if job.size() > 1 else [needs]
        counts = tuple(map(_count, (state.trained[p] for p in tables), *everyones))
        if state.sums:
            own = {p: own[p] for p, count in zip(tables, counts, strict=True) if count}
        return counts, {**tensors, "indices": own}

    def settled(counts: Counts, tensors: dict[str, Any]) -> None:
        dense, indices = dict(tensors["dense"]), {}
        by_place = dict(zip(tables, counts, strict=True))
        for place, own in tensors["indices"].items():
            table, count = state.trained[place], by_place.get(place)
            if count and state.sums:
                indices[place] = backend.rows.distinct(own, count, table)
            elif count:
                more = [(0, count - own.shape[0]), *[(0, 0)] * (len(table.shape) - 1)]
                indices[place], dense[place] = ops.pad(own, more[:1]), ops.pad(dense[place], more)
            else:
                dense[place] = backend.rows.whole(Rows(own, dense[place]), table)
        then(dataclasses.replace(gradients, dense=dense, indices=indices, shares=tensors["shares"]))

    tensors: dict[str, Any] = {"dense": {}, "indices": {}, "shares": gradients.shares}
    if not state.sums:
        tensors |= {"dense": gradients.dense, "indices": gradients.indices}
    backend.rows.restaged(settled, choose, tensors, variables)


def _count(table: Variable, *needs: int | None) -> int | None:
    if None in needs:
        return None
    count = 1 << (max(filter(None, needs), default=1) - 1).bit_length()
    return count if 2 * count * len(needs) < table.shape[0] else None
