"""Keeps a run's best checkpoint the best when the run is resumed or made longer."""

import contextlib

from kerasperf.analysis import record
from kerasperf.callbacks.checkpoint.callback import MONITORED_ON
from kerasperf.runs import evaluations, results
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, exists
from kerasperf.tasks.task import Task


def carry_over(folder: Location, task: Task[RunConfig], under: evaluations.Summary) -> None:
    """Readies a run that goes on, and is from now on evaluated `under` these conditions.

    The model with which a shorter run ended is about to be replaced, and has not yet competed.
    If it wins, its checkpoint becomes the best one, and so is kept.
    """
    config, (metric, mode), basis = task.config, task.quality, evaluations.basis(under)
    files, name = results.checkpoints_of(folder), f"val_{metric}"
    last = files.newest()
    if last is None or not (config.eval_every or last["best"]):
        return
    to_beat = last["best"].get(name)
    if last["best"].get(MONITORED_ON, basis) != basis:
        if not config.eval_every:
            return
        to_beat = None
        notice(
            "the evaluation's data or settings have changed, so the best checkpoint is chosen "
            "anew among the models that are scored from now on."
        )
    summary = record.read_summary(folder) if exists(folder / record.SUMMARY) else {}
    score = evaluations.final(summary, basis).get(metric)
    if score is None or summary.get("steps") != last["position"]["step"]:
        return
    if to_beat is None or (score > to_beat if mode == "max" else score < to_beat):
        file, last["best"] = last.pop("file"), {name: score, MONITORED_ON: basis}
        with results.writing_to(folder):
            files.write(last, files.arrays(file), is_best=True, keep=config.keep_checkpoints)
            if not file.endswith("-best.npz"):
                with contextlib.suppress(FileNotFoundError):
                    (files.folder / file).unlink()
