"""What do the exchange, the optimizer's wrapper and the Throughput callback cost?

    python experiments/overheads.py --plot=overheads.png
    kerasperf launch --workers=2 --isolate experiments/overheads.py

Alone, it times the wrapper and the callback. A cost of 1% is lost in the noise of a whole step, so
each is timed by itself and set against the step. In a Horovod job, it times our exchange of
ResNet50's gradients against Horovod's bare grouped allreduce of the same tensors.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags
from rich.console import Console
from rich.table import Table

import kerasperf as kp
from kerasperf.distribute import job
from kerasperf.runtime.errors import import_extra

ROUNDS = flags.DEFINE_integer("rounds", 40, "Timings of each, in turn.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Of the ResNet50 step.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "An image file to draw the times in.")

Row = tuple[str, float, float, str]  # what, seconds with it, seconds without, the verdict


def in_turn(*actions: Callable[[], Any], rounds: int) -> list[float]:
    """The median seconds of each action, after two untimed calls."""
    seconds: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds + 2):
        for action, times in zip(actions, seconds, strict=True):
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[2:]) for times in seconds]


def with_fresh_gradients(model: Any, use: Callable[[list[Any]], Any]) -> Callable[[], Any]:
    """Like a backward pass, it makes new tensors each time, which `use` may overwrite."""
    import tensorflow as tf

    def run(value: Any) -> Any:
        return use([tf.fill(weight.shape, value) for weight in model.trainable_weights])

    traced = tf.function(run, autograph=False)
    return lambda: traced(tf.constant(1e-3))


def exchange() -> list[Row]:
    import horovod.tensorflow as hvd

    from kerasperf.distribute.exchange import Exchange, Slot
    from kerasperf.distribute.replicas import spec_of

    model = kp.models.create("resnet50")
    slots = [Slot(weight.path, spec_of(weight), False) for weight in model.trainable_weights]
    average = Exchange(job.engine(), "timed", slots)
    ours, bare, making = in_turn(
        with_fresh_gradients(model, lambda gradients: average(gradients, 1, 1, 1)),
        with_fresh_gradients(
            model, lambda gradients: hvd.grouped_allreduce(gradients, name="bare")
        ),
        with_fresh_gradients(model, lambda gradients: gradients),
        rounds=ROUNDS.value,
    )
    ours, bare = ours - making, bare - making
    return [(f"exchange, {kp.size()} workers", ours, bare, f"{ours / bare:.2f}x bare Horovod")]


def wrapper() -> list[Row]:
    import keras

    model = kp.models.create("resnet50")
    kp.compile(model, "sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch = np.ones((BATCH_SIZE.value, 224, 224, 3), "f4"), np.zeros(BATCH_SIZE.value, "i4")
    (step,) = in_turn(lambda: model.train_on_batch(*batch), rounds=5)

    class Updating(keras.Model):
        """Has ResNet50's weights and statistics, and a step that only updates them."""

        def __init__(self, optimizer: Any) -> None:
            super().__init__()
            self.resnet = model
            self.compile(optimizer)
            self.run = with_fresh_gradients(model, self.update)

        def update(self, gradients: list[Any]) -> None:
            self.optimizer.scale_loss(1.0)
            self.optimizer.apply(gradients, self.trainable_weights)

    def sgd() -> Any:
        return keras.optimizers.SGD(1e-3, momentum=0.9)

    optimizers = [kp.DistributedOptimizer(sgd(), scale) for scale in (None, "dynamic")]
    runs = [Updating(optimizer).run for optimizer in (sgd(), *optimizers)]
    plain, *wrapped = in_turn(*runs, rounds=ROUNDS.value)
    return [
        (name, seconds, plain, f"{(seconds - plain) / step:+.2%} of a {step:.2f} s ResNet50 step")
        for name, seconds in zip(["wrapper", "wrapper, scaling"], wrapped, strict=True)
    ]


def callback() -> list[Row]:
    import tempfile

    import keras
    import tensorflow as tf

    steps = 500
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    kp.compile(model, "sgd", "mse")
    data = tf.data.Dataset.from_tensors((tf.ones((8, 4)), tf.ones((8, 1)))).repeat(steps)
    with tempfile.TemporaryDirectory() as folder:
        timed, plain = in_turn(
            lambda: model.fit(
                data, shuffle=False, verbose=0, callbacks=[kp.callbacks.Throughput(folder)]
            ),
            lambda: model.fit(data, shuffle=False, verbose=0),
            rounds=5,
        )
    timed, plain = timed / steps, plain / steps
    return [("Throughput", timed, plain, f"{(timed - plain) / 0.05:+.2%} of a 50 ms step")]


def main(_: Sequence[str]) -> None:
    pyplot = import_extra("matplotlib.pyplot", "report", "--plot") if PLOT.value else None
    kp.init("float32", engine="horovod" if job.in_job() else "auto")
    rows = exchange() if kp.size() > 1 else wrapper() + callback()
    if kp.rank() > 0:
        return
    table = Table("", "with, ms", "baseline, ms", "cost")
    for name, ours, baseline, verdict in rows:
        table.add_row(name, f"{ours * 1e3:.2f}", f"{baseline * 1e3:.2f}", verdict)
    Console(width=110).print(table)
    if pyplot:
        pyplot.barh([row[0] for row in rows], [(row[1] - row[2]) * 1e3 for row in rows])
        pyplot.xlabel("milliseconds added to a step")
        pyplot.savefig(PLOT.value, bbox_inches="tight")


if __name__ == "__main__":
    app.run(main)
