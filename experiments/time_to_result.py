"""How long does `kerasperf train` take to reach a score, here and in an earlier release?

    git worktree add ../released 045dac4
    python experiments/time_to_result.py --before=../released --cifar10=DIR --multi30k=DIR

Each run has its preset, an empty cache, and cores of its own. Its time is from the command's start
to the end of the first epoch whose score is enough, plus one evaluation. The evaluations before
that are left out, since nobody needs them. A run that never gets there has no time.
"""

import concurrent.futures
import itertools
import json
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import presenting
from absl import app, flags

_BEFORE = flags.DEFINE_string("before", None, "The source of the earlier release.", required=True)
_CIFAR10 = flags.DEFINE_string("cifar10", None, "A folder with train/ and val/.")
_MULTI30K = flags.DEFINE_string("multi30k", None, "A folder with train.en, test2016.de and so on.")
_SEEDS = flags.DEFINE_list("seeds", ["0", "1", "2"], "One run of each release for each.")
_AT_ONCE = flags.DEFINE_integer("at_once", 1, "Runs that divide the cores.", lower_bound=1)
_ROOT = Path(__file__).resolve().parents[1]

# Runs the command line of whichever release is on the path, and leaves at the first good score.
_WATCHED = """
import importlib, json, os, sys, time
from kerasperf.cli import commands, main

metric, goal, first_epoch, report = json.loads(sys.argv.pop(1))
join, spent = commands._join, []

def join_and_watch(*given):
    join(*given)
    package = "runs" if os.path.isdir(os.path.dirname(main.__file__) + "/../runs") else "tasks"
    training = importlib.import_module(f"kerasperf.{package}.training")

    def on_epoch_end(self, epoch, logs):
        if epoch + 1 < first_epoch * self.params["epochs"]:
            return
        begun = time.time()
        score = self._task.evaluate(self.model)[metric]
        spent.append(time.time() - begun)
        found = {"epoch": epoch + 1, "score": score, "ended": begun - sum(spent[:-1]) + spent[0]}
        found["is_first"] = len(spent) == 1 and epoch + 1 < self.params["epochs"]
        if score >= goal or epoch + 1 == self.params["epochs"]:
            with open(report, "w") as file:
                json.dump(found, file)
            os._exit(0)

    training._Evaluate.on_epoch_end = on_epoch_end

commands._join = join_and_watch
main.main()
"""
_FIRST_SCORED = 0.6  # of the epochs. A run that is good enough at once is reported as such.


def _tasks() -> dict[str, tuple[str, float, list[str]]]:
    tasks = {}
    if _CIFAR10.value:
        tasks["resnet20"] = "top1", 0.74, [f"--data_dir={Path(_CIFAR10.value).resolve()}"]
    if _MULTI30K.value:
        files = [
            f"--{use}_{side}={Path(_MULTI30K.value, f'{split}.{language}').resolve()}"
            for use, split in (("train", "train"), ("eval", "test2016"))
            for side, language in (("source", "en"), ("target", "de"))
        ]
        tasks["transformer_tiny"] = "bleu", 33.0, files
    return tasks


def _run(source: Path, model: str, seed: str, cores: str) -> dict[str, Any]:
    metric, goal, data = _tasks()[model]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        watch = json.dumps([metric, goal, _FIRST_SCORED, str(report)])
        command = [sys.executable, "-c", _WATCHED, watch, "train", f"--model={model}", *data]
        variables = {**os.environ, "PYTHONPATH": str(source), "XDG_CACHE_HOME": folder}
        started = time.time()
        done = subprocess.run(
            ["taskset", "-c", cores, *command, f"--seed={seed}", "--eval_every=1"],
            cwd=folder,
            env=variables,
            capture_output=True,
            text=True,
        )
        if not report.exists():
            print(f"{model} failed in {source}:\n{done.stderr[-3000:]}", file=sys.stderr)
            sys.exit(1)
        found = json.loads(report.read_text())
    seconds = found["ended"] - started
    row = {"epoch": f"{'≤ ' * found['is_first']}{found['epoch']}", "score": found["score"]}
    return {**row, "ran, s": seconds, "seconds": seconds if found["score"] >= goal else None}


def main(_: Sequence[str]) -> None:
    sources = {"before": Path(_BEFORE.value).resolve(), "now": _ROOT}
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for lane in range(_AT_ONCE.value):
        free.put(",".join(map(str, sorted(os.sched_getaffinity(0))[lane :: _AT_ONCE.value])))

    def run(model: str, name: str, seed: str) -> dict[str, Any]:
        cores = free.get()
        try:
            row = {"release": name, "seed": seed, **_run(sources[name], model, seed, cores)}
        finally:
            free.put(cores)
        print(model, row, file=sys.stderr)
        return row

    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE.value) as pool:
        begun: dict[str, list[Any]] = {model: [] for model in _tasks()}
        for name, model, seed in itertools.product(sources, begun, _SEEDS.value):  # longest first
            begun[model].append(pool.submit(run, model, name, seed))
    for model, runs in begun.items():
        rows = [one.result() for one in runs]
        times = [[r["seconds"] or float("inf") for r in rows if r["release"] == n] for n in sources]
        before, now = map(statistics.median, times)
        presenting.table(
            f"{model}: the medians are {before:.0f} s before and {now:.0f} s now", rows
        )


if __name__ == "__main__":
    app.run(main)
