"""What an update needs beyond `keras.ops`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from kerasperf.backend.interface.reductions import Reduction

Tensor: TypeAlias = Any  # the backend's own array, real or traced
Variable: TypeAlias = Any  # Keras's, or the backend's own
Action: TypeAlias = Callable[[], None]  # assigns to variables
# From a variable's state (itself, then its slots) and a gradient, the state after a step.
Rule: TypeAlias = Callable[[list[Tensor], Tensor], list[Tensor]]
# Joins the workers' rows. It is told how many those will be, or None for one row of each.
Gather: TypeAlias = Callable[[Tensor, Tensor | None], Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


class Rows(NamedTuple):
    """A table that is zero but for these rows. Where an index comes again, its row is zeros."""

    indices: Tensor
    values: Tensor


class Tensors(Protocol):
    """Attributes:
    WIDEST_FLOAT: The type in which to sum what must stay exact.
    """

    WIDEST_FLOAT: str

    # Tracing

    def is_tracing(self) -> bool:
        """Whether operations are being recorded for later, not run."""

    def is_compiling(self) -> bool:
        """Whether they go into one XLA program, which no collective can be a part of."""

    def in_trace(self, value: Tensor) -> Tensor:
        """`value` as a tensor of the running trace, if there is one."""

    def belongs_to(self, value: Any, other: Tensor) -> bool:
        """Whether `value` can be used where `other` can: it is of no trace within that one."""

    def detached(self, value: Tensor) -> Tensor:
        """`value` without its gradient, such that it outlasts the taking of gradients."""

    def untraced(self) -> AbstractContextManager[object]:
        """Within this, what needs no traced value is run at once."""

    def without_assigning(self) -> AbstractContextManager[object]:
        """What is assigned to Keras's variables within it is forgotten at its end."""

    def as_written(self, function: Function) -> Function:
        """Keeps the backend from rewriting the Python of `function` while it traces."""

    def traced(self, function: Function, *, xla: bool = False) -> Function:
        """`function` of tensors, traced once for each shape. With `xla` it has no collective."""

    def compiled_alike(self, function: Function) -> Function:
        """As `traced` with `xla`, for what must give every worker the same bits."""

    def outside(self, function: Callable[[Any], Any], arguments: Any, like: Any) -> Any:
        """`function(arguments)`, where it runs collectives. The result is shaped as `like`."""

    def on_host(
        self,
        function: Callable[[list[Tensor]], list[Tensor]],
        tensors: list[Tensor],
        like: list[Tensor],
    ) -> list[Tensor]:
        """`function(tensors)`, in Python each time that the step runs, and in the trace's order.

        No gradient passes through. On JAX it is called at once if none of `tensors` is traced,
        and only then may `like` have a size that is not known.
        """

    def spec(self, shape: tuple[int | None, ...], dtype: str) -> Any:
        """Serves as `like`, and takes no memory."""

    # Functions of a whole batch

    def reduction_of(
        self, function: Callable[[Any, Any], Tensor], y: Any, predicted: Any, *, trains: bool = True
    ) -> tuple[Reduction, Tensor | None]:
        """How `function(y, predicted)` makes one number of a batch, and a RATIO's divisor.

        If it `trains`, a divisor may not depend on `predicted`.
        """

    def of_joined_rows(
        self,
        function: Callable[[Any, Any], Tensor],
        predicted: Any,
        others: Any,
        gather: Gather,
        *,
        rank: Callable[[Tensor], Tensor],
        counts: bool,
    ) -> tuple[Tensor, Any]:
        """`function(predicted, others)` of all workers' rows, and its gradient by this one's.

        Where the workers' rows differ in shape they form no batch, and each takes its own.
        `rank` is given any tensor of the step, and returns this worker's number.
        """

    # Conditions

    def select(self, condition: Tensor, then: Action, otherwise: Action) -> None:
        """The variables end as one action leaves them. Both may be computed."""

    def branch(self, condition: Tensor, then: Action, foretold: Callable[[], bool]) -> None:
        """Runs `then`, which may hold collectives, only if `condition` is true.

        A backend that would have to wait for `condition` calls `foretold`, once a step.
        """

    def require(self, condition: Tensor, messages: Sequence[str], choice: Tensor) -> None:
        """Makes a traced step fail with `messages[choice]` unless `condition` is true."""

    # Variables

    def key_of(self, variable: Variable) -> int:
        """The same for a Keras variable and the backend's variable within it."""

    def value_of(self, variable: Variable) -> Tensor:
        """Its value now. On TensorFlow `ops.convert_to_tensor` gives the variable itself."""

    def has_value(self, variable: Variable) -> bool:
        """Whether it can be read now, outside any trace."""

    def is_frozen_in_trace(self, variable: Variable) -> bool:
        """Whether the running trace would keep its present value for good."""

    def written_among(self, variables: Sequence[Variable]) -> list[Variable]:
        """Those that the running step may have assigned to so far."""

    def vacant(self, shape: tuple[int, ...], dtype: str, name: str) -> Variable:
        """A Keras variable that takes no memory, and has a value only while it is `lent` one."""

    def lent(
        self, variables: Sequence[Variable], values: Sequence[Tensor]
    ) -> AbstractContextManager[None]:
        """Within this, these `vacant` variables work as any other. Not for use under XLA."""

    def same_bits(self, first: Tensor, second: Tensor) -> Tensor:
        """Where two 16-bit tensors are the same. XLA may drop the rounding before an `equal`."""

    def checksums(self, values: Sequence[Tensor]) -> Tensor:
        """A number for each that changes with any of its bits. It need not be ready yet."""

    def snapshot(self, value: Tensor) -> Tensor:
        """A copy that later steps leave alone, and that is read without a wait once they ran."""

    # Gradients

    def came_through_float16(self, loss: Tensor) -> bool | None:
        """Whether anything on the way to `loss` was float16, if the backend can tell."""

    def are_sparse(self, gradients: Sequence[Tensor], variables: Sequence[Variable]) -> list[bool]:
        """Whether each gradient comes from looking rows up, and from nothing else."""

    def rows_looked_up(self, variable: Variable) -> int | None:
        """At most how many rows of its sparse gradient are not zero, if that is known ahead."""

    def dense(self, gradient: Tensor, variable: Variable, dtype: str | None = None) -> Tensor:
        """The gradient with its variable's shape, repeated rows summed, in its type or `dtype`."""

    def squared_norm(self, gradient: Tensor, dtype: str | None = None) -> Tensor:
        """The sum of the squares of the dense gradient, as `dtype`."""

    # Kernels. Those that return a bool do nothing and return False where there is none.

    def fused_steps(self, optimizer: Any) -> AbstractContextManager[None]:
        """Within this, a stock optimizer may apply dense gradients once, with fused kernels."""

    def fused_adam(
        self, optimizer: Any, gradient: Tensor, variable: Variable, rate: Tensor
    ) -> bool:
        """One dense step of an optimizer with the slots and settings of Keras's Adam."""

    def fused_momentum(
        self, variable: Variable, slot: Variable, direction: Tensor, rate: Tensor, momentum: float
    ) -> bool:
        """One dense step of momentum SGD."""

    def update_rows(
        self, optimizer: Any, state: Sequence[Variable], gradient: Tensor, rule: Rule
    ) -> bool:
        """Applies `rule` to the rows of `state` that the gradient names, if it names any."""
