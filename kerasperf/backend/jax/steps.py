"""`interface.steps.Steps`, for JAX, where a step takes the state and returns the next.

During an epoch Keras empties the variables, and each step is given the buffers of the last to write
over. Wrappers and hooks are spared all that: they see variables and batches, as on TensorFlow.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import keras

from kerasperf.backend import internals
from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.backend.interface.steps import (
    Batch,
    Hooked,
    Logs,
    Phase,
    Shapes,
    Step,
    StepWrapper,
    nested,
)
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.jax import rows, staging
from kerasperf.backend.jax.sparse import (
    finding_sparse as finding_sparse,
    is_rehearsing as is_rehearsing,
)
from kerasperf.runtime.errors import InputError

if not hasattr(keras.Model, "state_sync"):
    raise InputError(
        f"On JAX, kerasperf needs Keras 3.16 or later, and this is {keras.__version__}. Run: "
        "pip install --upgrade keras"
    )

ASSIGNS_IN_PLACE = False
CUTS_AT_COLLECTIVES = True
SYNCHRONIZES_NORMS = False
State = tuple[list[Tensor], ...]
_trace_key = jax.make_user_context(default_value=None)


def _variables_of(model: keras.Model, *, trains: bool) -> tuple[list[Variable], ...]:
    """As Keras lays a step's state out."""
    own = model.trainable_variables, model.non_trainable_variables
    return *own, *([model.optimizer.variables] if trains else []), model.metrics_variables


def state_of(model: keras.Model) -> State:
    """What the next training step would be given."""
    return tuple(map(Adapter.of(model).read, _variables_of(model, trains=True)))


def _trains(state: State) -> bool:
    return len(state) == 4


def _pairs(variables: Sequence[Sequence[Variable]], state: State) -> list[tuple[Variable, Tensor]]:
    parts = zip(variables, state, strict=True)
    return [pair for part, values in parts for pair in zip(part, values, strict=True)]


def _values_of(variables: Sequence[Sequence[Variable]]) -> State:
    return tuple([variable.value for variable in part] for part in variables)


def _donatable(variables: Sequence[Sequence[Variable]]) -> State:
    """`a.assign(b)` leaves two variables with one buffer."""
    seen: set[int] = set()

    def own(value: Tensor) -> Tensor:
        is_shared = id(value) in seen
        seen.add(id(value))
        return jnp.copy(value) if is_shared else value

    return jax.tree.map(own, _values_of(variables))


class _Part(collections.UserList[Tensor]):
    """A part of the state, for Keras to keep. In a list, it would search each array for layers."""


jax.tree_util.register_pytree_node(_Part, lambda part: (part.data, None), lambda _, xs: _Part(xs))


class _Hooked(Hooked):
    """Holds the state while its hooks run."""

    def __init__(self, model: keras.Model, function: Callable[..., Any]) -> None:
        super().__init__(model, function)
        self._state: State | None = None
        self._is_in_variables = False
        self._places: dict[int, tuple[int, int]] = {}
        self._sizes: list[int] = []  # of the state's parts, when those places were found

    def __call__(self, state: State, iterator: Iterator[Batch]) -> tuple[Logs, tuple[Any, ...]]:
        self._state = tuple(part.data if isinstance(part, _Part) else part for part in state)
        self._is_in_variables = False
        try:
            # A callback's `self.model` calls this method, and Keras's knows only the last state.
            with replaced(self.model, state_sync=self._sync):
                logs = nested(self._run, self.hooks.values())(iterator)
            return logs, tuple(map(_Part, self._latest()))
        except BaseException:
            # On its way out Keras would put back buffers that the step has used up.
            self._state = self._latest()
            self.model.state_sync()
            self._sync()
            raise
        finally:
            self._state = None

    def read(self, variables: Sequence[Variable]) -> list[Tensor] | None:
        if self._state is None or self._is_in_variables:
            return None
        places = self._places_of(variables, self._state)
        return [
            variable.value if place is None else self._state[place[0]][place[1]]
            for variable, place in zip(variables, places, strict=True)
        ]

    def write(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> bool:
        if self._state is None or self._is_in_variables:
            return False
        self._state = tuple(map(list, self._state))
        for place, value in zip(self._places_of(variables, self._state), values, strict=True):
            assert place is not None
            self._state[place[0]][place[1]] = value
        return True

    def _places_of(
        self, variables: Sequence[Variable], state: State
    ) -> list[tuple[int, int] | None]:
        if self._sizes != (sizes := list(map(len, state))):
            parts = enumerate(_variables_of(self.model, trains=_trains(state)))
            self._places = {id(v): (p, i) for p, part in parts for i, v in enumerate(part)}
            self._sizes = sizes
        return [self._places.get(id(variable)) for variable in variables]

    def _run(self, iterator: Iterator[Batch]) -> Logs:
        self._state = self._latest()
        logs, self._state = self.function(self._state, iterator)
        return logs

    def _latest(self) -> State:
        assert self._state is not None
        if not self._is_in_variables:
            return self._state
        self._is_in_variables = False
        return _donatable(_variables_of(self.model, trains=_trains(self._state)))

    def _sync(self) -> None:
        assert self._state is not None
        if not self._is_in_variables:
            variables = _variables_of(self.model, trains=_trains(self._state))
            for variable, value in _pairs(variables, self._state):
                variable.assign(value)
            self._is_in_variables = True


def hooked(model: keras.Model, function: Callable[..., Any]) -> Hooked:
    return _Hooked(model, function)


def wrapped(model: keras.Model, step: Step, wrappers: Sequence[StepWrapper]) -> Step:
    def whole(state: State, data: Batch) -> tuple[Logs, State]:
        variables = _variables_of(model, trains=_trains(state))

        scope = keras.StatelessScope(_pairs(variables, state))

        def run(batch: Batch) -> Logs:
            given = _values_of(variables)
            before = _pairs(variables, given)  # a step may change its lists in place
            # A trainable weight that is read past `jax.grad` would get no gradient from that.
            readable = [(v, None) for v in variables[0]] + before[len(variables[0]) :]
            with _outside_of(scope), internals.holding(readable, _refuse_reading):
                logs, returned = step(given, batch)
                assigned = {id(v): v.value for v, _ in readable if not internals.is_empty(v)}
            for (variable, old), (_, new) in zip(before, _pairs(variables, returned), strict=True):
                if (latest := assigned.get(id(variable), old) if new is old else new) is not old:
                    variable.assign(latest)
            return logs

        with scope:
            return nested(run, wrappers)(data), _values_of(variables)

    return whole


@contextlib.contextmanager
def _outside_of(scope: keras.StatelessScope) -> Iterator[None]:
    """The model's own step runs in no scope, as under stock Keras."""
    scope.__exit__()
    try:
        yield
    finally:
        scope.__enter__()


def _refuse_reading(*_: object, **__: object) -> NoReturn:
    raise InputError(
        "The step reads a trainable weight from its variable, where JAX takes no gradient of it. "
        "Use the values in the step's state, with stateless_call and stateless_compute_loss."
    )


def traced_apart(key: Hashable) -> contextlib.AbstractContextManager[object]:
    return _trace_key(key)


def differentiated_loss(model: keras.Model, batch: Batch) -> Tensor:
    """Nothing sees what `jax.grad` is given, so this is the sum of what the step logs as losses."""
    noted: dict[str, Tensor] = {}

    def note(name: str, values: Tensor, sample_weight: Tensor = None) -> None:
        noted[name] = jnp.asarray(values)

    with contextlib.ExitStack() as stack:
        for metric in model.metrics:
            update = functools.partial(note, metric.name) if "loss" in metric.name else _ignore
            stack.enter_context(replaced(metric, update_state=update, result=lambda: 0.0))
        logs, _ = model.train_step(_values_of(_variables_of(model, trains=True)), batch)
    losses = list((noted or {k: v for k, v in logs.items() if "loss" in k}).values())
    return jnp.reshape(sum(losses[1:], losses[0]), ())


def _ignore(*_: object, **__: object) -> None:
    pass


def eagerly() -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()  # `jax.disable_jit` would unroll every recurrent layer


def step_eagerly(model: keras.Model, batch: Batch) -> Logs:
    return model.train_step(_values_of(_variables_of(model, trains=True)), batch)[0]


def gradients_eagerly(
    model: keras.Model, batch: Batch, scale_loss: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    trained, *others = _values_of(_variables_of(model, trains=False))
    data = keras.utils.unpack_x_y_sample_weight(batch)

    def loss_of(values: list[Tensor]) -> Tensor:
        return scale_loss(model.compute_loss_and_updates(values, *others, *data, training=True)[0])

    with replaced(model, optimizer=None):  # which would scale the loss too
        return jax.grad(loss_of)(trained)


def tapped(value: Tensor, see: Callable[[Tensor], None]) -> Tensor:
    def backward(_: None, gradient: Tensor) -> tuple[Tensor]:
        see(gradient)
        return (gradient,)

    if not staging.is_traced(value):
        return value
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), backward)
    return same(value)


def draw_apart(rank: int) -> None:
    """JAX has no global seed."""


def stateful_draw() -> str | None:
    return None


def cut(step: Step) -> Step:
    return staging.staged(step, donates_first=True, rewrite=rows.without_tables)


def strategy_replicas() -> int | None:
    return None


def sync(model: keras.Model) -> None:
    model.state_sync()


def take(model: keras.Model, iterator: Iterator[Batch]) -> list[Batch]:
    element = next(iterator, None)
    if element is None or model.steps_per_execution == 1:
        return [] if element is None else [element]
    if internals.is_unstacked(element):
        return list(element)
    count = len(jax.tree.leaves(element)[0])
    return [jax.tree.map(lambda stack, i=i: stack[i], element) for i in range(count)]


def feed(model: keras.Model, batches: Sequence[Batch]) -> Iterator[Batch]:
    batches = jax.tree.map(_on_device, list(batches))
    if model.steps_per_execution == 1 or not batches:
        return iter(batches)
    if len({staging.signature_of(batch) for batch in batches}) > 1:
        return iter([internals.unstacked(batches)])
    return iter([jax.tree.map(lambda *parts: jnp.stack(parts), *batches)])


def _on_device(value: Any) -> jax.Array:
    """Of an array of JAX, NumPy or TensorFlow."""
    return value if isinstance(value, jax.Array) else jax.device_put(value.__array__())


def train(model: keras.Model, batches: Sequence[Batch]) -> Logs:
    model.state_sync()
    state = _donatable(_variables_of(model, trains=True))
    logs, state = model.train_function(state, feed(model, batches))
    for variable, value in _pairs(_variables_of(model, trains=True), state):  # it may have grown
        variable.assign(value)
    return logs


def run_for_any_shape(model: keras.Model, phase: Phase, specs: Any, batch: Batch) -> Logs | None:
    return None


def traced_shapes(model: keras.Model) -> list[Shapes]:
    return []  # each shape has a program of its own, whatever came before it


def trace_again(model: keras.Model, traced: Sequence[Shapes], batch: Batch) -> None:
    """There is nothing to repeat."""


def says_no_data(error: ValueError) -> bool:
    return "dataset is empty" in str(error)
