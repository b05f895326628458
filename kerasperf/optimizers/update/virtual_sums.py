"""Sums a micro-batch's gradients over virtual workers. The update then goes on as one worker's."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job
from kerasperf.distribute.exchange.buckets import fill_buckets
from kerasperf.distribute.exchange.exchange import TOTALS, Slot
from kerasperf.distribute.virtual import rounds
from kerasperf.distribute.virtual.tree import Sum
from kerasperf.optimizers.batch.part import unflattened
from kerasperf.optimizers.update.gradients import Gradients

Moment = Future[tuple[float, list[float]]]


class VirtualSums:
    """One optimizer's. It keeps count of what they cost, as an `Exchange` does."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys(TOTALS, 0.0)

    def of(
        self, gradients: Gradients, slots: dict[int, Slot], name: str, *, is_awaited: bool
    ) -> Gradients:
        """Those of all workers. Their stand-in has NaN for its weight, so the update is skipped."""
        multiplier, weight = gradients.shares
        sets = [gradients.dense, *(own for _, own in gradients.groups)]
        buckets = fill_buckets(slots, are_large=True)
        vectors = [_packed(own, members, slots) for own in sets for members in buckets]
        vectors[: len(buckets)] = [
            vector * ops.cast(multiplier, vector.dtype) for vector in vectors[: len(buckets)]
        ]
        weights = [weight, *(amount for amount, _ in gradients.groups)]
        vectors.insert(0, ops.stack([ops.cast(one, "float32") for one in weights]))

        def on_host(own: list[Tensor]) -> list[Tensor]:
            finish = functools.partial(self._finish, name, own)
            return rounds.summed(own, finish, is_awaited=is_awaited) or [
                own[0] * math.nan,
                *own[1:],
            ]

        header, *vectors = backend.tensors.on_host(on_host, vectors, vectors)
        rest = iter(vectors)
        dense, *groups = (
            {p: g for members in buckets for p, g in _unpacked(next(rest), members, slots).items()}
            for _ in sets
        )
        weight, *amounts = ops.unstack(header)
        groups_of_all = list(zip(amounts, groups, strict=True))
        return dataclasses.replace(
            gradients, dense=dense, shares=(1.0, weight), groups=groups_of_all
        )

    def reports(self) -> list[dict[str, Any]]:
        """As `Exchange.report`, once there has been one."""
        count = int(self._totals["exchanges"])
        return [{**self._totals, "exchanges": count, "routes": {}}] if count else []

    def _finish(self, name: str, own: list[Tensor], sums: list[Sum]) -> list[Tensor]:
        if job.size() == 1:
            return [one.of_job(name) for one in sums]
        ready, found = _when(own[-1]), [sums[0].of_job(f"{name}.header")]
        came = _when(found[0])
        found += [one.of_job(f"{name}.sum{number}") for number, one in enumerate(sums[1:])]
        sent = sum(vector.shape[0] * (8 if "64" in str(vector.dtype) else 4) for vector in found)
        moved = 2 * sent * (job.size() - 1) / job.size()
        _when(found[-1]).add_done_callback(functools.partial(self._count, moved, ready, came))
        return found

    def _count(self, moved: float, *moments: Moment) -> None:
        ready, came, ended = (moment.result()[0] for moment in moments)
        step = {"exchanges": 1, "bytes": moved, "waiting_seconds": came - ready}
        step |= dict.fromkeys(("transfer_seconds", "sending_seconds"), ended - came)
        self._totals = {name: total + step.get(name, 0) for name, total in self._totals.items()}


def _when(tensor: Tensor) -> Moment:
    return backend.measuring.when_ended({"sum": tensor}, [], time.perf_counter)


def _packed(gradients: dict[int, Tensor], places: Sequence[int], slots: dict[int, Slot]) -> Tensor:
    return ops.concatenate(
        [
            ops.reshape(gradients[p], [slots[p].size])
            if p in gradients
            else ops.zeros(slots[p].size, slots[p].dtype)
            for p in places
        ]
    )


def _unpacked(vector: Tensor, places: Sequence[int], slots: dict[int, Slot]) -> dict[int, Tensor]:
    return dict(zip(places, unflattened(vector, [slots[p].shape for p in places]), strict=True))
