"""Does `fit` find and repair ordinary faults of float16, and what does a healthy run pay?

    python experiments/planted_overflows.py
    KERAS_BACKEND=jax python experiments/planted_overflows.py --only=variance,vae_exp
    python experiments/planted_overflows.py --only=healthy

Each model of planted_overflow_cases.py trains three times from the same weights, on the same
batches: under stock Keras in float32 and in mixed_float16, and under a default `kp.compile`.
The losses are the last epoch's. `Named` is what `kp.find_overflow` says of the first batch.
Beside a gap above 2%, `by hand` is that of stock Keras with the same layers in float32 from the
start. It shows what the rounding of the other layers does to that model.

For a healthy model it times what watching adds to each step, in place, since a difference of two
whole runs would be lost in their noise.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags

import kerasperf as kp

ONLY = flags.DEFINE_list("only", [], "The names of the cases' functions, or `healthy`.")
EPOCHS = flags.DEFINE_integer("epochs", 30, "Of each run.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Of the data and the first weights.")

BATCH_SIZE, LEARNING_RATE, TARGET = 32, 0.02, 0.02


def prepared(make: Callable[..., Any], policy: str, compile_: Callable[..., None]) -> Any:
    import keras

    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(SEED.value)
    case = make(np.random.default_rng(SEED.value))
    steps = EPOCHS.value * len(keras.tree.flatten(case.x)[0]) // BATCH_SIZE
    rate = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, steps)
    compile_(case.model, optimizer=keras.optimizers.Adam(rate), loss=case.loss)
    return case


def last_loss(case: Any) -> float:
    run = case.model.fit(case.x, case.y, BATCH_SIZE, EPOCHS.value, verbose=0, shuffle=False)
    return float(run.history["loss"][-1])


def row_of(title: str, make: Callable[..., Any]) -> list[str]:
    import keras

    from kerasperf.backend.promotion import parts_at, places_of, promote
    from kerasperf.training.overflow import promoted_layers

    expected = last_loss(prepared(make, "float32", keras.Model.compile))
    stock = last_loss(prepared(make, "mixed_float16", keras.Model.compile))
    case = prepared(make, "mixed_float16", kp.compile)
    batch = keras.tree.map_structure(lambda a: a if a is None else a[:BATCH_SIZE], (case.x, case.y))
    named, found = kp.find_overflow(case.model, *batch).layers, last_loss(case)
    gap, remark = found / expected - 1, ""
    if not abs(gap) <= TARGET:
        by_hand = prepared(make, "mixed_float16", keras.Model.compile)
        promote(by_hand.model, parts_at(by_hand.model, places_of(case.model)))
        remark = f", missed (by hand: {last_loss(by_hand) / expected - 1:+.1%})"
    return [
        title,
        ", ".join(named) + " (wrong)" * (case.culprit not in named),
        ", ".join(promoted_layers(case.model)),
        *(f"{loss:.4g}" for loss in (expected, stock, found)),
        f"{gap:+.1%}{remark}",
    ]


def healthy() -> str:
    import keras

    from kerasperf.backend.adapter import Adapter
    from kerasperf.training.overflow import promoted_layers

    keras.config.set_dtype_policy("mixed_float16")
    keras.utils.set_random_seed(SEED.value)
    x = np.random.default_rng(SEED.value).normal(size=(500 * 128, 64)).astype("f4")
    hidden = [keras.layers.Dense(128, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(1)])
    kp.compile(model, "adam", "mse")
    model.make_train_function()
    hooks = model.train_function.hooks
    key = next(key for key in hooks if "overflow" in getattr(key, "__module__", ""))
    watching, own, inner = hooks[key], [], []

    def timed(run: Callable[..., Any], iterator: Any) -> Any:
        def timed_run(batches: Any) -> Any:
            start = time.thread_time()
            logs = run(batches)
            inner.append(time.thread_time() - start)
            return logs

        batches = iter([next(iterator)])  # the wait for a batch is not the watch's
        start = time.thread_time()
        logs = watching(timed_run, batches)
        own.append(time.thread_time() - start - inner[-1])
        return logs

    Adapter.of(model).remove_hook(key)
    Adapter.of(model).add_hook(key, timed)
    model.fit(x, x[:, :1], 128, verbose=0)
    start, first = time.perf_counter(), len(own)
    model.fit(x, x[:, :1], 128, epochs=6, verbose=0)
    step, added = (time.perf_counter() - start) / (len(own) - first), np.mean(own[first:])
    return (
        f"A healthy run promotes {promoted_layers(model) or 'nothing'}. Watching takes "
        f"{1e6 * added:.1f} µs of a step of {1e6 * step:.0f} µs ({added / step:.1%})."
    )


def main(_: Sequence[str]) -> None:
    kp.init()
    from planted_overflow_cases import CASES

    chosen = {title: f for title, f in CASES.items() if f.__name__ in ONLY.value or not ONLY.value}
    if chosen:
        print("| Fault | Named | Moved to float32 | float32 | Stock | kerasperf | Gap |")
        print("|---|---|---|---|---|---|---|")
    for title, make in chosen.items():
        print(f"| {' | '.join(row_of(title, make))} |", flush=True)
    if "healthy" in ONLY.value or not ONLY.value:
        print(healthy())


if __name__ == "__main__":
    app.run(main)
