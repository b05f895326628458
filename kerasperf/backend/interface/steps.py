"""How a model's steps are built, compiled and called."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from kerasperf.backend.interface.tensors import Tensor, Variable

if TYPE_CHECKING:
    import keras

Phase: TypeAlias = Literal["train", "test"]
Batch: TypeAlias = Any
Logs: TypeAlias = dict[str, Any]
Shapes: TypeAlias = list[list[int | None] | None]  # of a batch's tensors; None is unknown
Step: TypeAlias = Callable[..., Any]  # a `train_step` or `test_step`, as the backend calls it
# wrapper(run, *arguments) calls run(*arguments), and returns its result or a replacement.
Wrapper: TypeAlias = Callable[..., Any]
StepWrapper: TypeAlias = Callable[[Callable[[Batch], Logs], Batch], Logs]
Hook: TypeAlias = Callable[[Callable[[Iterator[Batch]], Logs], Iterator[Batch]], Logs]

_FILLER = "kerasperf_filler"
_TURNS = "kerasperf_turns"


def filler(batch: Batch) -> Batch:
    """Marks a batch that counts for nothing. A worker that has none steps on it with the others."""
    return {_FILLER: batch}


def is_filler(batch: Batch) -> bool:
    return isinstance(batch, dict) and _FILLER in batch


def without_mark(batch: Batch) -> Batch:
    return batch[_FILLER] if is_filler(batch) else batch


def in_turns(batches: dict[int, Batch]) -> Batch:
    """One step's batches for a process's virtual workers, by their places. Some may have none."""
    return batches[0] if list(batches) == [0] else {_TURNS: batches}


def turns_of(batch: Batch) -> dict[int, Batch]:
    """Undoes `in_turns`. Any other batch is the first worker's."""
    if is_filler(batch):
        return {0: filler(without_mark(next(iter(turns_of(without_mark(batch)).values()))))}
    return batch[_TURNS] if isinstance(batch, dict) and _TURNS in batch else {0: batch}


def rows_in(batch: Batch) -> int:
    """How many count. It runs in every step, so it looks no further than the first tensor."""
    if is_filler(batch):
        return 0
    if isinstance(batch, dict) and _TURNS in batch:
        return sum(map(rows_in, batch[_TURNS].values()))
    while isinstance(batch, tuple | list | dict):
        members = batch.values() if isinstance(batch, dict) else batch
        batch = next((member for member in members if member is not None), None)
    return next(iter(getattr(batch, "shape", ())), 1)


def nested(function: Callable[..., Any], wrappers: Iterable[Wrapper]) -> Callable[..., Any]:
    """`function` within the first wrapper, that within the second, and so on."""
    for wrapper in wrappers:
        function = functools.partial(wrapper, function)
    return function


class Hooked:
    """A `train_function` or `test_function` that takes an iterator, within its hooks."""

    def __init__(self, model: "keras.Model", function: Callable[..., Any]) -> None:
        self.model, self.function = model, function
        self.hooks: dict[Hashable, Hook] = {}

    def __call__(self, *arguments: Any) -> Any:
        return nested(self._run, self.hooks.values())(*arguments)

    def within(self, key: Hashable) -> Callable[[Iterator[Batch]], Logs]:
        """The `run` of that hook, with the hooks as they are now."""
        return nested(self._run, list(self.hooks.values())[: list(self.hooks).index(key)])

    def _run(self, iterator: Iterator[Batch]) -> Logs:
        return self.function(iterator)

    def read(self, variables: Sequence[Variable]) -> list[Tensor] | None:
        """Their values, if a call is running that holds them in the variables' place."""
        return None

    def write(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> bool:
        """Replaces their values, if a call is running that holds them in the variables' place."""
        return False


class Steps(Protocol):
    """Attributes:
    ASSIGNS_IN_PLACE: Whether a step assigns to the variables. If not, it takes their values and
        returns new ones, and an optimizer sees no variables but those that it updates.
    CUTS_AT_COLLECTIVES: Whether `tensors.traced` gives XLA all that lies between collectives.
    SYNCHRONIZES_NORMS: Whether Keras itself takes `BatchNormalization(synchronized=True)`.
    """

    ASSIGNS_IN_PLACE: bool
    CUTS_AT_COLLECTIVES: bool
    SYNCHRONIZES_NORMS: bool

    def hooked(self, model: "keras.Model", function: Callable[..., Any]) -> Hooked:
        """`function` with no hooks yet."""

    def wrapped(self, model: "keras.Model", step: Step, wrappers: Sequence[StepWrapper]) -> Step:
        """`step` within wrappers, which read and assign the model's variables as they stand."""

    def finding_sparse(self, step: Step) -> Step:
        """`step`, such that `tensors.are_sparse` works within it."""

    def is_rehearsing(self) -> bool:
        """Whether the step is traced only to learn which gradients are sparse."""

    def traced_apart(self, key: Hashable) -> AbstractContextManager[object]:
        """Within this, a step's own compiled functions reuse no trace from under another `key`."""

    def differentiated_loss(self, model: "keras.Model", batch: Batch) -> Tensor:
        """What the model's own `train_step` takes the gradient of. It may raise anything."""

    def eagerly(self) -> AbstractContextManager[object]:
        """Within this, a model's own compiled functions reuse no trace, if that can be had."""

    def step_eagerly(self, model: "keras.Model", batch: Batch) -> Logs:
        """Runs the model's own `train_step` op by op, without the adapter's wrappers."""

    def gradients_eagerly(
        self, model: "keras.Model", batch: Batch, scale_loss: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """The two passes of Keras's `train_step`, op by op, for each of the trainable weights."""

    def tapped(self, value: Tensor, see: Callable[[Tensor], None]) -> Tensor:
        """`value` again. Within either of the two above, its gradient is shown to `see`."""

    def draw_apart(self, rank: int) -> None:
        """Mixes `rank` into the global seed of the random ops in the step that is being traced."""

    def stateful_draw(self) -> str | None:
        """A random op in the running trace that keeps a state of its own, if there is one."""

    def cut(self, step: Step) -> Step:
        """`step`, compiled on either side of its collectives."""

    def strategy_replicas(self) -> int | None:
        """How many copies of the step a `tf.distribute` strategy runs, if there is one."""

    def sync(self, model: "keras.Model") -> None:
        """Makes the variables current. The next step takes up what is then assigned to them."""

    def take(self, model: "keras.Model", iterator: Iterator[Batch]) -> list[Batch]:
        """Reads ahead the batches of one call, from the iterator that a hook was given."""

    def feed(self, model: "keras.Model", batches: Sequence[Batch]) -> Iterator[Batch]:
        """The iterator for one call on these batches: at most `steps_per_execution`."""

    def train(self, model: "keras.Model", batches: Sequence[Batch]) -> Logs:
        """One call of `train_function`, with its hooks, between or outside the calls of `fit`."""

    def run_for_any_shape(
        self, model: "keras.Model", phase: Phase, specs: Any, batch: Batch
    ) -> Logs | None:
        """One step, by the graph for all batches of these `specs`, or of any number of rows.

        Which graph Keras picks depends on the batches that came before. None, with no step taken,
        where that makes no difference.
        """

    def traced_shapes(self, model: "keras.Model") -> list[Shapes]:
        """Those of the batch in each graph of the step, if it matters which graphs there are.

        A graph that knows a size may round differently from one that serves several.
        """

    def trace_again(self, model: "keras.Model", traced: Sequence[Shapes], batch: Batch) -> None:
        """Makes the graphs that `traced_shapes` listed. `batch` is any of the training data."""

    def says_no_data(self, error: ValueError) -> bool:
        """Whether this is how `evaluate` refuses to begin on data that has no batch."""
