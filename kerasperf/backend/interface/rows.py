"""A table's gradient as its rows, at a cost that follows their number and not the table's size."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import keras

from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Rows, Tensor, Variable


class Touched(Protocol):
    """Remembers which rows of a table of sums are not zero. `step` counts the micro-batches."""

    def note(self, indices: Tensor, step: Tensor, is_first: Tensor) -> None:
        """These have been added to, in the window's first micro-batch or a later one."""

    def indices(self, step: Tensor, sums: list[Variable]) -> Tensor:
        """Each once. If it has missed a step, as after a load, it reads them from the `sums`.

        Only if `NUMBER_MAY_VARY`.
        """

    def take(self) -> Tensor | None:
        """Otherwise, on the host: those of the full window, or None if it has missed a step."""

    def catch_up(self, step: int, micro_step: int) -> None:
        """Is told the state's counts, which may have been assigned to."""

    def forget(self) -> None:
        """The sums have been assigned to."""


class RowOperations(Protocol):
    """Attributes:
    NUMBER_MAY_VARY: Whether a step may find out as it runs how many rows there are. If not, the
        host settles that with `restaged`, to join those of workers or micro-batches.
    """

    NUMBER_MAY_VARY: bool

    def of(self, gradient: Tensor, variable: Variable) -> Rows:
        """Of a gradient that `tensors.are_sparse`."""

    def read(self, variable: Variable, indices: Tensor) -> Tensor: ...

    def add(self, variable: Variable, rows: Rows) -> None: ...

    def clear(self, variable: Variable, indices: Tensor) -> None:
        """Sets those rows to zero."""

    def touched(self, micro_batches: int) -> Touched:
        """A new one, for windows of that many."""

    def looking_up(self, model: keras.Model, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        """Wraps a step, so that Keras's `Embedding` does not copy its table to read it."""

    # Only unless `NUMBER_MAY_VARY`.

    def is_watched(self) -> bool:
        """Whether this is within a step of `steps.finding_sparse`."""

    def whole(self, rows: Rows, variable: Variable) -> Tensor: ...

    def distinct(self, indices: Tensor, count: int, variable: Variable) -> Tensor:
        """Each once, filled up to `count` with one that reads as zeros and is never written."""

    def restaged(
        self,
        action: Callable[[Any, Any], None],
        choose: Callable[[Any], tuple[Hashable, Any]],
        tensors: Any,
        variables: Sequence[Variable],
    ) -> None:
        """Runs `action(*choose(tensors))`, with `choose` on the host in every step."""
