"""How does a step scale with the workers over a slow link, on each route for sparse gradients?

    python experiments/scaling.py --workers=1,2,4,8 --plot=scaling.png
    python experiments/scaling.py --cases=transformer_tiny:all,transformer_tiny:none --workers=1,2

A case is `table:ROWS`, an 8192 x 512 embedding of which each worker looks up ROWS random rows, or
`MODEL:SHARING` for a Transformer. The route `raw` is the baseline: it gathers a sparse gradient's
rows as they come, repeats and all, as Horovod does by default.

The workers share one rate-limited loopback in a private network namespace. That needs Linux,
iproute2's `tc`, and root or user namespaces.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags
from rich.console import Console
from rich.table import Table

import kerasperf as kp
from kerasperf.distribute import isolation, job, launcher
from kerasperf.runtime.errors import import_extra

CASES = flags.DEFINE_list("cases", "table:14336,table:256", "What to train.")
WORKERS = flags.DEFINE_list("workers", "1,2,4,8", "The sizes of job to run.")
ROUTES = flags.DEFINE_list("routes", "raw,dense,gather,auto", "The routes to compare.")
RATE = flags.DEFINE_string("rate", "4gbit", "The link's rate, as tc writes it; empty for no limit.")
ENGINE = flags.DEFINE_string("engine", "auto", "As for kp.init.")
STEPS = flags.DEFINE_integer("steps", 3, "Timed steps in a round.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Times that the routes take turns.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "An image file to draw the step times in.")
OUTPUT = flags.DEFINE_string("worker_output", None, "Set in the workers, for their results.")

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


def limit_link() -> None:
    if not shutil.which("tc") or not isolation.isolate():
        raise SystemExit("Limiting the link needs tc and a network namespace. Try --rate=.")
    limit = ["tbf", "rate", RATE.value, "burst", "1mb", "latency", "200ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)


def show(rows: list[dict[str, Any]]) -> None:
    columns = ["route", "workers", "global batch", "s/step", "objects/s", "samples/s"]
    for case in CASES.value:
        table = Table(*columns, "efficiency", "MB/step", title=f"{case}, link {RATE.value}")
        own = [row for row in rows if row["case"] == case]
        alone = next((row["seconds"] for row in own if row["workers"] == 1), None)
        for row in own:
            batch, seconds = BATCH_SIZE * row["workers"], row["seconds"]
            rates = f"{row['objects'] / seconds:.0f}", f"{batch / seconds:.1f}"
            route = row["route"] if row["workers"] > 1 else ""
            efficiency = "" if alone is None else f"{alone / seconds:.0%}"
            cells = route, str(row["workers"]), str(batch), f"{seconds:.3f}", *rates
            table.add_row(*cells, efficiency, f"{row['bytes'] / 1e6:.2f}")
        Console(width=110).print(table)


def plot(pyplot: Any, rows: list[dict[str, Any]]) -> None:
    count = len(CASES.value)
    _, axes = pyplot.subplots(1, count, figsize=(5 * count, 4), squeeze=False, layout="tight")
    for case, chart in zip(CASES.value, axes[0], strict=True):
        for route in ROUTES.value:
            own = [
                r for r in rows if r["case"] == case and (r["route"] == route or r["workers"] == 1)
            ]
            chart.plot([r["workers"] for r in own], [r["seconds"] for r in own], "o-", label=route)
        chart.set(title=case, xlabel="workers", ylabel="seconds a step", yscale="log")
        chart.legend()
    pyplot.savefig(PLOT.value)


def main(_: Sequence[str]) -> None:
    if OUTPUT.value:
        kp.init("float32")
        rows = [row for case in CASES.value for row in measure(case)]
        if kp.rank() == 0:
            Path(OUTPUT.value).write_text(json.dumps(rows))
        return
    if RATE.value:
        limit_link()
    pyplot = import_extra("matplotlib.pyplot", "report", "--plot") if PLOT.value else None
    rows = []
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, *sys.argv, f"--worker_output={output.name}"]
        for workers in map(int, WORKERS.value):
            if launcher.launch(command, workers, engine=ENGINE.value, isolate=not RATE.value):
                raise SystemExit(f"The job of {workers} workers failed.")
            rows += json.loads(Path(output.name).read_text())
    show(rows)
    if pyplot:
        plot(pyplot, rows)


if __name__ == "__main__":
    app.run(main)
