"""What a memory plan needs: how much a step would take, and how to make it recompute."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from kerasperf.backend.dataflow import Dataflow
from kerasperf.backend.interface.steps import Batch, Step

if TYPE_CHECKING:
    import keras

Sizes: TypeAlias = tuple[tuple[int, ...], ...]  # the shape of each of a batch's tensors


class Need(NamedTuple):
    """What a step takes on one batch, beyond the variables.

    Attributes:
        flow: Its trace.
        bytes: Estimates the peak. It may compile the step.
        overhead: What the backend will take for the step's code, whatever the batch.
    """

    flow: Dataflow
    bytes: Callable[[], int]
    overhead: int = 0


class Memory(Protocol):
    def gpu_bytes(self) -> tuple[int, int] | None:
        """What is in use on this worker's GPU, and the most that can be, if that is known."""

    def pooled_host_bytes(self) -> int:
        """What the backend has freed, but keeps for its next tensors."""

    def sizes_of(self, batch: Batch) -> Sizes:
        """It runs in every step."""

    def need_of(self, model: "keras.Model", batch: Batch, rows: int | None = None) -> Need | None:
        """Traces the step as a call on `batch` would, and does not run it. It is for a hook.

        Args:
            rows: Replaces the batch's number of rows.

        Returns:
            None if the model's `train_function` holds no traced step.
        """

    def recomputing(
        self, step: Step, rewrite: Callable[[Dataflow], Dataflow], sizes: Sizes, *, xla: bool
    ) -> Step:
        """`step`, with the second runs that `rewrite` adds to its trace.

        Args:
            sizes: Stand in for those that a trace leaves open.
            xla: Whether XLA will compile it.
        """
