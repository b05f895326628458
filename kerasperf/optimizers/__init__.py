"""Optimizers and learning-rate schedules."""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.optimizers.distributed import DistributedOptimizer
    from kerasperf.optimizers.larc import LARC
    from kerasperf.optimizers.lazy_adam import LazyAdam
    from kerasperf.optimizers.novograd import NovoGrad
    from kerasperf.optimizers.schedules import PolynomialDecay, WarmUp

__all__ = ["LARC", "DistributedOptimizer", "LazyAdam", "NovoGrad", "PolynomialDecay", "WarmUp"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "distributed": ["DistributedOptimizer"],
        "larc": ["LARC"],
        "lazy_adam": ["LazyAdam"],
        "novograd": ["NovoGrad"],
        "schedules": ["PolynomialDecay", "WarmUp"],
    },
)
