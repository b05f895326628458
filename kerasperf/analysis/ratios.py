"""The ratio of two speeds, with a confidence interval from the variation between whole runs."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
_WIDEST = 50.0  # in logarithms; only keeps `exp` finite


@dataclasses.dataclass(frozen=True)
class Ratio:
    """B's speed over A's. With too few runs for an interval, it spans from 0 to infinity."""

    estimate: float
    low: float = 0.0
    high: float = math.inf

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.high)

    def __str__(self) -> str:
        if not self.has_interval:
            return f"{self.estimate:.3f} (no interval)"
        return f"{self.estimate:.3f} ({CONFIDENCE:.0%} interval {self.low:.3f} to {self.high:.3f})"


def paired_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """For rates of which `a[i]` and `b[i]` were taken together, so that their drift cancels."""
    logs = np.log(b) - np.log(a)
    if len(logs) < 2:
        return Ratio(math.exp(logs.mean()))
    return _around(logs.mean(), logs.var(ddof=1) / len(logs), len(logs) - 1)


def independent_ratio(a: Sequence[float], b: Sequence[float]) -> Ratio:
    """Welch's interval. A side of one run is taken to vary as the other side does."""
    sides = [np.log(a), np.log(b)]
    mean = sides[1].mean() - sides[0].mean()
    fewer, more = sorted(sides, key=len)
    if len(more) < 2:
        return Ratio(math.exp(mean))
    if len(fewer) < 2:
        return _around(mean, more.var(ddof=1) * (1 + 1 / len(more)), len(more) - 1)
    variances = np.array([side.var(ddof=1) / len(side) for side in sides])
    spread = (variances**2 / [len(side) - 1 for side in sides]).sum()
    return _around(mean, variances.sum(), variances.sum() ** 2 / spread if spread else 1)


def student_quantile(freedom: float) -> float:
    """How many standard errors hold `CONFIDENCE` of Student's t, either side of zero."""
    # With t = sqrt(freedom) * tan(angle), the density is a power of the angle's cosine.
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges[1:]))


def _around(mean: float, variance: float, freedom: float) -> Ratio:
    margin = min(student_quantile(freedom) * math.sqrt(variance), _WIDEST)
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))
