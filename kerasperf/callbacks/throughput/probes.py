"""Short timings that are taken once training is over. They change no state of the model."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import keras
import psutil

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.measuring import CompiledStep
from kerasperf.backend.interface.steps import Batch

_REPEATS = 3


def peak_flops(dtype: str, budget_seconds: float) -> float:
    """The best FLOP/s of a square matrix product, at sizes that grow while the time lasts."""
    best = 0.0
    for side, multiply in backend.measuring.square_products(dtype):
        seconds = _least_seconds(multiply)
        best = max(best, 2 * side**3 / seconds)
        budget_seconds -= _REPEATS * seconds
        if 8 * _REPEATS * seconds > budget_seconds:
            break
    return best


def bare_step_seconds(model: keras.Model, step: CompiledStep, elements: Sequence[Batch]) -> float:
    """The median time of a step that XLA has compiled for these elements already."""
    variables = [*model.variables, *(model.optimizer.variables if model.optimizer else ())]
    copied = 4 * sum(math.prod(variable.shape) for variable in variables)
    is_short_of_memory = Adapter.of(model).rewrite is not None
    if is_short_of_memory or 2 * copied > psutil.virtual_memory().available:
        return math.nan
    times = []
    for element in elements:
        if (run := step.rerun(element)) is None:
            return math.nan
        steps = len(backend.measuring.batches_in(model, element, values=False))
        times.append(_least_seconds(run) / steps)
        del run  # and its copies, before the next are made
    return statistics.median(times) if times else math.nan


def _least_seconds(function: Callable[[], None]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)
