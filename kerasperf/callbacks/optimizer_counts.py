"""Reads steps, skips and the loss scale off any optimizer."""

import math
from typing import Any

import keras


class OptimizerCounts:
    """What `optimizer` has done since this was made.

    Attributes:
        steps: The micro-batches that it was given, applied or not.
        skipped: The updates that it skipped.
        loss_scale: The present scale.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._halvings = 0
        self.loss_scale = self._scale()
        self._start = self._totals()
        self.steps = self.skipped = 0

    def refresh(self) -> None:
        before, self.loss_scale = self.loss_scale, self._scale()
        if 0 < self.loss_scale < before:
            self._halvings += round(math.log2(before / self.loss_scale))
        steps, skipped = self._totals()
        self.steps, self.skipped = steps - self._start[0], skipped - self._start[1]

    def _scale(self) -> float:
        optimizer = self._optimizer
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            return float(getattr(optimizer, "dynamic_scale", optimizer.initial_scale))
        return float(getattr(optimizer, "loss_scale_factor", None) or 1)

    def _totals(self) -> tuple[int, int]:
        # An optimizer's first variable counts its micro-batches; `iterations` counts updates.
        optimizer = self._optimizer
        if hasattr(optimizer, "skipped_steps"):
            return int(optimizer.variables[0]), optimizer.skipped_steps
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            # Keras counts no skips, but halves its scale at each.
            return int(optimizer.inner_optimizer.variables[0]) + self._halvings, self._halvings
        return (0 if optimizer is None else int(optimizer.variables[0])), 0
