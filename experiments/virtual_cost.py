"""What do the same bits cost? Times a step with a process for each virtual worker, and without.

    python experiments/virtual_cost.py
    KERAS_BACKEND=jax python experiments/virtual_cost.py --workers=4

The two models take turns in the same processes, and the ratio is the median of the turns' ratios.
"""

import statistics
from collections.abc import Sequence
from typing import Any

import local_jobs
import numpy as np
import presenting
from absl import app, flags

import kerasperf as kp
from kerasperf.distribute import job

MODELS = flags.DEFINE_list("models", "resnet20,transformer_tiny", "What to train.")
WORKERS = flags.DEFINE_integer("workers", 2, "The processes, and the virtual workers.")
ENGINE = flags.DEFINE_string("engine", "auto", "As for kp.init.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Each worker's.")
STEPS = flags.DEFINE_integer("steps", 4, "Timed steps in a turn.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 7, "Times that the two take turns.", lower_bound=1)


def build(name: str) -> tuple[Any, tuple[Any, Any]]:
    """A compiled model, and arrays for one turn."""
    import keras

    rng, model = np.random.default_rng(0), kp.models.create(name)
    rows = BATCH_SIZE.value * kp.size() * (STEPS.value + 1)
    if hasattr(model, "vocabulary_size"):
        source, target = rng.integers(4, model.vocabulary_size, (2, rows, 32), "int32")
        kp.compile(model, "adam", kp.models.TokenCrossentropy())
        return model, ((source, target), target)
    kp.compile(model, "sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, (rng.random((rows, *model.input_shape[1:]), "float32"), rng.integers(0, 10, rows))


def measure(name: str) -> dict[str, Any]:
    ways = {"ordinary": None, "virtual": job.Virtual(kp.size(), is_exact=True)}
    built, seconds = {way: build(name) for way in ways}, {way: list[float]() for way in ways}
    for _ in range(ROUNDS.value):
        for way, (model, data) in built.items():
            job.set_virtual(ways[way])
            timer = kp.callbacks.Throughput(warmup_steps=1, verbose=False)
            model.fit(*data, batch_size=BATCH_SIZE.value, verbose=0, callbacks=[timer])
            seconds[way].append(timer.summary["step_seconds"]["mean"])
    ratios = np.divide(seconds["virtual"], seconds["ordinary"])
    medians = {f"{way} ms": 1000 * statistics.median(own) for way, own in seconds.items()}
    row = {"model": name, "engine": job.engine().name, **medians}
    return {**row, "ratio": np.median(ratios), "lowest": ratios.min(), "highest": ratios.max()}


def main(_: Sequence[str]) -> None:
    if local_jobs.is_worker():
        kp.init("float32")
        local_jobs.hand_back([measure(name) for name in MODELS.value])
        return
    rows = local_jobs.run(WORKERS.value, engine=ENGINE.value)
    formats = dict.fromkeys(("ratio", "lowest", "highest"), ".2f")
    presenting.table(f"A step of {WORKERS.value} workers", rows, formats)


if __name__ == "__main__":
    app.run(main)
