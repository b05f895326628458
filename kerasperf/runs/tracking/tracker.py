"""Passes a run's logs to a tracking tool, and never lets the tool hold up or end the training."""

import math
import numbers
import threading
import time
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

import keras

from kerasperf.analysis import record
from kerasperf.distribute import job
from kerasperf.distribute.agreement import from_first
from kerasperf.runs import results
from kerasperf.runs.config import RunConfig
from kerasperf.runs.tracking import service
from kerasperf.runs.tracking.service import Ending, Point, TrackedRun
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import exists, location

_SEND_SECONDS = 5.0
_MOST_POINTS = 2000  # of a run's steps; metrics.jsonl has them all
_CONCLUDING = ("samples_per_second", "objects_per_second", "skipped_steps", "peak_memory_bytes")


class Tracker(keras.callbacks.Callback):
    """Logs one `train` on rank 0, from `start` to the end of its `with`, if it names a tool."""

    async_safe = only_watches = True  # so Keras calls it from other threads, and waits for no step

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        self._tool = config.track
        self._run: TrackedRun | None = None
        self._points: list[Point] = []
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)
        self._done = self._steps = self._offset = 0
        self._has_failed = False

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if (run := self._run) is None:
            return
        self._has_ended.set()
        self._sender.join()
        ending: Ending = "finished"
        if kind is not None:
            ending = "failed" if issubclass(kind, Exception) else "stopped"
        if not self._attempt(self._send):
            notice(f"{self._tool} lacks the last steps. {record.METRICS} has them.")
        self._attempt(lambda: run.close(ending))

    def start(self, config: RunConfig, done: int, steps: int) -> None:
        """Opens the tracked run, after `done` of its `steps`. All workers call it together."""
        self._done, self._steps = done, steps
        if self._tool is not None:
            from_first(lambda: self._open(str(self._tool), config))

    def conclude(self, summary: Mapping[str, Any]) -> None:
        """Logs the scores and the speed of the finished run."""
        if (run := self._run) is not None:
            values = {**{name: summary.get(name) for name in _CONCLUDING}, **summary["metrics"]}
            self._attempt(lambda: run.conclude(_point(summary["steps"], "", values)))

    def on_train_begin(self, logs: Any = None) -> None:
        self._stride = self.model.steps_per_execution  # on JAX, `self.model` copies all state

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """This one comes in order, from `fit`'s own thread."""
        self._offset, self._done = self._done - batch, self._done + self._stride

    def on_train_batch_end(self, batch: int, logs: dict[str, Any]) -> None:
        step = self._offset + batch + 1
        if step % math.ceil(self._steps / _MOST_POINTS) < self._stride or step >= self._steps:
            self._add(_point(step, "step/", logs))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        self._add(_point(self._done, "epoch/", {**logs, "number": epoch + 1}))

    def _open(self, tool: str, config: RunConfig) -> None:
        folder = location(str(config.results_dir))
        ids = record.read_json(path) if exists(path := folder / record.TRACKING) else {}
        settings = {name: value for name, value in vars(config).items() if value is not None}
        settings["workers"] = job.size()
        try:
            self._run = run = service.open_run(tool, ids.get(tool), folder.name, settings)
        except InputError:
            raise
        except Exception as error:  # each tool has errors of its own, and passes on others
            raise InputError(
                f"--track={tool}: the run cannot be opened: {_cause(error)} Put that right, or "
                "leave --track out."
            ) from error
        self._sender.start()
        results.write_with_room(folder, lambda: record.write_json(path, {**ids, tool: run.id}))

    def _add(self, point: Point) -> None:
        if self._run is not None:
            with self._lock:
                self._points.append(point)

    def _keep_sending(self) -> None:
        while not self._has_ended.wait(_SEND_SECONDS):
            self._attempt(self._send)

    def _send(self) -> None:
        """What a tool does not take is kept for the next time."""
        with self._lock:
            points = list(self._points)
        if self._run is not None and points:
            self._run.log(sorted(points, key=lambda point: point.step))
        with self._lock:
            del self._points[: len(points)]

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            if not self._has_failed:  # the cause's words differ each time
                notice(f"{self._tool} does not take the logs: {_cause(error)} The run goes on.")
            self._has_failed = True
            return False
        return True


def _point(step: int, prefix: str, logs: Mapping[str, Any]) -> Point:
    real = {name: float(value) for name, value in logs.items() if isinstance(value, numbers.Real)}
    return Point(step, time.time(), {prefix + k: v for k, v in real.items() if math.isfinite(v)})


def _cause(error: Exception) -> str:
    return f"{(str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip('.')}."
