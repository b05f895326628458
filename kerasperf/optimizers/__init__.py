"""Optimizers and learning-rate schedules."""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.optimizers.distributed import DistributedOptimizer
    from kerasperf.optimizers.lazy_adam import LazyAdam
    from kerasperf.optimizers.schedules import WarmUp

__all__ = ["DistributedOptimizer", "LazyAdam", "WarmUp"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {"distributed": ["DistributedOptimizer"], "lazy_adam": ["LazyAdam"], "schedules": ["WarmUp"]},
)
