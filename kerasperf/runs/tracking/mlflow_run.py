"""A run in MLflow."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import mlflow
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from kerasperf.runs.tracking.service import Ending, Point
from kerasperf.runtime.notices import notice

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
# With MLflow's own defaults, a server that is down would hold a run's start and end for minutes.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Run:
    """A `TrackedRun` on the server and in the experiment that MLflow's variables name."""

    def __init__(self, id: str | None, name: str, settings: Mapping[str, Any]) -> None:
        for variable, value in _DEFAULTS.items():
            os.environ.setdefault(variable, value)
        self._client = mlflow.MlflowClient()
        if id is not None and self._has(id):
            run = mlflow.start_run(id, experiment_id=self._client.get_run(id).info.experiment_id)
        else:
            run = mlflow.start_run(run_name=name)
        self.id: str = run.info.run_id
        # A parameter cannot be changed, so a setting that a resume has changed becomes a tag.
        was = run.data.params
        mlflow.log_params({key: value for key, value in settings.items() if key not in was})
        changed = {key for key in was.keys() & settings.keys() if was[key] != str(settings[key])}
        mlflow.set_tags({k: v for k, v in settings.items() if k in changed or k in run.data.tags})
        self._last_steps = {
            key: max(metric.step for metric in self._client.get_metric_history(self.id, key))
            for key in run.data.metrics
        }

    def log(self, points: Sequence[Point]) -> None:
        metrics = [metric for point in points for metric in _metrics(point)]
        self._send([one for one in metrics if one.step > self._last_steps.get(one.key, -1)])

    def conclude(self, results: Point) -> None:
        self._send(_metrics(results))

    def close(self, ending: Ending) -> None:
        mlflow.end_run(_STATUS[ending])

    def _send(self, metrics: list[Metric]) -> None:
        if metrics:
            self._client.log_batch(self.id, metrics, synchronous=True)

    def _has(self, id: str) -> bool:
        try:
            if self._client.get_run(id).info.lifecycle_stage == "active":
                return True
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        notice(f"MLflow no longer has the run {id}, so the rest is logged to a new one.")
        return False


def _metrics(point: Point) -> list[Metric]:
    milliseconds = round(1000 * point.time)
    return [Metric(key, value, milliseconds, point.step) for key, value in point.values.items()]
