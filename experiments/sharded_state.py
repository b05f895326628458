"""How much of Adam's state does each worker keep when it is sharded?

    python experiments/sharded_state.py

The weights are compared with those of stock Keras in one process, on the whole batch.
"""

import os
from collections.abc import Sequence
from typing import Any

import local_jobs
import numpy as np
import presenting
from absl import app, flags

import kerasperf as kp
from kerasperf.distribute import job

WORKERS = flags.DEFINE_integer("workers", 4, "In each job.", lower_bound=2)
ENGINES = flags.DEFINE_list("engines", "horovod,tensorflow,jax", "Each has a job of its own.")
WIDTH = flags.DEFINE_integer("width", 1024, "Of the model's hidden layers.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 20, "Of each fit.", lower_bound=1)
_BATCH = 16  # of each worker


def trained(workers: int, *, is_stock: bool) -> Any:
    """A model that has seen the batches of that many workers."""
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(WIDTH.value, "tanh") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(8)])
    # With a smaller epsilon, Adam turns the rounding of a gradient near zero into a whole step.
    optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-5)
    rows = np.random.default_rng(0).normal(size=(STEPS.value * workers * _BATCH, 72))
    arrays, batch = np.split(rows.astype("float32"), [64], axis=1), workers * _BATCH
    if is_stock:
        model.compile(optimizer, "mse")
    else:
        kp.compile(model, optimizer, "mse", shard_optimizer=True)
        arrays, batch = kp.shard(tuple(arrays)), _BATCH
    model.fit(*arrays, batch, shuffle=False, verbose=0)
    return model


def state_bytes(model: Any) -> int:
    return sum(variable.numpy().nbytes for variable in model.optimizer.variables)


def measure() -> None:
    kp.init("float32")
    workers = kp.size()
    model = trained(workers, is_stock=False)
    largest = max(job.engine().gather_objects(state_bytes(model), "bytes"))
    if kp.rank() == 0:
        with kp.alone():
            stock = trained(workers, is_stock=True)
        pairs = zip(model.get_weights(), stock.get_weights(), strict=True)
        difference = max(float(np.abs(ours - theirs).max()) for ours, theirs in pairs)
        local_jobs.hand_back([largest / state_bytes(stock), difference])


def main(_: Sequence[str]) -> None:
    if local_jobs.is_worker():
        measure()
        return
    columns = "largest share of the state", "weights differ by"
    rows = []
    for engine in ENGINES.value:
        os.environ["KERAS_BACKEND"] = "jax" if engine == "jax" else "tensorflow"
        found = local_jobs.run(WORKERS.value, engine=engine, isolate=True)
        rows.append({"engine": engine, **dict(zip(columns, found, strict=True))})
    presenting.table(f"Adam on {WORKERS.value} workers", rows, {columns[0]: ".2%"})


if __name__ == "__main__":
    app.run(main)
