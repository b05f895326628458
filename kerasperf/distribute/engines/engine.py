"""What kerasperf needs from a collective library. A new engine implements `JobEngine`."""

import abc
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kerasperf.runtime.errors import JobError

if TYPE_CHECKING:
    import numpy as np

    from kerasperf.distribute.exchange.exchange import Exchange, Slot

Tensor = Any


class DifferentCallsError(JobError):
    """The workers' devices were given calls that do not belong together."""


class Engine(abc.ABC):
    """Collectives among the workers of one job.

    Calls with one name never overlap; calls with different names may.

    On TensorFlow, each works eagerly and inside a `tf.function`, but not under XLA. Calls are
    matched across workers by `name` alone, never by the order of tracing, because one worker may
    retrace when the others do not.

    On JAX, they take no tracers. Calls on JAX arrays return before their results are ready, and all
    workers must make them in one order. Other values stay on the host, and are matched by `name`.
    """

    name: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    scatters = False  # whether its exchange takes a `Slot` that is `scattered`

    @abc.abstractmethod
    def allreduce(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        """Sums each float16, float32, float64 or int64 tensor over the workers.

        Every worker gets the same bits. Shapes agree among the workers, and may change from one
        call to the next.
        """

    @abc.abstractmethod
    def allgather(self, tensor: Tensor, name: str) -> Tensor:
        """Joins the workers' tensors along axis 0, in rank order. Their lengths may differ."""

    @abc.abstractmethod
    def alltoall(self, matrix: Tensor, name: str) -> Tensor:
        """Sends row r of a floating-point matrix to rank r. Returns the rows that came, by rank."""

    @abc.abstractmethod
    def broadcast(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        """Returns rank 0's tensors, bit for bit, whatever their numeric or boolean type."""

    @abc.abstractmethod
    def exchange(
        self,
        name: str,
        slots: Sequence["Slot"],
        route: str = "auto",
        compression: str | None = None,
        *,
        in_waves: bool = True,
    ) -> "Exchange":
        """Returns what averages these gradients. Making it is not collective.

        Without `in_waves`, the gradients are known to be ready all at once, as XLA gives them.
        """

    @abc.abstractmethod
    def poll(self, question: str, own: int) -> list[int]:
        """Every worker's answer, in rank order. Eager only, and cheap enough for each step."""

    def gather_objects(self, value: Any, name: str) -> list[Any]:
        """Returns every worker's JSON-compatible `value`, in rank order. Eager only."""
        import numpy as np

        line = np.frombuffer(json.dumps(value).encode() + b"\n", np.uint8).astype(np.int32)
        lines = np.asarray(self.allgather(line, name)).astype(np.uint8).tobytes()
        return [json.loads(text) for text in lines.splitlines()]


class JobEngine(Engine):
    """An engine that joins several processes, with what the watchdog needs of it."""

    @abc.abstractmethod
    def progress(self) -> tuple[int, list[str]]:
        """How many calls this worker has begun, and the names of those that it waits in."""

    @abc.abstractmethod
    def pulse(self, row: Sequence[int]) -> list[list[int]]:
        """Returns every worker's `row`. It is no call, and safe beside calls on other threads.

        Raises:
            DifferentCallsError: On all workers at once.
        """

    @abc.abstractmethod
    def sum_beside(self, words: "np.ndarray") -> "np.ndarray":
        """Sums an int64 vector over the workers, on the thread that calls `pulse`, and as that."""

    @abc.abstractmethod
    def has_caused(self, error: BaseException) -> bool:
        """Whether `error` may come from a call that failed."""

    @abc.abstractmethod
    def finish_calls(self) -> None:
        """Waits for the calls that returned before they had ended."""

    @abc.abstractmethod
    def part(self) -> None:
        """All workers call this after their last pulse, unless one has died."""
