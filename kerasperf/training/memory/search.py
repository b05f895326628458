"""Tells whether a batch fits under the present plan, and if not, which plan to try next."""

import dataclasses
import math
from typing import NamedTuple

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.memory import Need, Sizes
from kerasperf.backend.interface.steps import Batch
from kerasperf.optimizers.binding import micro_batches_of
from kerasperf.optimizers.distributed import counters_of, distributed_in
from kerasperf.optimizers.update.passes import NoRoomError
from kerasperf.runtime.memory import Budget, describe_bytes
from kerasperf.training.memory import pieces, room
from kerasperf.training.memory.plan import Follower, Plan

_SURELY = 4  # a step takes at most so many times more, or less, than its trace's peak
_AIM, _TIGHTER = 0.95, 0.85  # of what would just fit, and of an allowance that has failed
_DOUBT = 1.25  # times a budget that nobody asked for: a step below it is still tried
_WORTH_A_PIECE = 3  # times the gradients' bytes
_NEAR = 1 / 64  # of the room: a longer batch may well not fit


class Refusal(NamedTuple):
    message: str


class Search:
    """Attributes:
    is_near: Whether any batch so far has come within reach of the budget.
    """

    def __init__(self, model: keras.Model, budget: Budget, follower: Follower) -> None:
        self._model, self._budget, self._follower = model, budget, follower
        self._fitting: list[tuple[Sizes, float]] = []  # pieces, and their share of the room
        self._plain: tuple[Sizes, int] = (), 0  # the latest piece that failed with no recomputing
        self._has_traced = self.is_near = False
        self.room: room.Room | None = None

    def start_anew(self, fitting: Sizes = ()) -> None:
        """For a new plan, under which a piece of these sizes is known to fit."""
        self._fitting, self._has_traced = [(fitting, 1.0)] if fitting else [], False

    def next_plan(self, batch: Batch, *, is_first: bool, is_alone: bool) -> Plan | Refusal | None:
        """None if `batch` fits.

        Args:
            is_first: Whether no step of this `fit` has run, so that memory in use can be measured.
            is_alone: Whether there are other workers, and they cannot be asked to change anything.
        """
        piece = pieces.cut(batch, self._follower.plan.pieces)[0]
        sizes = backend.memory.sizes_of(piece)
        is_known = any(share * _growth(known, sizes) <= 1 for known, share in self._fitting)
        if is_known and self._has_traced:  # a first trace has collectives, so all workers make it
            return None
        need, self._has_traced = self._need_of(piece), True
        if need is None:
            return None
        if self.room is None or is_first:
            self.room = room.measure(self._model, self._budget, exactly=False)
        taken = _estimate(need, self._free(need))
        if taken > _AIM * self._free(need) and is_first:
            self.room = room.measure(self._model, self._budget, exactly=True)
        free = self._free(need)
        self.is_near |= need.flow.peak > _NEAR * free
        if self._follower.mixes_rows and self._follower.plan.pieces > 1:
            return self._refusal(need, taken, pieces.MIXES_ROWS)
        if self._budget == "auto" and self.room.others >= self.room.budget:
            return None  # it has more than its share already, so that is no limit
        if taken > free and not is_known:
            found = self._tighter(batch, piece, need, taken, is_alone=is_alone)
            is_doubtful = taken - free < (_DOUBT - 1) * self.room.budget
            if not (isinstance(found, Refusal) and self._budget == "auto" and is_doubtful):
                return found
        self._fitting.append((sizes, min(taken / free, 1) if free > 0 else 1))
        return None

    def _need_of(self, piece: Batch) -> Need | None:
        try:
            return backend.memory.need_of(self._model, piece)
        except NoRoomError as error:
            Adapter.of(self._model).sync()
            for optimizer in distributed_in(self._model):
                counters_of(optimizer)[0].grow(error.groups)
        return backend.memory.need_of(self._model, piece)

    def _free(self, need: Need) -> float:
        assert self.room is not None
        return self.room.for_step(self._model) - need.overhead

    def _tighter(
        self, batch: Batch, piece: Batch, need: Need, taken: int, *, is_alone: bool
    ) -> Plan | Refusal:
        """Takes the cheapest means that is left."""
        model, follower, free = self._model, self._follower, self._free(need)
        plan = dataclasses.replace(follower.plan, sizes=backend.memory.sizes_of(piece))
        if plan.allowance is None:
            self._plain = plan.sizes, taken
        largest = min(max(need.flow.sizes), taken - 1)  # no recomputing gets around it
        allowance = max(_AIM * need.flow.peak * (free - largest) / (taken - largest), 1)
        if free > 0 and not follower.has_recomputed_all():
            if plan.allowance is not None and plan.sizes == follower.plan.sizes:
                short_of = _AIM * need.flow.peak - (taken - free)
                allowance = max(min(allowance, short_of, _TIGHTER * plan.allowance), 1)
            return dataclasses.replace(plan, allowance=allowance)
        if is_alone:
            return self._refusal(need, taken, _UNWATCHED)
        if follower.can_shard():
            return dataclasses.replace(plan, allowance=None, shards=True)

        gradients = room.bytes_in(model.trainable_weights)
        left, rows = (
            free - (gradients if micro_batches_of(model) == 1 else 0),
            pieces.rows_of(piece),
        )
        if left <= 0 or rows == 1:
            return self._refusal(need, taken, None)
        if plan.pieces == 1 and (reason := pieces.why_not(model, piece, need.flow)):
            return self._refusal(need, taken, reason)

        def most_rows(taken: int) -> int:
            share = (left - gradients) / (taken - gradients) if left > gradients else 0
            return min(int(_AIM * share * rows), rows - 1)

        # More pieces cost less than recomputing, while each is worth adding up its gradients.
        is_worth = self._plain[0] == plan.sizes and left > _WORTH_A_PIECE * gradients
        plain_rows = most_rows(self._plain[1]) * (is_worth and not pieces.has_batch_norm(model))
        count = math.ceil(pieces.rows_of(batch) / max(plain_rows or most_rows(taken), 1))
        sizes = backend.memory.sizes_of(pieces.cut(batch, count)[0])
        within = _AIM * need.flow.peak * left / taken
        return Plan(None if plain_rows else within, sizes, plan.shards, count)

    def _refusal(self, need: Need, taken: int, uncut_because: str | None) -> Refusal:
        assert self.room is not None
        model, means = self._model, self._follower.describe()
        parts = {
            "weights": room.weights_of(model),
            "optimizer state": room.state_of(model),
            "activations and gradients": taken,
            "the program and its data": self.room.others + need.overhead,
        }
        listed = ", ".join(f"{name} {describe_bytes(size)}" for name, size in parts.items())
        cure = "Use a smaller model or shorter examples, or more workers to share the state."
        if uncut_because:
            cure = (
                f"Its batches cannot be split, because {uncut_because}. Use a smaller batch; "
                "accumulation_steps can make up for it."
            )
        return Refusal(
            f"Training {model.name} would run out of memory"
            f"{f', even if the step {means}' if means and not uncut_because else ''}. It needs "
            f"{describe_bytes(sum(parts.values()))} of a budget of "
            f"{describe_bytes(self.room.budget)}: {listed}. {cure} To try anyway, pass "
            "memory_budget=None."
        )


_UNWATCHED = (
    "they were far from the limit at first, so the workers do not compare them. They always do if "
    "memory_budget is a size"
)


def _estimate(need: Need, free: float) -> int:
    """It compiles nothing where the trace leaves no doubt."""
    peak = need.flow.peak
    if _SURELY * peak <= free:
        return _SURELY * peak
    try:
        return peak if peak > _SURELY * free else need.bytes()
    except Exception as error:  # a GPU's compiler tries kernels on tensors of the real size
        if not backend.setup.is_out_of_memory(error):
            raise
        return int(max(peak, _DOUBT * free))


def _growth(known: Sizes, sizes: Sizes) -> float:
    """At most how many times the memory: in proportion to the rows, and to a length's square."""
    if list(map(len, known)) != list(map(len, sizes)):
        return math.inf
    ratios = [
        [new / max(old, 1) for old, new in zip(before, now, strict=True)]
        for before, now in zip(known, sizes, strict=True)
        if now
    ]
    return max([1, *(rows * math.prod(max(r, 1) for r in rest) ** 2 for rows, *rest in ratios)])
