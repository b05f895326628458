"""Does reading real images slow the training step?

    python experiments/real_input.py --data_dir=DIR --plot=input.png

One model trains on real and on synthetic batches in turn. The real pipeline refills its buffer
during the step that drew from it, so a turn of N steps pays for decoding N batches.
"""

import statistics
import time
from collections.abc import Sequence

from absl import app, flags
from rich.console import Console
from rich.table import Table

import kerasperf as kp
from kerasperf.runtime.errors import import_extra

DATA_DIR = flags.DEFINE_string("data_dir", None, "Class folders or TFRecords.", required=True)
MODEL = flags.DEFINE_string("model", "resnet50", "An image model's name.")
PRECISION = flags.DEFINE_string("precision", "float32", "As for kp.init.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 16, "Images in a step.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 5, "Steps in a turn.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 6, "Turns of each.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "An image file to draw the rates in.")


def measure() -> dict[str, list[float]]:
    """Images a second, for each source and turn."""
    from kerasperf.data.images import synthetic_images
    from kerasperf.tasks import presets, task, training

    config = presets.configure(
        MODEL.value, data_dir=DATA_DIR.value, batch_size=BATCH_SIZE.value, precision=PRECISION.value
    )
    images = task.create(config)
    real = images.training_data().dataset
    model = images.create_model()
    training.compile_model(images, model, "sgd")
    model.make_train_function()
    synthetic = synthetic_images(
        kp.data.images.ImageTransform(size=model.input_shape[1]),
        BATCH_SIZE.value,
        model.output_shape[-1],
        real.element_spec[0].dtype.name,
        soft_labels=config.mixup > 0,
    )
    sources = {"real": iter(real), "synthetic": iter(synthetic)}
    rates: dict[str, list[float]] = {name: [] for name in sources}
    for _ in range(ROUNDS.value + 1):
        for name, batches in sources.items():
            start = time.perf_counter()
            for _ in range(STEPS.value):
                float(model.train_function(batches)["loss"])
            rates[name].append(STEPS.value * BATCH_SIZE.value / (time.perf_counter() - start))
    return {name: found[1:] for name, found in rates.items()}


def main(_: Sequence[str]) -> None:
    pyplot = import_extra("matplotlib.pyplot", "report", "--plot") if PLOT.value else None
    kp.init(PRECISION.value)
    rates = measure()
    table = Table("data", "images/s", "range", "of synthetic", title=MODEL.value)
    for name, found in rates.items():
        ratio = statistics.median(a / b for a, b in zip(found, rates["synthetic"], strict=True))
        spread = f"{min(found):.2f}-{max(found):.2f}"
        table.add_row(name, f"{statistics.median(found):.2f}", spread, f"{ratio:.1%}")
    Console().print(table)
    if pyplot:
        for name, found in rates.items():
            pyplot.plot(found, "o-", label=name)
        pyplot.gca().set(xlabel="turn", ylabel="images a second", ylim=0)
        pyplot.legend()
        pyplot.savefig(PLOT.value)


if __name__ == "__main__":
    app.run(main)
