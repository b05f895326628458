"""Averages gradients over the workers, on JAX.

Each worker weights and packs its gradients in its own step. Programs over the mesh then sum a
small header, the buckets, and each sparse gradient by its route. The step divides and unpacks.
The hosts agree on the routes, so nothing here waits for the device but a thread that times it.
"""

import concurrent.futures
import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kerasperf.backend.interface.tensors import Rows
from kerasperf.backend.jax.staging import outside
from kerasperf.distribute.engines.engine import Engine, Tensor
from kerasperf.distribute.engines.jax.mesh import Program, WorkerMesh
from kerasperf.distribute.exchange.buckets import fill_buckets
from kerasperf.distribute.exchange.exchange import INDEX_BYTES, TOTALS, Exchange, Lookups, Slot
from kerasperf.distribute.exchange.jax import programs
from kerasperf.runtime.errors import JobError


class _Packed(NamedTuple):
    """The weighted gradients of one worker, or their sums. See `programs` for the header."""

    header: jax.Array
    buckets: list[jax.Array]
    tables: list[jax.Array]
    rows: list[Rows]
    scattered: list[jax.Array]


class MeshExchange(Exchange):
    """The exchange of the `jax` engine. It takes arrays, or the tracers of a staged step."""

    def __init__(
        self,
        engine: Engine,
        mesh: WorkerMesh,
        name: str,
        slots: Sequence[Slot],
        route: str = "auto",
        compression: str | None = None,
    ) -> None:
        super().__init__(engine, name, slots, route, compression)
        self._as_rows = [i for i in self._tables if slots[i].as_rows]
        self._whole = [i for i in self._tables if not slots[i].as_rows]
        self._tables = self._whole + self._as_rows
        # With compression a bucket has one scale, which suits only tensors of like magnitude.
        are_large = jax.default_backend() == "cpu" and not self._compressed
        self._mesh, self._members = mesh, fill_buckets(self._dense, are_large=are_large)
        self._pack, self._unpack = jax.jit(self._weigh_and_pack), jax.jit(self._divide_and_unpack)
        self._sum_header = mesh.program(programs.sum_header)
        indices = [self._index(number) for number in range(len(self._members))]
        self._sum_buckets = mesh.program(functools.partial(programs.sum_dense, indices))
        self._sum_scattered = mesh.program(programs.sum_scattered)
        self._sum_table = functools.cache(self._table_program)
        first = len(self._members) + len(self._whole)
        self._join_rows = [
            mesh.program(functools.partial(programs.join_rows, self._index(number)))
            for number, _ in enumerate(self._as_rows, first)
        ]
        self._timer = concurrent.futures.ThreadPoolExecutor(1, "kp-exchange")
        self._totals = [0.0] * (len(TOTALS) + len(self._tables))  # the timer's own
        self._fault: str | None = None

    def __call__(
        self,
        gradients: Sequence[Tensor],
        multiplier: Tensor,
        weight: Tensor,
        divisor: Tensor,
        lookups: Lookups = dict,
    ) -> list[Tensor]:
        packed = self._pack(list(gradients), multiplier, weight)
        like = packed._replace(
            rows=jax.tree.map(self._of_all_workers, packed.rows),
            scattered=[jax.ShapeDtypeStruct(m.shape[1:], m.dtype) for m in packed.scattered],
        )
        summed = outside(functools.partial(self._sum, lookups), packed, like)
        return self._unpack(summed, divisor)

    def _of_all_workers(self, own: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self._engine.size * len(own), *own.shape[1:]), own.dtype)

    def _read_totals(self) -> list[float]:
        totals = self._timer.submit(lambda: list(self._totals)).result()
        self._raise_fault()
        return totals

    def _weigh_and_pack(
        self, gradients: list[Tensor], multiplier: jax.Array, weight: jax.Array
    ) -> _Packed:
        def weighted(place: int) -> jax.Array:
            own = gradients[place].values if place in self._as_rows else gradients[place]
            # In 16 bits, the product could overflow where the average does not.
            dtype = jnp.promote_types(own.dtype, jnp.float32)
            return own.astype(dtype).reshape(-1) * multiplier.astype(dtype)

        buckets = [jnp.concatenate(list(map(weighted, members))) for members in self._members]
        tables = [weighted(i).reshape(self._as_matrix(i)) for i in self._whole]
        rows = [
            Rows(gradients[i].indices, weighted(i).reshape(-1, self._as_matrix(i)[1]))
            for i in self._as_rows
        ]
        sent = [*buckets, *tables, *(own.values for own in rows)]
        peaks = [jnp.max(jnp.abs(tensor), initial=0) for tensor in sent if self._compressed]
        header = jnp.stack([value.astype(float).reshape(()) for value in [weight, *peaks]])
        scattered = [weighted(i).reshape(self._slots[i].shape) for i in self._scattered]
        return _Packed(header, buckets, tables, rows, scattered)

    def _divide_and_unpack(self, summed: _Packed, divisor: jax.Array) -> list[Tensor]:
        weight = summed.header[0]
        factor = jnp.where(weight == 0, 0, 1 / (weight * divisor.astype(weight.dtype)))
        rows = dict(zip(self._as_rows, summed.rows, strict=True))
        found = dict(zip(self._whole, summed.tables, strict=True))
        found.update(zip(self._scattered, summed.scattered, strict=True))
        for members, bucket in zip(self._members, summed.buckets, strict=True):
            pieces = jax.lax.split(bucket, [self._slots[place].size for place in members])
            found.update(zip(members, pieces, strict=True))

        def average(place: int, slot: Slot) -> Tensor:
            total = rows[place].values if slot.as_rows else found[place]
            total = (total * factor.astype(total.dtype)).astype(slot.dtype)
            if slot.as_rows:
                return Rows(rows[place].indices, total.reshape(-1, *slot.shape[1:]))
            return total if slot.scattered else total.reshape(slot.shape)

        return list(itertools.starmap(average, enumerate(self._slots)))

    def _sum(self, lookups: Lookups, own: _Packed) -> _Packed:
        """Runs on the host in every step."""
        self._raise_fault()
        name, run = self._name, self._mesh.run
        header, token = run(f"{name}.header", self._sum_header, own.header)
        all_came = self._timer.submit(_times_when_ready, own.header, token)
        reduced = sum(map(self._wire_bytes, own.buckets))
        gathered = if_dense = 0
        buckets: list[jax.Array] = []
        tables, too_many = [], {}
        if own.buckets:
            buckets, token = run(f"{name}.sum", self._sum_buckets, header, own.buckets)
        scattered: list[jax.Array] = []
        if own.scattered:
            scattered, token = run(f"{name}.scatter", self._sum_scattered, own.scattered)

        capacities = self._agree_on_capacities(lookups)
        for k, (table, capacity) in enumerate(zip(own.tables, capacities, strict=True)):
            dense_bytes, program = self._wire_bytes(table), self._sum_table(k, capacity)
            if capacity is None:
                (total,), token = run(f"{name}.{k}", program, header, [table])
                reduced += dense_bytes
            else:
                (total, too_many[k]), token = run(f"{name}.{k}.rows", program, header, table)
                row_bytes = dense_bytes // len(total) + INDEX_BYTES
                gathered += self._engine.size * capacity * row_bytes
                if_dense += 2 * dense_bytes
            tables.append(total)
        rows = []
        for place, program, part in zip(self._as_rows, self._join_rows, own.rows, strict=True):
            joined, token = run(f"{name}.{place}.joined", program, (header, part))
            rows.append(joined)
            gathered += len(joined.indices) * (self._row_bytes(place) + INDEX_BYTES)
            if_dense += 2 * self._slots[place].shape[0] * self._row_bytes(place)
        once = sum(map(self._wire_bytes, own.scattered))
        moved = [2 * reduced + once + gathered, gathered, if_dense]
        self._timer.submit(self._count, all_came, token, moved, too_many)
        return _Packed(header, buckets, tables, rows, scattered)

    def _agree_on_capacities(self, lookups: Lookups) -> list[int | None]:
        """How many rows of each table every worker sends, or None where it travels dense."""
        if not self._whole:
            return []
        known = lookups()
        own = [self._slots[i].shape[0] if known.get(i) is None else known[i] for i in self._whole]
        bounds = self._engine.gather_objects([int(n or 0) for n in own], f"{self._name}.rows")
        capacities: list[int | None] = []
        for place, needs in zip(self._whole, zip(*bounds, strict=True), strict=True):
            # Each capacity is a program to compile, so there are few.
            rows = min(1 << (max(1, *needs) - 1).bit_length(), self._slots[place].shape[0])
            gathers = self._route == "gather" or self._gathering_is_cheaper(
                place, rows * self._engine.size
            )
            capacities.append(rows if gathers and self._slots[place].size else None)
        return capacities

    def _table_program(self, number: int, capacity: int | None) -> Program:
        index = self._index(len(self._members) + number)
        if capacity is None:
            return self._mesh.program(functools.partial(programs.sum_dense, [index]))
        return self._mesh.program(functools.partial(programs.sum_rows, index, capacity))

    def _count(
        self,
        all_came: concurrent.futures.Future[list[float]],
        token: jax.Array,
        moved: list[int],
        too_many: dict[int, jax.Array],
    ) -> None:
        (ready, came), (ended,) = all_came.result(), _times_when_ready(token)
        share = (self._engine.size - 1) / self._engine.size
        gathers = [k in too_many or k >= len(self._whole) for k in range(len(self._tables))]
        took = ended - came
        step = [1, *(count * share for count in moved), came - ready, took, took, *gathers]
        self._totals = [total + value for total, value in zip(self._totals, step, strict=True)]
        for k, flag in too_many.items():
            if flag.item():
                self._fault = (
                    f"The gradient of `{self._slots[self._tables[k]].name}` has more rows that are "
                    'not zero than the step looked up. Compile with sparse="dense".'
                )

    def _raise_fault(self) -> None:
        if self._fault:
            raise JobError(self._fault)

    def _index(self, number: int) -> int | None:
        """Where the header has the bound of a bucket, or of a table after those."""
        return 1 + number if self._compressed else None

    def _as_matrix(self, place: int) -> tuple[int, int]:
        shape = self._slots[place].shape
        return shape[0], math.prod(shape[1:])

    def _wire_bytes(self, tensor: jax.Array) -> int:
        return tensor.size * (2 if self._compressed else tensor.dtype.itemsize)


def _times_when_ready(*arrays: jax.Array) -> list[float]:
    times = []
    for array in arrays:
        array.block_until_ready()
        times.append(time.perf_counter())
    return times
