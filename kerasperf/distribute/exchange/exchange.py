"""What an exchange of gradients does on any backend, and the rules that all of them follow."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kerasperf.distribute.engines.engine import Engine, Tensor

ROUTES = ("auto", "dense", "gather")
COMPRESSIONS = (None, "float16")

INDEX_BYTES = 4
# A compressed gradient is multiplied by a power of two, with an exponent in this range, that lifts
# the largest possible sum to half of float16's range. The other half is room for rounding.
LARGEST_SUM_LOG2 = 15
BOOST_LOG2_RANGE = (-120, 100)

_BYTES = ("bytes", "gathered_bytes", "gathered_bytes_if_dense")
TOTALS = ("exchanges", *_BYTES, "waiting_seconds", "transfer_seconds", "sending_seconds")
_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

Lookups = Callable[[], Mapping[int, int | None]]


@dataclasses.dataclass(frozen=True)
class Slot:
    """A gradient in the exchange, with its variable's name, shape and type.

    Attributes:
        sparse: Whether it began so.
        as_rows: Whether it may be given as `Rows`, and comes back so. On JAX it must be, with as
            many on every worker.
        scattered: Whether it has a row for each worker, which gets only that one back. It is
            dense, and never compressed.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    as_rows: bool = False
    scattered: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.size * self.item_bytes


class Exchange(abc.ABC):
    """Averages one list of gradients. All workers get it from `Engine.exchange`, alike."""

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
        # The places of the gradients that may travel as rows, and the slots of the others.
        self._tables = [i for i, slot in enumerate(slots) if slot.sparse and route != "dense"]
        self._scattered = [i for i, slot in enumerate(slots) if slot.scattered]
        apart = {*self._tables, *self._scattered}
        self._dense = {i: slot for i, slot in enumerate(slots) if i not in apart}

    @abc.abstractmethod
    def __call__(
        self,
        gradients: Sequence[Tensor],
        multiplier: Tensor,
        weight: Tensor,
        divisor: Tensor,
        lookups: Lookups = dict,
    ) -> list[Tensor]:
        """Returns Σ multiplier·gradient / (divisor · Σ weight), with both sums over the workers.

        The result is zero where Σ weight is. Every worker gets the same bits.

        Args:
            gradients: One for each slot.
            lookups: Maps a sparse slot's place to a number that its gradient's non-zero rows do
                not exceed on this worker, or to None. A backend whose shapes are static calls it
                in every step. The others count the rows.
        """

    @abc.abstractmethod
    def _read_totals(self) -> list[float]:
        """The `TOTALS`, then how often each table was gathered."""

    def report(self) -> dict[str, Any]:
        """What this worker's exchanges have cost so far, and the routes of sparse gradients.

        `bytes` is what a worker receives from a ring. Of those, `gathered_bytes` were rows, which
        the dense route would have sent as `gathered_bytes_if_dense`. `waiting_seconds` is spent
        until the slowest worker has its gradients, and `transfer_seconds` after that.
        `sending_seconds` adds to the latter the backward pass from the first wave on.
        """
        totals = self._read_totals()
        report: dict[str, Any] = dict(zip(TOTALS, totals, strict=False))
        report["exchanges"] = exchanges = int(report["exchanges"])
        gathered = dict(zip(self._tables, map(int, totals[len(TOTALS) :]), strict=True))
        report["routes"] = {
            slot.name: {"gather": gathered.get(i, 0), "dense": exchanges - gathered.get(i, 0)}
            for i, slot in enumerate(self._slots)
            if slot.sparse
        }
        return report

    def _row_bytes(self, place: int) -> int:
        """What one row of a table takes as it travels."""
        slot = self._slots[place]
        return math.prod(slot.shape[1:]) * (2 if self._compressed else slot.item_bytes)

    def _gathering_is_cheaper(self, place: int, gathered_rows: Tensor) -> Tensor:
        """Compares the bytes that a worker receives on each route.

        A ring moves each gathered row once, with its index, and each reduced row twice.
        """
        row_bytes, table_rows = self._row_bytes(place), self._slots[place].shape[0]
        return gathered_rows * (row_bytes + INDEX_BYTES) < 2 * table_rows * row_bytes
