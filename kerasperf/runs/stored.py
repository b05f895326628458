"""`evaluate` and `predict`: using a stored run, or published weights."""

from collections.abc import Iterator, Sequence
from typing import Any

from kerasperf.analysis import record
from kerasperf.distribute import job
from kerasperf.runs import evaluations
from kerasperf.runs.config import RunConfig
from kerasperf.runs.divergence import finite_outputs
from kerasperf.runs.opening import open_stored
from kerasperf.runs.training import compile_model, explained_errors, score
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import exists, location
from kerasperf.tasks import task as tasks


def evaluate(
    config: RunConfig, callbacks: Sequence[Any] = (), *, checkpoint: str | None = None
) -> dict[str, Any]:
    """Returns the model's metrics, and adds them to its run's summary, if that has finished.

    Where there is no held-out data and the training data is scored, each name begins `train_`.
    """
    opened = open_stored(config, checkpoint)
    task, model = opened.task, opened.model
    compile_model(task, model, "sgd")
    for callback in callbacks:
        callback.set_model(model)
    metrics = score(task, model)
    if not task.has_evaluation_data:
        metrics = {f"train_{name.removeprefix('eval_')}": v for name, v in metrics.items()}
    if config.results_dir is not None:
        under = evaluations.conditions(task, opened.step, opened.checkpoint)
        if job.rank() == 0:
            _add_to_summary(task, config.results_dir, under, metrics)
    return metrics


def predict(
    config: RunConfig, source: str | None, *, checkpoint: str | None = None
) -> Iterator[str]:
    """One line for each input."""
    task, model = open_run(config, checkpoint=checkpoint)
    with explained_errors(task), finite_outputs(model, config):
        yield from task.predict(model, source)


def open_run(
    config: RunConfig, *, checkpoint: str | None = None
) -> tuple[tasks.Task[RunConfig], Any]:
    """The task and the model of a stored run, or of published weights, as from `open_stored`."""
    opened = open_stored(config, checkpoint)
    return opened.task, opened.model


def _add_to_summary(
    task: tasks.Task[RunConfig], folder: str, under: dict[str, Any], metrics: dict[str, Any]
) -> None:
    if not exists(path := location(folder, record.SUMMARY)):
        return
    summary = record.read_summary(folder)
    evaluations.add(summary, task, under, metrics)
    try:
        record.write_json(path, summary)
    except OSError as error:
        notice(f"{path} is not updated: {error.strerror}.")
