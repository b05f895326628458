"""Measures what a memory budget saves and costs. Each run has a process of its own.

    python experiments/memory_budget.py --part=half --model=resnet50 --batch_size=64
    python experiments/memory_budget.py --part=largest --budget=4GiB
    python experiments/memory_budget.py --part=fitting

"half" trains without a budget, and then within half of that run's peak. "largest" finds the largest
batch of Transformer base that stock Keras trains within the budget, and gives kerasperf multiples
of it. "fitting" times a tiny step, on which the look at each batch costs most.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import peers_keras
import presenting
import turns
from absl import app, flags
from peers_workloads import WORKLOADS, Trial

import kerasperf as kp
from kerasperf.runtime.memory import parse_budget

_PARTS = ("half", "largest", "fitting")
_PART = flags.DEFINE_multi_enum("part", list(_PARTS), _PARTS, "May be repeated.")
_MODEL = flags.DEFINE_enum("model", "resnet50", list(WORKLOADS), "For half.")
_BATCH = flags.DEFINE_integer("batch_size", 64, "For half.")
_STEPS = flags.DEFINE_integer("steps", 4, "For half. The first is not timed.", lower_bound=2)
_BUDGET = flags.DEFINE_string("budget", "4GiB", "For largest.")
_MULTIPLES = flags.DEFINE_multi_integer("multiple", [4, 16], "For largest.")
_PRECISION = flags.DEFINE_string("precision", "float32", "For half and largest.")
_GIB, _TOKENS = 2**30, 64


@dataclasses.dataclass
class _Result:
    peak: int
    seconds: float
    plan: dict[str, Any]
    weights: list[np.ndarray]


def _train(trial: Trial, budget: int | None, is_ours: bool = True) -> _Result:
    if is_ours:
        kp.init(trial.precision)
    import keras

    from kerasperf.training.memory.planner import plan_of

    keras.utils.set_random_seed(0)
    if is_ours:
        model = peers_keras.build_kerasperf(trial, memory_budget=budget)
    else:
        model = peers_keras.build_stock(trial)
    trace = peers_keras.train(model, trial)
    seconds = statistics.median(np.subtract(trace.ends[1:], trace.starts[:-1]))
    return _Result(trace.peak_bytes or 0, seconds, plan_of(model) or {}, model.get_weights())


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _row(name: str, trial: Trial, budget: int | None, result: _Result) -> dict[str, Any]:
    return {
        "run": name,
        "batch": trial.batch_size,
        "budget, GiB": budget and budget / _GIB,
        "peak, GiB": result.peak / _GIB,
        "step, s": result.seconds,
        "blocks": result.plan.get("recomputed_blocks"),
        "micro-batches": result.plan.get("micro_batches"),
    }


def _half() -> list[dict[str, Any]]:
    size = WORKLOADS[_MODEL.value].size
    trial = Trial(_MODEL.value, _PRECISION.value, _BATCH.value, size, _STEPS.value)
    whole = _apart(_train, trial, None)
    half = _apart(_train, trial, whole.peak // 2)
    apart = max(abs(a - b).max() for a, b in zip(whole.weights, half.weights, strict=True))
    more = {"times as long": half.seconds / whole.seconds, "weights differ by": float(apart)}
    return [_row("no plan", trial, None, whole), _row("half", trial, whole.peak // 2, half) | more]


def _largest() -> list[dict[str, Any]]:
    budget = parse_budget(_BUDGET.value)
    assert isinstance(budget, int)
    trial = functools.partial(Trial, "transformer_base", _PRECISION.value, size=_TOKENS, steps=3)
    stock = functools.cache(lambda rows: _apart(_train, trial(rows), None, False))
    fits, fails = 0, None
    while fails is None or fails - fits > max(1, fits // 8):
        rows = max(2 * fits, 8) if fails is None else (fits + fails) // 2
        fits, fails = (rows, fails) if stock(rows).peak <= budget else (fits, rows)
    found = [_row("stock Keras", trial(rows), budget, stock(rows)) for rows in (fits, fails)]
    for larger in (trial(multiple * fails) for multiple in _MULTIPLES.value):
        found.append(_row("kerasperf", larger, budget, _apart(_train, larger, budget)))
    return found


def _fitting() -> list[dict[str, Any]]:
    kp.init("float32")
    import keras

    def fit(length: int | None, budget: str | None) -> Callable[[], Any]:
        layers = keras.layers.Dense(32, "relu"), keras.layers.Dense(1)
        model = keras.Sequential([keras.Input((length, 16)), *layers])
        kp.compile(model, "adam", "mse", memory_budget=budget)
        batch = np.ones((32, 4, 16), "f4"), np.ones((32, 4, 1), "f4")
        options = {"steps_per_epoch": 1000, "shuffle": False, "verbose": 0}
        return lambda: model.fit((same for same in itertools.repeat(batch)), **options)

    rows = []
    for inputs, length in (("fixed", 4), ("of any length", None)):
        seconds = turns.seconds_in_turns({b: fit(length, b) for b in (None, "auto")}, rounds=15)
        ratio = turns.speed_ratio(seconds["auto"], seconds[None])
        rows.append({"inputs": inputs, "ms": min(seconds[None]), "auto, times as fast": ratio})
    return rows


def main(_: Sequence[str]) -> None:
    parts = {"half": _half, "largest": _largest, "fitting": lambda: _apart(_fitting)}
    for part in _PART.value:
        presenting.table(part, parts[part]())


if __name__ == "__main__":
    app.run(main)
