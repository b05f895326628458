"""Averages gradients over the workers, in a TensorFlow graph.

A small header is summed first: the weights, the row counts of sparse gradients and, for
compression, the magnitudes. From it every worker derives the same factors and routes. Then the
gradients travel. Those of a large model's later layers leave ahead of all this, in waves, while the
backward pass goes on. So do rows whose route and form need nothing from the header.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from kerasperf.backend.interface.tensors import Rows
from kerasperf.distribute.engines.engine import Tensor
from kerasperf.distribute.exchange.buckets import Slots, fill_buckets, split_into_waves
from kerasperf.distribute.exchange.exchange import INDEX_BYTES, TOTALS, Exchange, Lookups, Slot
from kerasperf.distribute.exchange.tensorflow import rows as exchange_rows, wire as exchange_wire

if TYPE_CHECKING:
    from kerasperf.distribute.engines.graph_engine import GraphEngine


class Buckets:
    """A fixed packing of these slots' tensors into flat buckets."""

    def __init__(self, slots: Slots) -> None:
        self._slots, self.places = slots, list(slots)
        self._members = fill_buckets(slots)

    def pack(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Takes its own tensors from the whole list."""
        return [
            tf.concat([tf.reshape(tensors[place], [-1]) for place in members], 0)
            for members in self._members
        ]

    def unpack(self, buckets: Sequence[Tensor]) -> dict[int, Tensor]:
        tensors: dict[int, Tensor] = {}
        for members, bucket in zip(self._members, buckets, strict=True):
            pieces = tf.split(bucket, [self._slots[place].size for place in members])
            shapes = [self._slots[place].shape for place in members]
            tensors.update(zip(members, map(tf.reshape, pieces, shapes), strict=True))
        return tensors


class GraphExchange(Exchange):
    """The exchange of the engines that are built on TensorFlow's ops."""

    _engine: "GraphEngine"

    def __init__(
        self,
        engine: "GraphEngine",
        name: str,
        slots: Sequence[Slot],
        route: str = "auto",
        compression: str | None = None,
        *,
        in_waves: bool = True,
    ) -> None:
        super().__init__(engine, name, slots, route, compression)
        waves = split_into_waves(self._dense) if in_waves else [self._dense]
        *self._waves, self._last = map(Buckets, waves)
        self._rows_go_ahead = bool(self._tables) and route == "gather" and not self._compressed
        with tf.init_scope(), tf.device("CPU"):
            self._totals = tf.Variable(
                tf.zeros(len(TOTALS) + len(self._tables), tf.float64), trainable=False
            )
            self._ended = tf.Variable(0.0, dtype=tf.float64, trainable=False)

    def __call__(
        self,
        gradients: Sequence[Tensor],
        multiplier: Tensor,
        weight: Tensor,
        divisor: Tensor,
        lookups: Lookups = dict,
    ) -> list[Tensor]:
        multiplier, divisor = tf.cast(multiplier, tf.float64), tf.cast(divisor, tf.float64)
        weight = tf.reshape(tf.cast(weight, tf.float64), [1])
        begun = _time_after([gradients[i] for wave in self._waves[:1] for i in wave.places])
        found, reduced = self._send_waves(gradients, multiplier, weight, divisor)
        buckets = self._last.pack(gradients)
        rows = [exchange_rows.used_rows(gradients[i]) for i in self._tables]
        tables = [own_rows.values for own_rows in rows]

        ready = _time_after(tf.nest.flatten([gradients, buckets, rows]))
        own = [ready - self._ended, *(tf.size(own_rows.indices) for own_rows in rows)]
        peaks = self._peaks(buckets + tables, multiplier)
        weight, (worked, *counts), bounds = self._share_header(weight, own, peaks)
        counts = [tf.cast(count, tf.int32) for count in counts]
        waited = _time_after([weight]) - ready
        # The header may have queued behind these, which is no other worker's fault.
        if self._waves or self._rows_go_ahead:
            waited = tf.minimum(waited, tf.reduce_max(worked) - own[0])
        wires = exchange_wire.wires(buckets + tables, multiplier, weight, divisor, bounds)

        gathers = [self._gathers(i, counts[k]) for k, i in enumerate(self._tables)]
        # Both routes always run, so that no collective sits in a branch. The idle one is empty.
        reducible = buckets + [
            exchange_rows.whole_unless(gather, own_rows, self._slots[i])
            for i, own_rows, gather in zip(self._tables, rows, gathers, strict=True)
            if self._route == "auto"
        ]
        outgoing = [wire.encode(tensor) for tensor, wire in zip(reducible, wires, strict=False)]
        summed = self._engine.allreduce(outgoing, f"{self._name}.sum") if outgoing else []
        reduced += 2 * sum(_bytes(tensor) for tensor in outgoing)
        gathered = if_dense = 0
        for i in self._scattered:
            (wire,) = exchange_wire.wires([gradients[i]], multiplier, weight, divisor, None)
            found[i] = self._engine.reduce_scatter(wire.encode(gradients[i]), f"{self._name}.{i}")
            reduced += self._slots[i].nbytes

        results = summed[: len(buckets)]
        indices = []
        for k, (i, gather) in enumerate(zip(self._tables, gathers, strict=True)):
            place, table = len(buckets) + k, self._slots[i]
            sent = counts[k] * tf.cast(gather, tf.int32)
            if self._rows_go_ahead:
                given = _times(rows[k], multiplier / divisor)
            else:
                own_indices, values = (part[: sent[self._engine.rank]] for part in rows[k])
                given = Rows(own_indices, wires[place].encode(values))
            total = exchange_rows.gather_and_sum(
                self._engine, f"{self._name}.{k}", given, sent, table
            )
            if self._rows_go_ahead:
                total = _times(total, tf.math.reciprocal_no_nan(weight))
            if self._route == "auto":
                total = _either(gather, total, summed[place])
            indices.append(total.indices)
            results.append(total.values)
            row_bytes = self._row_bytes(i)
            gathered += tf.cast(tf.reduce_sum(sent), tf.float64) * (row_bytes + INDEX_BYTES)
            if_dense += tf.cast(gather, tf.float64) * 2 * table.shape[0] * row_bytes

        ended = self._ended.assign(_time_after([*results, *found.values()]))
        moved = [reduced + gathered, gathered, if_dense]
        took = ended - ready - waited
        self._count(moved, [waited, took, took + ready - begun if self._waves else took], gathers)
        results = [wire.decode(result) for wire, result in zip(wires, results, strict=True)]
        found |= self._last.unpack(results[: len(buckets)])
        for i, *parts in zip(self._tables, indices, results[len(buckets) :], strict=True):
            slot = self._slots[i]
            found[i] = Rows(*parts) if slot.as_rows else exchange_rows.whole(Rows(*parts), slot)
        return [found[i] for i in range(len(self._slots))]

    def _read_totals(self) -> list[float]:
        return self._totals.numpy().tolist()

    def _send_waves(
        self, gradients: Sequence[Tensor], multiplier: Tensor, weight: Tensor, divisor: Tensor
    ) -> tuple[dict[int, Tensor], Tensor]:
        """Returns the averages that travel ahead, and their bytes. No wave waits for another."""
        found: dict[int, Tensor] = {}
        moved, total = 0, None
        for number, wave in enumerate(self._waves):
            name, buckets = f"{self._name}.wave{number}", wave.pack(gradients)
            bounds = self._peaks(buckets, multiplier)
            if total is None:
                with tf.control_dependencies(buckets):
                    (total,) = self._engine.allreduce([tf.identity(weight)], f"{name}.weight")
            if bounds is not None:
                (bounds,) = self._engine.allreduce([bounds], f"{name}.bounds")
            wires = exchange_wire.wires(buckets, multiplier, total[0], divisor, bounds)
            outgoing = [wire.encode(bucket) for wire, bucket in zip(wires, buckets, strict=True)]
            summed = zip(wires, self._engine.allreduce(outgoing, f"{name}.sum"), strict=True)
            found |= wave.unpack([wire.decode(bucket) for wire, bucket in summed])
            moved += 2 * sum(_bytes(tensor) for tensor in outgoing)
        return found, moved

    def _peaks(self, tensors: list[Tensor], multiplier: Tensor) -> Tensor | None:
        return exchange_wire.peaks(tensors, multiplier) if self._compressed else None

    def _share_header(
        self, weight: Tensor, own: list[Tensor], peaks: Tensor | None
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Returns the sum of `weight`, each of `own` by worker, and the sum of `peaks`."""
        engine = self._engine
        own_place = tf.one_hot(engine.rank, engine.size, dtype=tf.float64)
        parts = [weight, *(own_place * tf.cast(value, tf.float64) for value in own)]
        parts += [] if peaks is None else [peaks]
        (header,) = engine.allreduce([tf.concat(parts, 0)], f"{self._name}.header")
        weight, *by_worker = tf.split(header, [part.shape[0] for part in parts])
        return weight[0], by_worker[: len(own)], None if peaks is None else by_worker[-1]

    def _gathers(self, place: int, counts: Tensor) -> Tensor:
        if self._route == "gather":
            return tf.constant(True)
        return self._gathering_is_cheaper(place, tf.reduce_sum(tf.cast(counts, tf.int64)))

    def _count(self, moved: list[Any], seconds: list[Tensor], gathers: list[Tensor]) -> None:
        share = (self._engine.size - 1) / self._engine.size
        step = [1, *(count * share for count in moved), *seconds, *gathers]
        self._totals.assign_add(tf.stack([tf.cast(value, tf.float64) for value in step]))


def _either(gather: Tensor, gathered: Rows, reduced: Tensor) -> Rows:
    def every_row() -> Rows:
        return Rows(tf.range(tf.shape(reduced)[0]), tf.cast(reduced, gathered.values.dtype))

    return tf.cond(gather, lambda: gathered, every_row)


def _times(rows: Rows, factor: Tensor) -> Rows:
    return Rows(rows.indices, rows.values * tf.cast(factor, rows.values.dtype))


def _bytes(tensor: Tensor) -> Tensor:
    return tf.cast(tf.size(tensor, tf.int64), tf.float64) * tensor.dtype.size


def _time_after(tensors: Sequence[Tensor]) -> Tensor:
    with tf.control_dependencies(tensors):
        return tf.timestamp()
