"""Averages gradients over the workers.

An exchange has two rounds. A small header is summed first: the weights, the row counts of sparse
gradients and, for compression, the magnitudes. From it every worker derives the same factors and
routes. Then the gradients travel.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasperf.distribute import exchange_rows
from kerasperf.distribute.buckets import Buckets
from kerasperf.distribute.engine import Engine, Tensor

ROUTES = ("auto", "dense", "gather")
COMPRESSIONS = (None, "float16")

_LARGEST_SUM_LOG2 = 15  # half of float16's range, which leaves room for rounding
_BYTES = ("bytes", "gathered_bytes", "gathered_bytes_if_dense")
_TOTALS = ("exchanges", *_BYTES, "waiting_seconds", "transfer_seconds")


@dataclasses.dataclass(frozen=True)
class Slot:
    """A gradient in the exchange: its variable's name, shape and type, and if it began sparse."""

    name: str
    spec: tf.TensorSpec
    sparse: bool


class Exchange:
    """The exchange of one list of gradients. All workers build it with the same arguments."""

    def __init__(
        self,
        engine: Engine,
        name: str,
        slots: Sequence[Slot],
        route: str = "auto",
        compression: str | None = None,
    ) -> None:
        self._engine, self._name, self._slots = engine, name, slots
        self._route, self._compressed = route, compression is not None
        self._tables = [i for i, slot in enumerate(slots) if slot.sparse and route != "dense"]
        self._plain = [i for i in range(len(slots)) if i not in self._tables]
        self._buckets = Buckets([slots[i].spec for i in self._plain])
        with tf.init_scope(), tf.device("CPU"):
            self._totals = tf.Variable(
                tf.zeros(len(_TOTALS) + len(self._tables), tf.float64), trainable=False
            )

    def __call__(
        self, gradients: Sequence[Tensor], multiplier: Tensor, weight: Tensor, divisor: Tensor
    ) -> list[Tensor]:
        """Returns Σ multiplier·gradient / (divisor · Σ weight), with both sums over the workers."""
        buckets = self._buckets.pack([gradients[i] for i in self._plain])
        tables = [
            tf.reshape(gradients[i], [self._slots[i].spec.shape[0], -1]) for i in self._tables
        ]
        rows = [exchange_rows.touched_rows(table) for table in tables]
        multiplier, divisor = tf.cast(multiplier, tf.float64), tf.cast(divisor, tf.float64)

        ready = _time_after([*buckets, *rows])
        with tf.control_dependencies([ready]):
            weight, counts, bounds = self._share_header(weight, rows, buckets + tables, multiplier)
        met = _time_after([weight])

        share = tf.math.divide_no_nan(multiplier, weight)
        if self._compressed:
            boosts = _boosts(tf.math.divide_no_nan(bounds, weight))
            before, after = tf.unstack(share * boosts), tf.unstack(1 / (boosts * divisor))
        else:
            before, after = [share / divisor] * (len(buckets) + len(tables)), []

        gathers = [self._gathers(table, counts[k]) for k, table in enumerate(tables)]
        # Both routes always run, so that no collective sits in a branch. The idle one is empty.
        reducible = buckets + [
            table[: tf.where(gather, 0, table.shape[0])]
            for table, gather in zip(tables, gathers, strict=True)
            if self._route == "auto"
        ]
        outgoing = [self._encode(t, factor) for t, factor in zip(reducible, before, strict=False)]
        summed = self._engine.allreduce(outgoing, f"{self._name}.sum") if outgoing else []
        reduced = 2 * sum(_bytes(tensor) for tensor in outgoing)
        gathered = if_dense = 0

        results = summed[: len(buckets)]
        for k, (table, gather) in enumerate(zip(tables, gathers, strict=True)):
            place = len(buckets) + k
            sent = counts[k] * tf.cast(gather, tf.int32)
            own = rows[k][: sent[self._engine.rank]]
            values = self._encode(tf.gather(table, own), before[place])
            like = table[: tf.where(gather, table.shape[0], 1)]
            total = exchange_rows.gather_and_sum(
                self._engine, f"{self._name}.{k}", own, values, sent, like
            )
            if self._route == "auto":
                total = _either(gather, total, summed[place])
            results.append(total)
            row_bytes = self._row_bytes(table) + exchange_rows.INDEX_BYTES
            gathered += tf.cast(tf.reduce_sum(sent), tf.float64) * row_bytes
            if_dense += tf.cast(gather, tf.float64) * 2 * table.shape[0] * self._row_bytes(table)

        moved = [reduced + gathered, gathered, if_dense]
        self._count(moved, met - ready, _time_after(results) - met, gathers)
        if self._compressed:
            sources = zip(results, buckets + tables, after, strict=True)
            results = [tf.cast(r, s.dtype) * tf.cast(factor, s.dtype) for r, s, factor in sources]
        return self._in_order(results[: len(buckets)], results[len(buckets) :])

    def report(self) -> dict[str, Any]:
        """What this worker's exchanges have cost so far, and the routes of sparse gradients.

        `bytes` is what a worker receives from a ring. Of those, `gathered_bytes` were rows, which
        the dense route would have sent as `gathered_bytes_if_dense`. `waiting_seconds` is spent
        until the slowest worker has its gradients, and `transfer_seconds` after that.
        """
        totals = self._totals.numpy().tolist()
        report: dict[str, Any] = dict(zip(_TOTALS, totals, strict=False))
        report["exchanges"] = exchanges = int(report["exchanges"])
        gathered = dict(zip(self._tables, map(int, totals[len(_TOTALS) :]), strict=True))
        report["routes"] = {
            slot.name: {"gather": gathered.get(i, 0), "dense": exchanges - gathered.get(i, 0)}
            for i, slot in enumerate(self._slots)
            if slot.sparse
        }
        return report

    def _share_header(
        self, weight: Tensor, rows: list[Tensor], tensors: list[Tensor], multiplier: Tensor
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Returns the job's weight, each table's rows by worker, and bounds on the sums."""
        engine = self._engine
        own_place = tf.one_hot(engine.rank, engine.size, dtype=tf.float64)
        parts = [tf.reshape(tf.cast(weight, tf.float64), [1])]
        parts += [own_place * tf.cast(tf.size(indices), tf.float64) for indices in rows]
        largest = [tf.reduce_max(tf.abs(tensor)) for tensor in tensors if self._compressed]
        parts += [multiplier * tf.cast(value, tf.float64)[None] for value in largest]
        (header,) = engine.allreduce([tf.concat(parts, 0)], f"{self._name}.header")
        weight, *counts, bounds = tf.split(header, [1, *[engine.size] * len(rows), len(largest)])
        return weight[0], [tf.cast(count, tf.int32) for count in counts], bounds

    def _gathers(self, table: Tensor, counts: Tensor) -> Tensor:
        if self._route == "gather":
            return tf.constant(True)
        gathered = tf.reduce_sum(tf.cast(counts, tf.int64))
        return exchange_rows.gathering_is_cheaper(gathered, table.shape[0], self._row_bytes(table))

    def _row_bytes(self, table: Tensor) -> int:
        return table.shape[1] * (2 if self._compressed else table.dtype.size)

    def _encode(self, tensor: Tensor, factor: Tensor) -> Tensor:
        scaled = tensor * tf.cast(factor, tensor.dtype)
        return tf.cast(scaled, tf.float16) if self._compressed else scaled

    def _in_order(self, buckets: list[Tensor], tables: list[Tensor]) -> list[Tensor]:
        found = dict(zip(self._plain, self._buckets.unpack(buckets), strict=True))
        for i, table in zip(self._tables, tables, strict=True):
            found[i] = tf.reshape(table, self._slots[i].spec.shape)
        return [found[i] for i in range(len(self._slots))]

    def _count(self, moved: list[Any], waited: Tensor, took: Tensor, gathers: list[Tensor]) -> None:
        share = (self._engine.size - 1) / self._engine.size
        step = [1, *(count * share for count in moved), waited, took, *gathers]
        self._totals.assign_add(tf.stack([tf.cast(value, tf.float64) for value in step]))


def _boosts(bounds: Tensor) -> Tensor:
    """The powers of two that lift sums within `bounds` to the top of float16's range.

    A bound is the sum of the workers' largest magnitudes, so no partial sum can overflow, and
    small gradients do not flush to zero. An infinity or NaN in a gradient survives as itself.
    """
    exponents = tf.floor(
        _LARGEST_SUM_LOG2 - tf.math.log(bounds) / tf.math.log(tf.cast(2, "double"))
    )
    exponents = tf.where(tf.math.is_finite(exponents), exponents, 0)
    return tf.pow(tf.cast(2, tf.float64), tf.clip_by_value(exponents, -120, 100))


def _either(gather: Tensor, gathered: Tensor, reduced: Tensor) -> Tensor:
    return tf.cond(gather, lambda: gathered, lambda: tf.cast(reduced, gathered.dtype))


def _bytes(tensor: Tensor) -> Tensor:
    return tf.cast(tf.size(tensor, tf.int64), tf.float64) * tensor.dtype.size


def _time_after(tensors: Sequence[Tensor]) -> Tensor:
    with tf.control_dependencies(tensors):
        return tf.timestamp()
