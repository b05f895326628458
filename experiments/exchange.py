"""How long does each engine take to average a model's gradients, and to begin an epoch?

    python experiments/exchange.py

The link is free, so this is the cost in cores. Each engine has a job of its own, and the jobs take
turns. An epoch's start is what an epoch of a tiny model costs beyond its steps.
"""

import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

import local_jobs
import numpy as np
import presenting
import turns
from absl import app, flags

import kerasperf as kp
from kerasperf import backend
from kerasperf.distribute import job

MODEL = flags.DEFINE_string("model", "resnet50", "Whose gradients are averaged.")
WORKERS = flags.DEFINE_integer("workers", 2, "In each job.", lower_bound=2)
ENGINES = flags.DEFINE_list("engines", "horovod,tensorflow,jax", "The first is the baseline.")
ROUNDS = flags.DEFINE_integer("rounds", 2, "Jobs of each engine.", lower_bound=1)
_EXCHANGES, _EPOCHS, _STEPS = 15, 6, 20


def exchange_seconds() -> float:
    from keras import ops

    from kerasperf.distribute.exchange.exchange import Slot
    from kerasperf.distribute.replicas import spec_of

    weights = kp.models.create(MODEL.value).trainable_weights
    slots = [Slot(weight.path, *spec_of(weight), False) for weight in weights]
    exchange = job.engine().exchange("timed", slots)

    def run(one: Any) -> Any:
        """Like a backward pass, it makes new tensors each time."""
        return exchange([ops.broadcast_to(one, slot.shape) for slot in slots], one, one, one)

    traced, one = backend.tensors.traced(run), ops.ones(())
    work = {"exchange": lambda: [ops.convert_to_numpy(t) for t in traced(one)[-1:]]}
    return statistics.median(turns.seconds_in_turns(work, _EXCHANGES)["exchange"])


def epoch_start_seconds() -> float:
    import keras

    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    kp.compile(model, "sgd", "mse")
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.time())
    )
    x = np.random.default_rng(0).random((4 * _STEPS * kp.size(), 8), "float32")
    model.fit(x, x[:, :1], 4, epochs=_EPOCHS, callbacks=[clock], verbose=0)
    gaps = np.diff(ends)
    return float(np.median(gaps[_STEPS - 1 :: _STEPS]) - np.median(gaps))


def main(_: Sequence[str]) -> None:
    if local_jobs.is_worker():
        kp.init("float32")
        local_jobs.hand_back([exchange_seconds(), epoch_start_seconds()])
        return
    found: dict[str, list[Any]] = {engine: [] for engine in ENGINES.value}
    for _round in range(ROUNDS.value):
        for engine, results in found.items():
            os.environ["KERAS_BACKEND"] = "jax" if engine == "jax" else "tensorflow"
            results.append(local_jobs.run(WORKERS.value, engine=engine, isolate=True))
    medians = {engine: np.median(results, axis=0).tolist() for engine, results in found.items()}
    first = medians[ENGINES.value[0]][0]
    rows = [
        {"engine": engine, "exchange, s": s, "of the first": s / first, "epoch's start, s": start}
        for engine, (s, start) in medians.items()
    ]
    presenting.table(f"{MODEL.value} on {WORKERS.value} workers", rows)


if __name__ == "__main__":
    app.run(main)
