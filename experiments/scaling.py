"""How does a step scale with the workers over a slow link, on each route for sparse gradients?

    python experiments/scaling.py --workers=1,2,4,8 --plot=scaling.png
    python experiments/scaling.py --cases=transformer_tiny:all,transformer_tiny:none --workers=1,2

A case is `table:ROWS`, an 8192 x 512 embedding of which each worker looks up ROWS random rows, or
`MODEL:SHARING` for a Transformer. The route `raw` is the baseline: it gathers a sparse gradient's
rows as they come, repeats and all, as Horovod does by default.

The workers share one rate-limited link; local_jobs.py says what that needs.
"""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any

import local_jobs
import presenting
from absl import app, flags

import kerasperf as kp
from kerasperf.distribute import job

CASES = flags.DEFINE_list("cases", "table:14336,table:256", "What to train.")
WORKERS = flags.DEFINE_list("workers", "1,2,4,8", "The sizes of job to run.")
ROUTES = flags.DEFINE_list("routes", "raw,dense,gather,auto", "The routes to compare.")
RATE = flags.DEFINE_string("rate", "4gbit", "The link's rate, as tc writes it; empty for no limit.")
ENGINE = flags.DEFINE_string("engine", "auto", "As for kp.init.")
STEPS = flags.DEFINE_integer("steps", 3, "Timed steps in a round.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Times that the routes take turns.", lower_bound=1)

TABLE, BATCH_SIZE, LENGTH = (8192, 512), 16, 32


def raw_gathering_sgd() -> Any:
    """Returns the baseline's optimizer. It counts the bytes of one step, as the exchange does."""
    import keras
    import tensorflow as tf

    engine = job.engine()

    class RawGathering(keras.optimizers.SGD):
        step_bytes = 0.0

        def apply(self, grads: Any, trainable_variables: Any = None) -> None:
            dense = [g for g in grads if not isinstance(g, tf.IndexedSlices)]
            sums = iter(engine.allreduce(dense, "raw"))
            moved, averages = 2 * sum(4 * g.shape.num_elements() for g in dense), []
            for i, g in enumerate(grads):
                if not isinstance(g, tf.IndexedSlices):
                    averages.append(next(sums) / engine.size)
                    continue
                moved += engine.size * g.values.shape[0] * (4 * g.values.shape[1] + 4)
                values = engine.allgather(g.values / engine.size, f"raw.{i}.values")
                rows = engine.allgather(g.indices, f"raw.{i}.rows")
                averages.append(tf.IndexedSlices(values, rows, g.dense_shape))
            self.step_bytes = moved * (engine.size - 1) / engine.size
            super().apply(averages, trainable_variables)

    return RawGathering(1e-3)


def build(case: str) -> tuple[Any, Any, Any, int]:
    """Returns a case's model, loss and endless data, and the objects in a batch."""
    import keras
    import tensorflow as tf

    name, _, option = case.partition(":")
    if name != "table":
        model = kp.models.create(name, sharing=option or "all")
        data = kp.data.text.synthetic_text(BATCH_SIZE, LENGTH, model.vocabulary_size)
        return model, kp.models.TokenCrossentropy(), data, 2 * BATCH_SIZE * LENGTH
    shape = (BATCH_SIZE, int(option) // BATCH_SIZE)
    rows = tf.random.stateless_uniform(shape, [0, kp.rank()], 0, TABLE[0], tf.int32)
    layers = [keras.layers.Embedding(*TABLE), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input(shape[1:], dtype="int32"), *layers])
    data = tf.data.Dataset.from_tensors((rows, tf.ones((BATCH_SIZE, TABLE[1])))).repeat()
    return model, "mse", data, shape[0] * shape[1]


def measure(case: str) -> list[dict[str, Any]]:
    """Runs in every worker. The routes take turns, so that a drifting machine slows all alike."""
    import keras

    runs = {}
    for route in ROUTES.value if kp.size() > 1 else ["dense"]:
        model, loss, data, objects = build(case)
        optimizer = keras.optimizers.SGD(1e-3)
        ours = route != "raw"
        model.compile(
            kp.DistributedOptimizer(optimizer, sparse=route) if ours else raw_gathering_sgd(), loss
        )
        runs[route] = model, data
    seconds: dict[str, list[float]] = {route: [] for route in runs}
    for _ in range(ROUNDS.value):
        for route, (model, data) in runs.items():
            timer = kp.callbacks.Throughput(warmup_steps=1)
            options = {"shuffle": False, "verbose": 0, "callbacks": [timer]}
            with kp.alone() if route == "raw" else contextlib.nullcontext():  # it exchanges itself
                model.fit(data, steps_per_epoch=STEPS.value + 1, **options)
            seconds[route].append(timer.summary["step_seconds"]["mean"])
    rows = []
    for route, (model, _) in runs.items():
        report = None if route == "raw" else model.optimizer.exchange_report()
        moved = getattr(model.optimizer, "step_bytes", 0)
        row = {"case": case, "route": route, "workers": kp.size(), "objects": objects * kp.size()}
        row["seconds"] = statistics.median(seconds[route])
        rows.append({**row, "bytes": report["bytes"] / report["exchanges"] if report else moved})
    return rows


def show(found: list[dict[str, Any]]) -> None:
    alone = {row["case"]: row["seconds"] for row in found if row["workers"] == 1}
    rows = [
        {
            "case": row["case"],
            "route": row["route"] if row["workers"] > 1 else None,
            "workers": row["workers"],
            "global batch": BATCH_SIZE * row["workers"],
            "s/step": row["seconds"],
            "objects/s": row["objects"] / row["seconds"],
            "samples/s": BATCH_SIZE * row["workers"] / row["seconds"],
            "efficiency": alone[row["case"]] / row["seconds"] if alone else None,
            "MB/step": row["bytes"] / 1e6,
        }
        for row in sorted(found, key=lambda row: row["case"])
    ]
    title = f"Scaling over a link of {RATE.value or 'any rate'}"
    presenting.table(title, rows, {"objects/s": ".0f", "efficiency": ".0%", "MB/step": ".2f"})
    lines = [
        {**row, "line": f"{row['case']}, {route}"}
        for row in rows
        for route in ([row["route"]] if row["route"] else ROUTES.value)
    ]
    presenting.plot(title, lines, "workers", "s/step", series="line", log=["s/step"])


def main(_: Sequence[str]) -> None:
    if local_jobs.is_worker():
        kp.init("float32")
        local_jobs.hand_back([row for case in CASES.value for row in measure(case)])
        return
    if RATE.value:
        local_jobs.enter_private_network()
    options = {"engine": ENGINE.value, "isolate": not RATE.value}
    with local_jobs.link(RATE.value):
        show([row for size in WORKERS.value for row in local_jobs.run(int(size), **options)])


if __name__ == "__main__":
    app.run(main)
