"""Does a step cost in proportion to the rows that it looks up, or to the table?

    python experiments/big_embeddings.py
    kerasperf launch --workers=2 experiments/big_embeddings.py

Each step looks 256 rows up. The two tables take turns of `fit`, on batches from memory.
"""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import presenting
import turns
from absl import app, flags

import kerasperf as kp

ACCUMULATION = flags.DEFINE_integer("accumulation_steps", 1, "Of an update.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 7, "Turns of each.", lower_bound=1)
_SIZES, _WIDTH, _STEPS = (20_000, 2_000_000), 64, 100


def timer(rows: int, optimizer: Any) -> Callable[[], float]:
    """A call that fits for one turn, and returns the seconds of a step."""
    import keras

    layers = [keras.layers.Embedding(rows, _WIDTH), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    kp.compile(model, optimizer, "mse", accumulation_steps=ACCUMULATION.value)
    x = np.random.default_rng(kp.rank()).integers(0, rows, (64 * (_STEPS + 20), 4), "int32")
    moments = []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            if batch in (19, _STEPS + 19):
                float(logs["loss"])  # waits for the device
                moments.append(time.perf_counter())

    def fit() -> float:
        model.fit(x, np.ones(len(x), "f4"), 64, shuffle=False, verbose=0, callbacks=[Clock()])
        return (moments[-1] - moments[-2]) / _STEPS

    fit()
    return fit


def main(_: Sequence[str]) -> None:
    kp.init("float32")
    from keras.optimizers import SGD, Adagrad

    table = []
    for kind in (SGD, Adagrad, kp.optimizers.LazyAdam):
        fits: list[Callable[[], float]] = []
        gc.collect()  # the last optimizer's tables take gigabytes
        make = functools.partial(kind, 1e-3, global_clipnorm=1.0)
        fits = [timer(rows, make()) for rows in _SIZES]
        small, big = zip(*([fit() for fit in fits] for _ in range(ROUNDS.value)), strict=True)
        table.append(
            {
                "optimizer": kind.__name__,
                "20,000 rows, ms": 1e3 * statistics.median(small),
                "2 million rows, ms": 1e3 * statistics.median(big),
                "times as long": turns.speed_ratio(list(small), list(big)),
            }
        )
    presenting.table(f"A step on {kp.size()} worker(s)", table)


if __name__ == "__main__":
    app.run(main)
