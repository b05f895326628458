"""One update, on any backend: densify, accumulate, exchange, unscale, decide, apply."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Action, Rows, Tensor, Variable
from kerasperf.distribute import job
from kerasperf.optimizers.batch.part import totals
from kerasperf.optimizers.inner import innermost, mark_sparse, plain
from kerasperf.optimizers.masters.masters import apply_to_masters, is_narrow, update_dtype
from kerasperf.optimizers.shards.shards import Shards
from kerasperf.optimizers.shards.step import ShardedStep
from kerasperf.optimizers.update.gradients import Gradients
from kerasperf.optimizers.update.loss_scale import LossScale
from kerasperf.optimizers.update.row_counts import with_settled_rows
from kerasperf.optimizers.update.rows import apply_rows, globally_clipped, takes_rows
from kerasperf.optimizers.update.scalers import LogMax
from kerasperf.optimizers.update.state import State
from kerasperf.optimizers.update.workers import Workers
from kerasperf.runtime.errors import JobError

if TYPE_CHECKING:
    from kerasperf.optimizers.distributed import DistributedOptimizer


class Update:
    """The arithmetic of `DistributedOptimizer.apply`. All that it saves is in `state`."""

    def __init__(self, optimizer: "DistributedOptimizer", state: State, scaler: LossScale) -> None:
        self._optimizer, self._state, self._scaler = optimizer, state, scaler
        self.shards = Shards(optimizer, state)
        self.workers = Workers(optimizer, state, self.shards)
        self._most_rows: dict[int, int | None] = {}  # of each sparse gradient, in a micro-batch
        self._accumulated: set[int] = set()
        self._micro_steps = self._piece = 0  # the host's counts of the state's
        self._window_is_older = False  # than `_most_rows`

    def densify(
        self,
        offered: Sequence[Tensor],
        variables: Sequence[Variable],
        shares: tuple[Tensor, Tensor],
        *,
        scaled: bool,
    ) -> Gradients:
        """Takes the gradients of a micro-batch, as the backend gave them."""
        if self.shards.layout is not None and job.size() == 1:
            raise JobError(
                "This optimizer's state is divided among the workers, so one cannot train alone. "
                "Load or compile the model within kp.alone(), or give shard_optimizer=False."
            )
        places = tuple(self._state.place_of(variable) for variable in variables)
        sparse, dense, indices = backend.tensors.are_sparse(offered, variables), {}, {}
        for place, gradient, variable, is_sparse in zip(
            places, offered, variables, sparse, strict=True
        ):
            if (is_sparse or place in self._most_rows) and not backend.steps.is_rehearsing():
                rows = backend.tensors.rows_looked_up(variable), self._most_rows.get(place, 0)
                self._most_rows[place] = None if None in rows else max(filter(None, rows))
            if is_sparse and self._keeps_rows(variable):
                indices[place], dense[place] = backend.rows.of(gradient, variable)
            elif gradient is not None:
                dense[place] = backend.tensors.dense(gradient, variable, update_dtype(variable))
        if not dense and job.size() == 1:
            raise ValueError("No gradients provided for any variable.")
        return Gradients(dense, shares, places, scaled, indices=indices)

    def takes_rows(self, variable: Variable) -> bool:
        """Whether a sparse gradient of it is applied as rows. All workers say the same."""
        is_sent_whole = job.is_virtual() or (job.size() > 1 and self._optimizer.sparse == "dense")
        if is_sent_whole or self._state.pieces > 1 or is_narrow(variable):
            return False
        return takes_rows(self._optimizer.inner_optimizer, variable) and not self.shards.are_in_use

    def _keeps_rows(self, variable: Variable) -> bool:
        if not _exchanges() and self._state.sums and backend.tensors.is_compiling():
            return False  # XLA must know ahead how many rows a window will have
        # Otherwise the host counts a window's rows as it closes.
        is_counted = backend.rows.NUMBER_MAY_VARY or not self._state.sums
        lookups = (is_counted and backend.tensors.rows_looked_up(variable)) or 0
        return self.takes_rows(variable) and 4 * lookups < variable.shape[0]

    def take(self, gradients: Gradients, *, xla: bool = False) -> None:
        """Does the rest. With `xla`, what lies on either side of the exchange is compiled."""
        if not self._state.sums:
            self._with_rows(functools.partial(self._average_and_apply, xla=xla), gradients)
            return
        self._accumulated.update(gradients.dense)
        accumulate = functools.partial(self._accumulate, gradients.indices)
        if xla and not gradients.indices:
            accumulate = backend.tensors.traced(accumulate, xla=True)
        multiplier, weight = map(ops.convert_to_tensor, gradients.shares)
        is_full = accumulate(gradients.dense, multiplier, weight, gradients.groups)
        # The one branch around a collective. All workers count the same micro-steps.
        close = functools.partial(self._close_window, xla=xla)
        backend.tensors.branch(
            is_full, lambda: self._with_rows(close, gradients), self._count_micro_step
        )

    def start(self) -> None:
        """Catches up with a state that may have been loaded."""
        self._micro_steps, self._piece = int(self._state.micro_steps), 0
        self._window_is_older = self.has_open_window()
        for rows in self._state.touched.values():
            rows.catch_up(int(self._state.steps), self._micro_steps)

    def has_open_window(self) -> bool:
        """Whether micro-batches have been summed that no update has used yet."""
        return bool(int(self._state.micro_steps))

    def empty_window(
        self, places: Sequence[int] | None = None, indices: Mapping[int, Tensor] | None = None
    ) -> None:
        """Of a place in `indices`, only those rows are not zero yet."""
        state, indices = self._state, indices or {}
        places = range(len(state.sums)) if places is None else places
        for weight, sums in [(state.window_weight, state.sums), *state.groups]:
            for variable in [weight, *(sums[place] for place in places if place not in indices)]:
                variable.assign(ops.zeros(variable.shape, variable.dtype))
            for place, rows in indices.items():
                backend.rows.clear(sums[place], rows)
        state.micro_steps.assign(0)

    def _accumulate(
        self,
        indices: dict[int, Tensor],
        dense: dict[int, Tensor],
        multiplier: Tensor,
        weight: Tensor,
        groups: list[tuple[Tensor, dict[int, Tensor]]],
    ) -> Tensor:
        state, steps = self._state, self._optimizer.accumulation_steps

        def add(sums: list[Variable], place: int, gradient: Tensor) -> None:
            if place in indices:
                backend.rows.add(sums[place], Rows(indices[place], gradient))
            else:
                self._optimizer.assign_add(sums[place], gradient)

        for place, rows in indices.items():
            state.touched[place] = state.touched.get(place) or backend.rows.touched(steps)
            state.touched[place].note(rows, state.steps, ops.equal(state.micro_steps, 0))
        for (amount, gradients), (amounts, sums) in zip(groups, state.groups, strict=False):
            amounts.assign_add(amount)
            for place, gradient in gradients.items():
                add(sums, place, gradient)
        for place, gradient in dense.items():
            add(state.sums, place, ops.cast(multiplier, gradient.dtype) * gradient)
        state.window_weight.assign_add(weight)
        state.micro_steps.assign_add(state.ends_batch())
        return ops.greater_equal(state.micro_steps, steps)

    def _count_micro_step(self) -> bool:
        if not self._micro_steps:
            self._window_is_older = False
        self._piece = (self._piece + 1) % self._state.pieces
        if self._piece:
            return False
        self._micro_steps += 1
        if self._micro_steps >= self._optimizer.accumulation_steps:
            self._micro_steps = 0
        return not self._micro_steps

    def _with_rows(self, then: Callable[[Gradients], None], last: Gradients) -> None:
        """Gives `then` the indices of the whole window, in a form that the workers can join."""
        state, tables = self._state, sorted(last.indices)
        if backend.rows.NUMBER_MAY_VARY or not (state.sums or _exchanges()):
            all_sums = [state.sums, *(own for _, own in state.groups)]
            indices = {
                place: state.touched[place].indices(state.steps, [own[place] for own in all_sums])
                for place in (tables if state.sums else ())
            }
            then(dataclasses.replace(last, indices=indices or last.indices))
            return
        if _exchanges():
            present = self._accumulated if state.sums else last.dense
            sparse = self.workers.sparse_among(last.places, present, self._most_rows)
            tables = [place for place in sparse if self.takes_rows(state.trained[place])]
        elif backend.rows.is_watched():  # unlike the user's own jitted loop
            tables = sorted(state.touched)
        if not (tables or last.indices):
            then(last)
            return
        variables = [*state.trained, *self._optimizer.variables]
        with_settled_rows(then, last, tables, state, variables, f"{self.workers.name}.counts")

    def _close_window(self, last: Gradients, xla: bool) -> None:
        state, indices = self._state, last.indices
        places = [place for place in last.places if place in self._accumulated]

        def read(own: list[Variable], place: int) -> Tensor:
            if place in indices:
                return backend.rows.read(own[place], indices[place])
            return backend.tensors.value_of(own[place])

        sums = {place: read(state.sums, place) for place in places}
        if state.groups:
            weights = [state.window_weight, *(weight for weight, _ in state.groups)]
            values = list(map(backend.tensors.value_of, weights))
            name = f"{self.workers.name}.amounts"
            first, *amounts = totals(values, name) if _exchanges() else values
            for amount, (_, own) in zip(amounts, state.groups, strict=True):
                factor = ops.divide_no_nan(first, amount)
                for place in places:
                    sums[place] += ops.cast(factor, own[place].dtype) * read(own, place)
        if indices and not backend.rows.NUMBER_MAY_VARY:
            # A cut in the program. XLA would copy a table that it both reads and clears.
            read_out = indices, {place: sums[place] for place in indices}
            indices, rows = backend.tensors.outside(lambda same: same, read_out, read_out)
            sums |= rows
        shares = 1.0, backend.tensors.value_of(state.window_weight)
        window = dataclasses.replace(last, dense=sums, shares=shares, indices=indices)
        self._average_and_apply(window, xla)
        self.empty_window(places, indices)

    def _average_and_apply(self, gradients: Gradients, xla: bool) -> None:
        """Applies Σ multiplier·gradient / Σ weight, with the loss scale taken out."""
        scale = (
            backend.tensors.value_of(self._state.scale)
            if gradients.scaled
            else ops.ones((), "float32")
        )
        dense, indices, sparse = gradients.dense, gradients.indices, set(self._most_rows)
        if _exchanges():
            factors = (*gradients.shares, scale)
            own = {p: Rows(indices[p], g) if p in indices else g for p, g in dense.items()}
            if backend.rows.NUMBER_MAY_VARY:
                as_rows = {p for p in gradients.places if self.takes_rows(self._state.trained[p])}
            else:
                as_rows = set(indices)  # on which the hosts have agreed
            found, sparse = self.workers.average(
                own,
                gradients.places,
                sparse,
                as_rows,
                factors,
                self._rows_in_window,
                in_waves=not xla,
            )
            indices = {p: g.indices for p, g in found.items() if isinstance(g, Rows)}
            dense = {p: g.values if p in indices else g for p, g in found.items()}
        elif gradients.scaled or self._state.sums or job.is_virtual():
            shares = (ops.convert_to_tensor(share, "float32") for share in gradients.shares)
            factor = ops.divide_no_nan(*shares) / scale
            dense = {place: g * ops.cast(factor, g.dtype) for place, g in dense.items()}
        lazy = [self._state.trained[place] for place in sorted(sparse)]
        if self.shards.layout is not None:
            self._apply_to_shards(dense, lazy, scaled=gradients.scaled)
            return
        mark_sparse(self._optimizer.inner_optimizer, lazy)

        def apply(dense: dict[int, Tensor]) -> None:
            self._apply_if_finite(dataclasses.replace(gradients, dense=dense, indices=indices))

        # XLA would compile anew for each number of rows.
        (backend.tensors.compiled_alike(apply) if xla and not indices else apply)(dense)

    def _rows_in_window(self, place: int) -> int | None:
        rows = None if self._window_is_older else self._most_rows.get(place)
        return rows and rows * self._optimizer.accumulation_steps * self._state.pieces

    def _apply_if_finite(self, gradients: Gradients) -> None:
        state, dense = self._state, gradients.dense
        places = sorted(dense)
        # Squares take one fast pass. They also catch a gradient that is finite, but so large
        # that Adam or a clipping norm would turn it into NaN.
        norms = [backend.tensors.squared_norm(dense[place]) for place in places]
        squares = ops.stack([ops.cast(norm, "float32") for norm in norms])
        finite, inner = ops.isfinite(ops.sum(squares)), self._optimizer.inner_optimizer
        whole = [place for place in gradients.places if place not in gradients.indices]

        def apply() -> None:
            if not any(place in clipped for place in whole):
                inner.iterations.assign_add(1)
                return
            given, weights = list(map(clipped.get, whole)), [state.trained[p] for p in whole]
            with backend.tensors.fused_steps(innermost(inner)):
                if any(master is not None for master in state.masters):
                    apply_to_masters(inner, given, weights, [state.masters[p] for p in whole])
                else:
                    inner.apply(given, weights)

        clipping = globally_clipped(inner, dense, ops.sum(squares))
        with plain(inner), clipping if gradients.indices else nullcontext(dense) as clipped:
            for place, indices in gradients.indices.items():
                apply_rows(inner, state.trained[place], Rows(indices, clipped[place]), finite)
            self._decide(places, squares, apply)
        if gradients.scaled:
            self._scaler.advance(state, ops.sum(squares), list(dense.values()))

    def _apply_to_shards(
        self, parts: dict[int, Tensor], lazy: Sequence[Variable], *, scaled: bool
    ) -> None:
        """`_apply_if_finite`, for this worker's `parts` of the gradients. Some are None."""
        inner, shards, places = self._optimizer.inner_optimizer, self.shards, sorted(parts)
        assert shards.layout is not None
        name = f"{self.workers.name}.shards"
        step = ShardedStep(inner, self._state, shards.layout, shards.stand_ins, places, name)
        with plain(inner):
            squares, peaks = step.run(
                {place: part for place, part in parts.items() if part is not None},
                lazy,
                functools.partial(self._decide, places),
                needs_peaks=scaled and isinstance(self._scaler.rule, LogMax),
            )
        if scaled:
            self._scaler.advance(self._state, ops.sum(squares), [peaks])

    def _decide(self, places: Sequence[int], squares: Tensor, apply: Action) -> None:
        """Applies or skips the update, by the squared norms of the gradients at `places`."""
        state = self._state

        def go_on() -> None:
            apply()
            state.skipped_in_a_row.assign(0)

        def skip() -> None:
            first = ops.argmin(ops.cast(ops.isfinite(ops.cumsum(squares)), "int32"))
            place = ops.take(ops.convert_to_tensor(places), first)
            state.first_not_finite.assign(ops.cast(place, state.first_not_finite.dtype))
            state.skipped.assign_add(1)
            state.skipped_in_a_row.assign_add(1)

        backend.tensors.select(ops.isfinite(ops.sum(squares)), go_on, skip)


def _exchanges() -> bool:
    """Whether the update averages over the workers. Virtual ones have been summed before it."""
    return job.size() > 1 and not job.is_virtual()
