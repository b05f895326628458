"""How long does training wait for a checkpoint?

    python experiments/checkpoint_cost.py --model=resnet50 --minutes=10

It times all that `Checkpoint` does after each step of a short `fit`, with the preset's optimizer.
Saves take turns: after one the step goes on once the state is copied, and after the next it also
waits for the write. A save's cost does not depend on the batch, so a small one is used. The steps
beside a write share the cores with it, and what they lose is counted too.
"""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import presenting
from absl import app, flags

import kerasperf as kp
from kerasperf.runs import presets
from kerasperf.runtime import background

MODEL = flags.DEFINE_string("model", "resnet50", "One of kp.models.names().")
MINUTES = flags.DEFINE_float("minutes", 10, "The time between checkpoints.")
SAVES = flags.DEFINE_integer("saves", 5, "How many of each kind are timed.", lower_bound=1)
FOLDER = flags.DEFINE_string("folder", None, "A folder on the disk to try; else a temporary one.")

EVERY = 3


def measure(folder: Path) -> list[presenting.Row]:
    from kerasperf.callbacks.checkpoint.fit_loop import as_numbers
    from kerasperf.runs import training

    ends: list[float] = []
    pauses: list[float] = []

    class TimedCheckpoint(kp.callbacks.Checkpoint):
        def _after_step(self, batch: int, logs: Any) -> None:
            as_numbers(logs)  # waits for the device
            ends.append(time.perf_counter())
            super()._after_step(batch, logs)
            if len(ends) % (2 * EVERY) == 0:
                background.finish()
            pauses.append(time.perf_counter() - ends[-1])

    steps = EVERY * (2 * SAVES.value + 2)  # the first save and the last are not counted
    config = presets.configure(MODEL.value, batch_size=2, steps=steps, warmup_steps=1)
    training.benchmark(config, [TimedCheckpoint(folder, EVERY)])

    def timed(first: int) -> tuple[list[float], float]:
        """The pauses of every other save, and the usual time from its end to the next save."""
        saves = range(first - 1, steps - EVERY, 2 * EVERY)
        stretches = [ends[save + EVERY] - ends[save] - pauses[save] for save in saves]
        return [pauses[save] for save in saves], statistics.median(stretches)

    kinds = {"the write": timed(2 * EVERY), "the copy": timed(3 * EVERY)}
    whole, undisturbed = statistics.median(kinds["the write"][0]), kinds["the write"][1]
    return [
        {
            "the step waits for": kind,
            "file, MiB": max(path.stat().st_size for path in folder.iterdir()) / 2**20,
            "median pause, s": statistics.median(own),
            "longest pause, s": max(own),
            "of the write's": statistics.median(own) / whole,
            "later steps lose, s": stretch - undisturbed,
            "share of the run": (max(own) + max(0, stretch - undisturbed)) / (60 * MINUTES.value),
        }
        for kind, (own, stretch) in kinds.items()
    ]


def main(_: Sequence[str]) -> None:
    kp.init()
    with tempfile.TemporaryDirectory(dir=FOLDER.value) as folder:
        rows = measure(Path(folder))
    title = f"{MODEL.value}, with a checkpoint every {MINUTES.value:g} minutes"
    presenting.table(title, rows, {"share of the run": ".3%", "of the write's": ".0%"})
    presenting.plot(title, rows, x="the step waits for", y="median pause, s")


if __name__ == "__main__":
    app.run(main)
