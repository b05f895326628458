"""A memory plan, and how a model is made to follow it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter, is_stock
from kerasperf.backend.dataflow import Dataflow
from kerasperf.backend.interface.memory import Sizes
from kerasperf.backend.interface.steps import Batch, Logs, Step
from kerasperf.optimizers.batch.step import running
from kerasperf.optimizers.distributed import distributed_in, driver_of
from kerasperf.optimizers.update.driver import Driver
from kerasperf.training.memory import blocks, pieces


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    allowance: The bytes within which recomputing is to keep the step's trace, if it is used.
    sizes: Those of the piece of a batch that the allowance was chosen for.
    shards: Whether the optimizer's state is divided among the workers.
    pieces: Into how many each batch is cut.
    """

    allowance: float | None = None
    sizes: Sizes = ()
    shards: bool = False
    pieces: int = 1

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        return cls(**{**stored, "sizes": tuple(map(tuple, stored["sizes"]))})


class Follower:
    """Has a model follow a plan.

    Attributes:
        blocks: How many the latest trace recomputes.
        planned: The peak of that trace, by its own count.
        mixes_rows: Whether a trace on a piece has found a loss that needs the whole batch.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model, self.plan = model, Plan()
        self.blocks = self.planned = 0
        self.mixes_rows = False

    def follow(self, plan: Plan) -> None:
        """Between two batches. A change of `shards` or `pieces` is made by all workers together."""
        adapter, before, self.plan = Adapter.of(self._model), self.plan, plan
        adapter.sync()
        for driver in self._drivers():
            if plan.shards and driver.can_shard and not driver.is_sharded:
                driver.shard()
            if plan.pieces != before.pieces:
                driver.cut_into(plan.pieces)
        adapter.test_pieces = plan.pieces if is_stock(self._model, "test_step") else 1
        adapter.rewrite_step(self._recomputing)
        if plan.pieces > 1:
            adapter.wrap_step(self, self._watching_losses)
        self.blocks, self.mixes_rows = 0, False
        adapter.remake()

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Outside this the optimizer takes whole batches, as it may for another model."""
        self._tell_optimizer(self.plan.pieces)
        try:
            yield
        finally:
            self._tell_optimizer(1)

    def _tell_optimizer(self, pieces: int) -> None:
        for driver in self._drivers() if self.plan.pieces > 1 else ():
            Adapter.of(self._model).sync()
            driver.cut_into(pieces)

    def can_shard(self) -> bool:
        return any(driver.can_shard and not driver.is_sharded for driver in self._drivers())

    def is_sharded(self) -> bool:
        return any(driver.is_sharded for driver in self._drivers())

    def has_recomputed_all(self) -> bool:
        """Whether a lower allowance would change nothing."""
        return self.plan.allowance is not None and self.planned > self.plan.allowance

    def describe(self) -> str:
        means = [f"recomputes {self.blocks} block{'s' * (self.blocks > 1)}"] * bool(self.blocks)
        means += ["shards the optimizer's state"] * self.plan.shards
        if self.plan.pieces > 1:
            means.append(f"splits each batch into {self.plan.pieces} micro-batches")
            if pieces.has_batch_norm(self._model):
                means[-1] += ", so batch norm sees smaller batches"
        return " and ".join(filter(None, [", ".join(means[:-1]), *means[-1:]]))

    def _drivers(self) -> list[Driver]:
        return list(map(driver_of, distributed_in(self._model)))

    def _recomputing(self, step: Step) -> Step:
        allowance = self.plan.allowance
        if allowance is None:
            return step

        def rewrite(flow: Dataflow) -> Dataflow:
            lower = blocks.recomputed(flow, allowance)
            self.blocks = max(self.blocks, blocks.blocks_in(lower))
            self.planned = lower.peak
            return lower

        xla = bool(self._model.jit_compile)
        return backend.memory.recomputing(step, rewrite, self.plan.sizes, xla=xla)

    def _watching_losses(self, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
        logs, step = run(batch), running()
        self.mixes_rows |= step is not None and step.terms is not None and step.terms.mixes_rows
        return logs
