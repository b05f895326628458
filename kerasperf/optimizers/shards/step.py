"""The end of a sharded update: measure, clip, apply this worker's parts, share the weights."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

from keras import ops
from keras.optimizers import Optimizer

from kerasperf import backend
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.tensors import Action, Tensor, Variable
from kerasperf.distribute import job, replicas
from kerasperf.distribute.replicas import spec_of
from kerasperf.optimizers import internals
from kerasperf.optimizers.inner import innermost, mark_sparse
from kerasperf.optimizers.l2 import WithL2
from kerasperf.optimizers.masters.averages import averaging_in, move_averages
from kerasperf.optimizers.masters.masters import refresh
from kerasperf.optimizers.masters.stand_ins import standing_in
from kerasperf.optimizers.saving.internals import trained_by
from kerasperf.optimizers.shards.kinds import members_of
from kerasperf.optimizers.shards.layout import Layout
from kerasperf.optimizers.update.state import State


class ShardedStep:
    """One update. Every worker makes the same collectives in it, whatever parts it has.

    Args:
        places: The weights that have a gradient, in order.
        name: Tells this optimizer's collectives from another's.
    """

    def __init__(
        self,
        inner: Optimizer,
        state: State,
        layout: Layout,
        stand_ins: Mapping[int, Variable],
        places: Sequence[int],
        name: str,
    ) -> None:
        self._inner, self._state, self._layout = inner, state, layout
        self._places, self._name = places, name
        own = [place for place in places if place in layout.own]
        self._vacant = {place: stand_ins[place] for place in own if place in stand_ins}
        self._masters = {p: state.masters[p] for p in own if state.masters[p] is not None}
        self._variables = {p: state.trained[p] for p in own} | self._vacant | self._masters
        self._members: list[tuple[Optimizer, list[int]]] = []
        for member in members_of(inner):
            its = {state.place_of(w) for w in trained_by(innermost(member)) if state.has(w)}
            if found := [place for place in places if place in its]:
                self._members.append((member, found))

    def run(
        self,
        parts: Mapping[int, Tensor],
        sparse: Sequence[Variable],
        decide: Callable[[Tensor, Action], None],
        *,
        needs_peaks: bool,
    ) -> tuple[Tensor, Tensor]:
        """Takes this worker's parts of the averaged gradients.

        Args:
            sparse: The weights whose gradients were so.
            decide: Is given each whole gradient's squared norm, and runs the action or skips it.

        Returns:
            Those squares, and if it `needs_peaks`, each worker's largest magnitude.
        """
        for place, master in self._masters.items():
            refresh(master, self._own_weights(place))
        values = list(map(self._own_weights, self._vacant))
        with backend.tensors.lent(list(self._vacant.values()), values):
            peak = _peak(list(parts.values()) if needs_peaks else [])
            gradients, members = self._penalized(parts)
            squares, peaks = self._measure(gradients, peak)
            decide(squares, functools.partial(self._apply, members, gradients, squares, sparse))
            new = {place: backend.tensors.value_of(v) for place, v in self._variables.items()}
        self._share(new)
        if averaging_in(self._inner):
            weights = [self._state.trained[place] for place in self._places]
            average = functools.partial(move_averages, self._inner, weights)
            backend.tensors.select(ops.isfinite(ops.sum(squares)), average, lambda: None)
        return squares, peaks

    def _own_weights(self, place: int) -> Tensor:
        return self._layout.take(backend.tensors.value_of(self._state.trained[place]), place)

    def _penalized(self, parts: Mapping[int, Tensor]) -> tuple[dict[int, Tensor], list[Optimizer]]:
        """An L2 term counts in the norms that clip. Also returns the optimizers within those."""
        gradients, within = dict(parts), []
        for member, places in self._members:
            while type(member) is WithL2:
                for place in filter(gradients.__contains__, places):
                    gradients[place] = member.with_penalty(gradients[place], self._variables[place])
                member = member.inner_optimizer
            within.append(member)
        return gradients, within

    def _measure(self, gradients: Mapping[int, Tensor], peak: Tensor) -> tuple[Tensor, Tensor]:
        zero = ops.zeros((), "float32")
        norms = {
            p: ops.cast(backend.tensors.squared_norm(g), "float32") for p, g in gradients.items()
        }
        own = [norms.get(place, zero) for place in self._places]
        own += [peak if rank == job.rank() else zero for rank in range(job.size())]
        total = replicas.total(ops.stack(own), f"{self._name}.norms")
        return total[: len(self._places)], total[len(self._places) :]

    def _apply(
        self,
        members: Sequence[Optimizer],
        gradients: Mapping[int, Tensor],
        squares: Tensor,
        sparse: Sequence[Variable],
    ) -> None:
        trained, turns = self._state.trained, {p: turn for turn, p in enumerate(self._places)}
        pairs = [(variable, trained[place]) for place, variable in self._variables.items()]
        for member, (_, places) in zip(members, self._members, strict=True):
            real, own = innermost(member), [place for place in places if place in gradients]
            if not own:
                internals.step_with_no_weights(real)
                continue
            factors = _clipping(real, ops.take(squares, [turns[place] for place in places]))
            clipped = [
                gradients[p]
                if factors is None
                else gradients[p] * ops.cast(factors[turn], spec_of(gradients[p])[1])
                for turn, p in enumerate(places)
                if p in gradients
            ]
            mark_sparse(member, sparse)
            with contextlib.ExitStack() as stack:
                stack.enter_context(replaced(real, clipnorm=None, global_clipnorm=None))
                stack.enter_context(standing_in(member, pairs))
                stack.enter_context(backend.tensors.fused_steps(real))
                member.apply(clipped, [self._variables[place] for place in own])
        if members_of(self._inner) != [self._inner]:
            self._inner.iterations.assign_add(1)

    def _share(self, new: Mapping[int, Tensor]) -> None:
        """An all-gather for each type of weight."""
        trained, by_type = self._state.trained, collections.defaultdict(list)
        for place in self._places:
            by_type[spec_of(trained[place])[1]].append(place)
        for dtype, places in by_type.items():
            parts = [ops.reshape(ops.cast(new[p], dtype), (-1,)) for p in places if p in new]
            own = backend.tensors.in_trace(ops.zeros((0,), dtype))
            gather = functools.partial(job.engine().allgather, name=f"{self._name}.{dtype}")
            length = sum(self._layout.loads(places))
            like = backend.tensors.spec((length,), dtype)
            joined = backend.tensors.outside(gather, ops.concatenate([own, *parts]), like)
            whole = self._layout.from_all(ops.reshape(joined, (length,)), places)
            for place, value in whole.items():
                trained[place].assign(value)


def _peak(parts: Sequence[Tensor]) -> Tensor:
    peaks = [ops.cast(ops.max(ops.abs(part), initial=0), "float32") for part in parts]
    return ops.max(ops.stack([ops.zeros((), "float32"), *peaks]))


def _clipping(optimizer: Optimizer, squares: Tensor) -> Tensor | None:
    """The factor on each of the optimizer's gradients, from their squared norms."""
    if (limit := optimizer.clipnorm) and limit > 0:
        return limit / ops.maximum(ops.sqrt(squares), limit)
    if (limit := optimizer.global_clipnorm) and limit > 0:
        return ops.ones_like(squares) * limit / ops.maximum(ops.sqrt(ops.sum(squares)), limit)
    return None
