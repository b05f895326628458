"""Does a run that is killed again and again end on the weights of one that is left alone?

    python experiments/kills.py -- --model=transformer_tiny --train_source=... --steps=120

The words after `--` go to `kerasperf train`. Each kill is a SIGKILL, to the whole job or to one
worker, at a seeded moment: some time after a random checkpoint, or while one is being written.
"""

import contextlib
import io
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped]
import presenting
import psutil
from absl import app, flags

KILLS = flags.DEFINE_integer("kills", 10, "For each number of workers.", lower_bound=1)
WORKERS = flags.DEFINE_list("workers", "1,2", "The sizes of the jobs.")
SEED = flags.DEFINE_integer("seed", 0, "Chooses the moments.")

EVERY = 3  # steps between checkpoints
WRITE_SHARE = 0.4


def start(arguments: Sequence[str], run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "kerasperf", "train", *arguments, f"--results_dir={run}"]
    with open(run.with_suffix(".log"), "ab") as log:
        return subprocess.Popen(
            [*command, f"--checkpoint_every={EVERY}"],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def finish(arguments: Sequence[str], run: Path) -> dict[str, Any]:
    if start(arguments, run).wait():
        raise SystemExit(run.with_suffix(".log").read_text())
    return json.loads((run / "summary.json").read_text())


def saved_step(run: Path) -> int:
    return max((int(path.name.split("-")[1]) for path in run.glob("checkpoints/step-*")), default=0)


def partials(run: Path) -> set[Path]:
    return set(run.glob("checkpoints/.partial-*"))


def kill_once(
    arguments: Sequence[str], run: Path, step: int, step_seconds: float, chance: random.Random
) -> tuple[bool, bool]:
    """Returns whether the job was still running, and whether a write was cut short."""
    in_write, alone, place, delay = (chance.random() for _ in range(4))
    earlier, process = partials(run), start(arguments, run)

    def wait_for(condition: Callable[[], Any], pause: float) -> None:
        while process.poll() is None and not condition():
            time.sleep(pause)

    step = max(step, saved_step(run) + 1)
    wait_for(lambda: saved_step(run) >= step, 0.02)
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        below = psutil.Process(process.pid).children(recursive=True)
        workers = [one.pid for one in below if "train" in one.cmdline()]
        if in_write < WRITE_SHARE:
            wait_for(lambda: partials(run) - earlier, 0.001)
        else:
            time.sleep(delay * EVERY * step_seconds)
        if workers and alone < 0.5 and in_write >= WRITE_SHARE:
            os.kill(workers[int(place * len(workers))], signal.SIGKILL)
        else:
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait() != 0, bool(partials(run) - earlier)


def stored_bits(run: Path) -> dict[str, bytes]:
    """The weights and the optimizer's variables in the run's model."""
    with zipfile.ZipFile(run / "model.keras") as archive:
        weights = h5py.File(io.BytesIO(archive.read("model.weights.h5")))
    names: list[str] = []
    weights.visit(names.append)
    return {n: weights[n][()].tobytes() for n in names if isinstance(weights[n], h5py.Dataset)}


def try_job(arguments: Sequence[str], workers: int, folder: Path) -> presenting.Row:
    arguments, chance = [*arguments, f"--workers={workers}"], random.Random(SEED.value + workers)
    whole, run = folder / "whole", folder / "killed"
    summary = finish(arguments, whole)
    steps, seconds = summary["steps"], summary["step_seconds"]["median"]
    # The last stretch is spared, so that a job does not end before its kill.
    moments = sorted(chance.randint(1, int(0.7 * steps)) for _ in range(KILLS.value))
    kills = [kill_once(arguments, run, step, seconds, chance) for step in moments]
    finish(arguments, run)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = [line["step"] for line in lines if "step" in line]
    return {
        "workers": workers,
        "steps": steps,
        "kills": sum(hit for hit, _ in kills),
        "during a write": sum(cut for _, cut in kills),
        "same bits": stored_bits(run) == stored_bits(whole),
        "each step logged once": logged == list(range(1, steps + 1)),
    }


def main(words: Sequence[str]) -> int:
    rows = []
    for workers in WORKERS.value:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(try_job(words[1:], int(workers), Path(folder)))
    presenting.table("Killed runs against one that was left alone", rows)
    presenting.plot("Kills", rows, x="workers", y=["kills", "during a write"])
    is_right = [row["same bits"] and row["each step logged once"] for row in rows]
    return int(not all(is_right) or any(row["kills"] < KILLS.value for row in rows))


if __name__ == "__main__":
    app.run(main)
