"""`evaluate` and `predict`: using a stored run, or published weights."""

from collections.abc import Iterator, Sequence
from typing import Any

from kerasperf.analysis import record
from kerasperf.analysis.speed import without_nan
from kerasperf.distribute import job
from kerasperf.runs.config import PATHS, RunConfig
from kerasperf.runs.training import compile_model, explained_errors
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, location
from kerasperf.tasks import task as tasks


def evaluate(config: RunConfig, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Returns the model's metrics, and adds them to its run's summary."""
    task, model = open_run(config)
    compile_model(task, model, "sgd")
    for callback in callbacks:
        callback.set_model(model)
    with explained_errors(task):
        metrics = without_nan(task.evaluate(model))
    if config.results_dir is not None and job.rank() == 0:
        _add_to_summary(task, location(config.results_dir), metrics)
    return metrics


def predict(config: RunConfig, source: str | None) -> Iterator[str]:
    """One line for each input."""
    task, model = open_run(config)
    with explained_errors(task):
        yield from task.predict(model, source)


def open_run(config: RunConfig) -> tuple[tasks.Task[RunConfig], Any]:
    """The task and the model of a stored run, or of published weights."""
    task = tasks.create(config)
    if config.results_dir is None:
        task.restore(None)
        return task, task.create_model()
    path = location(config.results_dir) / record.MODEL
    if not path.exists():
        raise InputError(f"{path} does not exist. `train` saves a model; `benchmark` does not.")
    task.restore(path.parent)
    model = task.open_model(path)
    task.check_restored(model)
    return task, model


def _add_to_summary(task: tasks.Task[RunConfig], folder: Location, metrics: dict[str, Any]) -> None:
    """`metrics` shows the latest evaluation, and `evaluations` keeps each, with its data."""
    summary = record.read_summary(folder)

    def entry(settings: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
        data = {name: settings.get(name) for name in PATHS if name != "results_dir"}
        kept = {"data": {name: path for name, path in data.items() if path}, "metrics": found}
        return {**kept, **{name: settings.get(name) for name in task.evaluation_settings}}

    earlier = {name: value for name, value in summary.get("metrics", {}).items() if name != "loss"}
    first = [entry(summary["config"], earlier)] if earlier else []
    summary["evaluations"] = [*summary.get("evaluations", first), entry(vars(task.config), metrics)]
    summary["metrics"] = {**summary.get("metrics", {}), **metrics}
    try:
        record.write_json(folder / record.SUMMARY, summary)
    except OSError as error:
        notice(f"{folder / record.SUMMARY} is not updated: {error.strerror}.")
