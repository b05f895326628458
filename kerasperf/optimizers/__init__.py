"""Optimizers and learning-rate schedules."""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.optimizers.distributed import DistributedOptimizer
    from kerasperf.optimizers.schedules import WarmUp

__all__ = ["DistributedOptimizer", "WarmUp"]

__getattr__, __dir__ = lazy_exports(
    __name__, {"distributed": ["DistributedOptimizer"], "schedules": ["WarmUp"]}
)
