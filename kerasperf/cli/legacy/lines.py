"""The lines that the old scripts print, and that people's own scripts search for."""

import abc
import datetime
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kerasperf.analysis.speed import without_nan
from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable
from kerasperf.runtime.storage.mirror import Mirror
from kerasperf.runtime.storage.paths import Location
from kerasperf.runtime.storage.url import Url

Summary = dict[str, Any]


class Display(NamedTuple):
    """What the lines of either script depend on."""

    batch_size: int
    warmup_steps: int
    every: int
    weight_decay: float


class Losses(NamedTuple):
    """Those of one step alone, over all workers."""

    cross_entropy: float
    l2_loss: float
    learning_rate: float


class Lines(abc.ABC):
    """One script's way to report a run. Rank 0 prints.

    Attributes:
        seconds: The time of each step after the warm-up.
        evaluation_seconds: The time of each batch of the evaluation.
    """

    def __init__(self, display: Display) -> None:
        self.display = display
        self.seconds: list[float] = []
        self.evaluation_seconds: list[float] = []

    @abc.abstractmethod
    def begin(self) -> None:
        """Comes before the first step."""

    @abc.abstractmethod
    def shows(self, step: int) -> bool:
        """Whether this step after the warm-up gets a line. The run's first step is 0."""

    @abc.abstractmethod
    def show(self, epoch: int, step: int, losses: Losses | None) -> None:
        """Prints the line of the step that was timed last. An inference has no `losses`."""

    @abc.abstractmethod
    def finish(self, summary: Summary) -> None:
        """Prints the closing lines. After an evaluation, `summary` has only `metrics`."""


class CnnLines(Lines):
    """tf_cnn_benchmarks'. A step's line has the rate of what was one process to that script."""

    def __init__(self, display: Display, loss_name: str, ranks_in_process: int) -> None:
        super().__init__(display)
        self._loss_name, self._batch = loss_name, display.batch_size * ranks_in_process

    def begin(self) -> None:
        _print(f"Step\tImg/sec\t{self._loss_name}")

    def shows(self, step: int) -> bool:
        number = step - self.display.warmup_steps + 1
        return number == 1 or number % self.display.every == 0

    def show(self, epoch: int, step: int, losses: Losses | None) -> None:
        rates = self._batch / np.array(self.seconds)
        mean, error = self._batch / np.mean(self.seconds), rates.std() / math.sqrt(len(rates))
        jitter = 1.4826 * np.median(np.abs(rates - np.median(rates)))
        speed = f"images/sec: {mean:.1f} +/- {error:.1f} (jitter = {jitter:.1f})"
        loss = losses.cross_entropy + losses.l2_loss if losses else 0
        _print(f"{step - self.display.warmup_steps + 1}\t{speed}\t{loss:.3f}")

    def finish(self, summary: Summary) -> None:
        if "top1" in (found := summary["metrics"]):
            _print(
                f"Accuracy @ 1 = {found['top1']:.4f} Accuracy @ 5 = {found['top5']:.4f} "
                f"[{found['eval_examples']} examples]"
            )
        if summary.get("samples_per_second"):
            rule = "-" * 64
            _print(f"{rule}\ntotal images/sec: {summary['samples_per_second']:.2f}\n{rule}")


class NvidiaLines(Lines):
    """DLLogger's, on standard output and as JSON in the file `log`."""

    def __init__(self, display: Display, mode: str, log: Location) -> None:
        super().__init__(display)
        self._mode, self._path = mode, log
        self._mirror = Mirror(log.parent) if isinstance(log, Url) else None
        self._began, self._is_new = datetime.datetime.now(), True

    def begin(self) -> None:
        self._store("")  # a file that cannot be written stops the run at its start

    def shows(self, step: int) -> bool:
        return step % self.display.every == 0

    def show(self, epoch: int, step: int, losses: Losses | None) -> None:
        rate = self.display.batch_size * job.size() / self.seconds[-1]
        if losses:
            values = {"imgs_per_sec": rate, **losses._asdict()}
            values["total_loss"] = losses.cross_entropy + losses.l2_loss
            values["learning_rate"] = values.pop("learning_rate")
            self._log((epoch, step), values)
        if self._mode.endswith("benchmark"):
            self._log((epoch, step), {"total_ips": rate})

    def finish(self, summary: Summary) -> None:
        # A run that ends within its warm-up still has kerasperf's rate.
        if rate := self._mean_rate(self.seconds) or summary.get("samples_per_second"):
            name = "eval_throughput" if self._mode == "inference_benchmark" else "train_throughput"
            self._log((), {name: rate}, "images/s")
        if "top1" in (found := summary["metrics"]):
            self._log((), {"top1_accuracy": found["top1"], "top5_accuracy": found["top5"]})
        whole = self.evaluation_seconds[1:-1]  # the first batch traces, and the last may be short
        if rate := self._mean_rate(whole[max(self.display.warmup_steps - 1, 0) :] or whole):
            self._log((), {"eval_throughput": rate}, "images/s")

    def _mean_rate(self, seconds: list[float]) -> float | None:
        rates = self.display.batch_size * job.size() / np.array(seconds)
        return float(rates.mean()) if seconds else None

    def _log(self, step: tuple[int, ...], values: dict[str, float], unit: str = "") -> None:
        now = datetime.datetime.now()
        shown = " ".join(f"{name} : {value} {unit}" for name, value in values.items())
        _print(f"DLL {now} - {step} {shown}")
        entry = {
            "timestamp": str(now.timestamp()),
            "datetime": str(now),
            "elapsedtime": str((now - self._began).total_seconds()),
            "type": "LOG",
            "step": step,
            "data": without_nan(values),
        }
        self._store(f"DLLL {json.dumps(entry)}\n")

    def _store(self, text: str) -> None:
        if job.rank():
            return
        path = self._mirror.local / self._path.name if self._mirror else Path(str(self._path))
        try:
            if self._is_new and self._mirror:
                check_writable(self._path.parent)
            elif self._is_new:
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w" if self._is_new else "a") as file:
                file.write(text)
        except OSError as error:
            raise InputError(f"{self._path}: cannot write the log: {error.strerror}.") from error
        self._is_new = False
        if self._mirror:
            self._mirror.send()


def _print(line: str) -> None:
    if job.rank() == 0:
        print(line, flush=True)
