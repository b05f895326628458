"""One worker's share of an optimizer's state, and the way back to the whole."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from kerasperf import backend
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.distribute.cluster import fetching
from kerasperf.distribute.replicas import spec_of
from kerasperf.optimizers import internals
from kerasperf.optimizers.inner import innermost
from kerasperf.optimizers.masters.masters import own_name
from kerasperf.optimizers.saving.internals import trained_by
from kerasperf.optimizers.shards.kinds import grain_of, members_of, obstacle_in, slots_of
from kerasperf.optimizers.shards.layout import WHOLE, Layout, Span
from kerasperf.optimizers.update.state import State
from kerasperf.runtime.notices import notice

_NOTHING = Span(0, 0, (0,))
_CUT_BY = "_kerasperf_cut_by"


def wrapper_that_cut(optimizer: keras.optimizers.Optimizer) -> Any:
    """The only one that can go on with its state, if that is sharded."""
    return vars(optimizer).get(_CUT_BY, lambda: None)()


class _Shard(NamedTuple):
    """A slot or a master, which holds this `span` of what would have that `shape`."""

    variable: Variable
    shape: tuple[int, ...]
    span: Span

    def part_of(self, whole: np.ndarray) -> np.ndarray:
        """A copy, which does not keep the whole alive."""
        return np.array(whole.reshape(-1)[self.span.start : self.span.stop]).reshape(
            self.span.shape
        )


class Shards:
    """Cuts the optimizer's variables in place, so that they keep their number and their order.

    Attributes:
        layout: Who updates what, once the variables are cut.
        stand_ins: What the optimizer updates in the place of a weight of which it has only a part.
    """

    def __init__(self, optimizer: Any, state: State) -> None:
        self._optimizer, self._state = optimizer, state
        self.layout: Layout | None = None
        self.stand_ins: dict[int, Variable] = {}
        self._shards: dict[int, _Shard] = {}  # by the `id` of each variable
        self._is_asked = False
        self._name: str | None = None  # under which the other workers find this one's
        self._reader = _Reader(None, [])
        # Whole values that rank 0 may be alone in having, and how many updates they have had.
        self._loaded: dict[int, np.ndarray] = {}
        self._loaded_at = 0

    @property
    def are_possible(self) -> bool:
        is_allowed = job.size() > 1 and self._optimizer.shard_optimizer is not False
        is_allowed = is_allowed and not job.is_virtual()
        return is_allowed and obstacle_in(self._optimizer.inner_optimizer) is None

    @property
    def are_in_use(self) -> bool:
        """Whether the state is cut, or will be as it is built."""
        return self.layout is not None or (self._are_wanted() and self.are_possible)

    def ask(self) -> None:
        self._is_asked = True

    def __contains__(self, variable: Variable) -> bool:
        return id(variable) in self._shards

    def cut(self, *, are_alike: bool) -> None:
        """Frees what other workers update, if that is wanted and the optimizer is built.

        Args:
            are_alike: Whether all workers are known to have the same state.
        """
        if self.layout is not None or not (self._are_wanted() and self._optimizer.built):
            return
        inner, state = self._optimizer.inner_optimizer, self._state
        if not self.are_possible:
            obstacle = "it has virtual workers" if job.is_virtual() else obstacle_in(inner)
            if job.size() > 1 and obstacle:
                notice(f"every worker keeps the optimizer's whole state: {obstacle}.")
            return
        grains = [WHOLE] * len(state.trained)
        served = [[] if master is None else [master] for master in state.masters]
        for member in members_of(inner):
            for weight, slots in zip(trained_by(innermost(member)), slots_of(member), strict=True):
                if state.has(weight):
                    grains[place := state.place_of(weight)] = grain_of(member, weight)
                    served[place] += slots
        shapes = [spec_of(weight)[0] for weight in state.trained]
        self.layout = layout = Layout(shapes, grains, job.size(), job.rank())
        for place, variables in enumerate(served):
            for variable in variables:
                self._cut(variable, place, layout, keeps_whole=not are_alike)
            if layout.is_cut(place) and state.masters[place] is None:
                weight, shape = state.trained[place], layout.own[place].shape
                stand_in = backend.tensors.vacant(shape, spec_of(weight)[1], own_name(weight))
                internals.take_path(stand_in, weight)
                self.stand_ins[place] = stand_in
        self._reader = _Reader(self._optimizer.iterations, list(self._shards.values()))
        state.touched.clear()
        vars(inner)[_CUT_BY] = lambda: self._optimizer  # in a function, where no save looks

    def start(self, name: str) -> None:
        """Gives all workers their parts of what rank 0 has loaded. All call this together."""
        if self.layout is None:
            return
        loaded, keys = self._still_loaded(), list(self._shards)
        for place in job.engine().gather_objects([keys.index(k) for k in loaded], "shards")[0]:
            shard = self._shards[keys[place]]
            dtype = spec_of(shard.variable)[1]
            sent = np.zeros(shard.shape, dtype) if job.rank() else loaded[keys[place]].astype(dtype)
            (whole,) = job.engine().broadcast([keras.ops.convert_to_tensor(sent)], "shards")
            shard.variable.assign(shard.part_of(np.asarray(whole)))
        self._loaded = {}
        if self._name is None:
            self._name = f"{name}.shards"
            fetching.offer(self._name, self._reader.parts, self)

    def forget_loaded(self) -> None:
        """Is called when every worker has been given its own parts."""
        self._loaded = {}

    def around_step(
        self, step: Callable[[], Any], read: Callable[[Sequence[Variable]], list[Tensor]]
    ) -> Any:
        """Runs `step` when all have come to it, since until then one may still be saving."""
        if self._name is None:
            return step()
        job.engine().poll(self._name, 0)
        self._loaded = {}
        with self._reader.stepping(read):
            return step()

    def own_part(self, variable: Variable, value: Any) -> Any:
        """What this worker keeps of a whole value. Any other value is returned as it is."""
        shard = self._shards.get(id(variable))
        is_whole = shard is not None and np.shape(value) == shard.shape
        return shard.part_of(np.asarray(value)) if shard and is_whole else value

    def whole(self, *, keeps: bool = True) -> dict[int, np.ndarray]:
        """The whole values, by each variable's `id`. Any worker may ask alone, at any time."""
        if len(loaded := self._still_loaded()) == len(self._shards) or self._name is None:
            return loaded if keeps else {}
        self._updates()  # waits for the step, which the watchdog's thread must not
        return dict(zip(self._shards, fetching.fetch(self._name, keeps=keeps), strict=False))

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Within this, `numpy` gives a variable's whole value."""
        with contextlib.ExitStack() as stack:
            for key, value in self.whole().items():
                whole = functools.partial(np.ascontiguousarray if value.ndim else np.array, value)
                stack.enter_context(replaced(self._shards[key].variable, numpy=whole))
            yield

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Within this, `assign` takes a variable's whole value."""

        def assign(shard: _Shard, run: Callable[[Any], Any], value: Any) -> Any:
            if np.shape(value) == shard.shape:
                self._loaded[id(shard.variable)] = value = np.array(value)
            return run(self.own_part(shard.variable, value))

        self._loaded = self._still_loaded()
        with contextlib.ExitStack() as stack:
            for shard in self._shards.values():
                whole = functools.partial(assign, shard, shard.variable.assign)
                stack.enter_context(replaced(shard.variable, assign=whole))
            yield
        if self._loaded:
            self._loaded_at = self._updates()

    def _are_wanted(self) -> bool:
        return self._is_asked or self._optimizer.shard_optimizer is True

    def _updates(self) -> int:
        return int(self._optimizer.iterations.numpy())

    def _still_loaded(self) -> dict[int, np.ndarray]:
        has_not_stepped = self._name is None or not self._loaded
        return self._loaded if has_not_stepped or self._loaded_at == self._updates() else {}

    def _cut(self, variable: Variable, place: int, layout: Layout, *, keeps_whole: bool) -> None:
        shape, whole = spec_of(variable)[0], np.asarray(variable.numpy())
        span = Span(0, math.prod(shape), shape) if place in layout.own else _NOTHING
        shard = _Shard(variable, shape, layout.own[place] if layout.is_cut(place) else span)
        self._shards[id(variable)] = shard
        if keeps_whole:
            is_constant = whole.size and whole.min() == whole.max()  # as most are when new
            kept = np.broadcast_to(whole.flat[0], shape) if is_constant else whole
            self._loaded[id(variable)] = kept
        if shard.span.shape != shape:
            internals.refill(variable, shard.part_of(whole))


class _Reader:
    """Reads this worker's shards on the watchdog's thread. It holds neither model nor optimizer."""

    def __init__(self, updates: Variable, shards: Sequence[_Shard]) -> None:
        self._variables, self._shards = [updates, *(shard.variable for shard in shards)], shards
        self._is_stepping = False
        # What the variables held after the latest step, and their values then.
        self._latest: list[tuple[Any, Tensor]] = [(None, None)] * len(self._variables)

    @contextlib.contextmanager
    def stepping(self, read: Callable[[Sequence[Variable]], list[Tensor]]) -> Iterator[None]:
        self._is_stepping = True
        try:
            yield
            if not backend.steps.ASSIGNS_IN_PLACE:  # then the variables may be empty, or behind
                held = map(internals.own_value, self._variables)
                self._latest = list(zip(held, read(self._variables), strict=True))
        finally:
            self._is_stepping = False

    def parts(self) -> tuple[int, list[fetching.Part]] | None:
        if self._is_stepping:
            return None
        try:
            updates, *values = map(np.asarray, map(self._value, self._variables, self._latest))
        except RuntimeError:  # a step has just taken the buffers
            return None
        pairs = zip(values, self._shards, strict=True)
        return int(updates), [fetching.Part(v, shard.span.start, shard.shape) for v, shard in pairs]

    def _value(self, variable: Variable, latest: tuple[Any, Tensor]) -> Tensor:
        now, (then, value) = internals.own_value(variable), latest
        if now is None and value is None:
            raise RuntimeError("The first step has taken it.")
        return value if now is None or now is then else now
