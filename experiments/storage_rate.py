"""How fast does a model train on TFRecords in an S3 store, against the same files on a disk?

    python experiments/make_tfrecords.py --data_dir=CIFAR10 --output_dir=RECORDS
    python experiments/storage_rate.py --data_dir=RECORDS

It starts the tests' SeaweedFS on loopback, which shares the cores with the training. One model
takes turns on three pipelines: the local files; the store's, through the cache on the disk, which
begins empty; and the store's with no cache, where each record is a request.
"""

import functools
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import presenting
from absl import app, flags

import kerasperf as kp
from kerasperf.runs import presets
from kerasperf.runtime.storage import copies

DATA_DIR = flags.DEFINE_string("data_dir", None, "A local folder of TFRecords.", required=True)
MODEL = flags.DEFINE_string("model", "resnet20", "An image model of kp.models.names().")
PRECISION = flags.DEFINE_string("precision", "float32", "The model's.")
STEPS = flags.DEFINE_integer("steps", 20, "In each turn.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "How many turns each has.", lower_bound=1)

LOCAL = "local files"
REFILL_SECONDS = 2.0  # a pipeline reads ahead after its turn, which must not slow the next one


def measure(url: str) -> list[presenting.Row]:
    from kerasperf import backend
    from kerasperf.runs import optimization, training
    from kerasperf.tasks import task as tasks

    configure = functools.partial(presets.configure, MODEL.value, precision=PRECISION.value)
    sources = {LOCAL: (DATA_DIR.value, "1"), "store, cached": (url, "1"), "store only": (url, "0")}
    pipelines: dict[str, Iterator[Any]] = {}
    opening = {}
    first = tasks.create(configure(data_dir=DATA_DIR.value)).training_data()  # it also imports
    for name, (place, os.environ[copies.CACHE]) in sources.items():
        task, start = tasks.create(configure(data_dir=place)), time.perf_counter()
        pipelines[name] = iter(task.training_data().dataset)
        opening[name] = time.perf_counter() - start
    model = task.create_model()
    training.compile_model(task, model, optimization.create_optimizer(task.config, 10**4, 10**3))
    model.fit(first.dataset, steps_per_epoch=1, shuffle=False, verbose=0)

    def train(batches: Iterator[Any], steps: int) -> float:
        samples, start = 0, time.perf_counter()
        for _ in range(steps):
            batch = next(batches)
            backend.measuring.wait_for_step(model, backend.steps.train(model, [batch]))
            samples += len(batch[0])
        return samples / (time.perf_counter() - start)

    rates: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(ROUNDS.value):
        for name, batches in pipelines.items():
            train(batches, 8)  # uses up what was read ahead
            rates[name].append(train(batches, STEPS.value))
            time.sleep(REFILL_SECONDS)
    return [
        {
            "data": name,
            "opening, s": opening[name],
            "images/s": statistics.median(own),
            "lowest": min(own),
            "highest": max(own),
            "of the local rate": statistics.median(own) / statistics.median(rates[LOCAL]),
        }
        for name, own in rates.items()
    ]


def main(_: Sequence[str]) -> None:
    kp.init(precision=PRECISION.value)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    store = importlib.import_module("object_store")
    url = f"s3://{store.BUCKET}/records"
    with (
        tempfile.TemporaryDirectory() as folder,
        store.Server(folder) as server,
        store.pointed_at(server.port) as client,
    ):
        os.environ["XDG_CACHE_HOME"] = folder
        client.put(f"{DATA_DIR.value}/", url, recursive=True)
        rows = measure(url)
    title = f"{MODEL.value} on TFRecords"
    presenting.table(title, rows, {"of the local rate": ".0%"})
    presenting.plot(title, rows, x="data", y="images/s")


if __name__ == "__main__":
    app.run(main)
