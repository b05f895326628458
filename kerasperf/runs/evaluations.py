"""The scores in a run's summary, each with the model and the data that it is of."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from kerasperf.runs import results
from kerasperf.runs.config import PATHS, RunConfig
from kerasperf.tasks.task import Task

Summary = dict[str, Any]
_NOT_COMPARED = ("data", "metrics", "checkpoint")  # a score is the same wherever its data lies


def conditions(task: Task[RunConfig], step: int | None, checkpoint: str | None = None) -> Summary:
    """All that a score of `task.evaluate` depends on. All workers call it together."""
    content = task.evaluation_identity() if task.has_evaluation_data else None
    return {
        **_settings(task, vars(task.config)),
        **results.brief({results.IDENTITY: content}),
        "step": step,
        "checkpoint": checkpoint,
    }


def basis(under: Summary) -> str:
    """A name that is the same for all `conditions` whose scores can be compared."""
    kept = {name: value for name, value in under.items() if name not in (*_NOT_COMPARED, "step")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:12]


def known(summary: Summary, wanted: Summary) -> dict[str, Any] | None:
    """The stored scores under these `conditions`, if there are any."""
    if wanted[results.IDENTITY] is None:
        return None
    for entry in reversed(summary.get("evaluations", [])):
        if all(entry.get(k) == value for k, value in wanted.items() if k not in _NOT_COMPARED):
            return entry["metrics"]
    return None


def add(summary: Summary, task: Task[RunConfig], under: Summary, scores: dict[str, Any]) -> None:
    """Lists an evaluation. Only one of the finished model on held-out data gives its `metrics`."""
    summary["evaluations"] = [*listed(summary, task), {**under, "metrics": scores}]
    is_finished_model = under["checkpoint"] is None and under["step"] == summary.get("steps")
    is_as_trained = under["precision"] == summary["config"].get("precision")
    if is_finished_model and is_as_trained and task.has_evaluation_data:
        summary["metrics"] = with_loss(summary, scores)


def listed(summary: Summary, task: Task[RunConfig]) -> list[Summary]:
    """The evaluations so far. An earlier release did not list the one that ended the training."""
    if "evaluations" in summary or not (scores := _scores_in(summary)):
        return summary.get("evaluations", [])
    return [{**_settings(task, summary["config"]), "step": summary.get("steps"), "metrics": scores}]


def final(summary: Summary, on: str | None) -> dict[str, Any]:
    """The finished model's scores on this `basis`, or with None those that ended the training."""
    steps = summary.get("steps")
    for entry in summary.get("evaluations", []):
        is_final = entry.get("step", steps) == steps and not entry.get("checkpoint")
        if is_final and on in (None, basis(entry)):
            return entry["metrics"]
    return _scores_in(summary) if on is None else {}


def with_loss(summary: Summary, scores: dict[str, Any]) -> dict[str, Any]:
    """The run's `metrics`, with these scores in the place of any others."""
    return {name: value for name, value in summary["metrics"].items() if name == "loss"} | scores


def _scores_in(summary: Summary) -> dict[str, Any]:
    return {name: value for name, value in summary.get("metrics", {}).items() if name != "loss"}


def _settings(task: Task[RunConfig], config: Mapping[str, Any]) -> Summary:
    data = {name: config[name] for name in PATHS if name != "results_dir" and config.get(name)}
    return {"data": data, **{n: config.get(n) for n in ("precision", *task.evaluation_settings)}}
