"""`kp.callbacks.Throughput`: how fast a model trains."""

import dataclasses
import math
import os
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasperf.analysis import speed
from kerasperf.callbacks.log_files import LogFiles
from kerasperf.callbacks.step_meter import CountObjects, StepMeter
from kerasperf.distribute import job
from kerasperf.runtime import memory
from kerasperf.runtime.errors import InputError, check_count, import_extra
from kerasperf.runtime.step_hooks import add_hook, remove_hook

Logs = dict[str, Any]
_RECENT_CALLS = 20


class Throughput(keras.callbacks.Callback):
    """Measures the samples that any Keras model really trains on each second.

    Only training steps are timed, with their wait for input. Compilation, warm-up, validation
    and other callbacks are not. Put it before callbacks that should see its logs.

        throughput = kp.callbacks.Throughput()
        model.fit(dataset, callbacks=[throughput])
        print(throughput.summary["samples_per_second"])

    Each step logs `samples_per_second` (over the latest steps), `loss_scale` and `skipped_steps`.
    Each epoch logs those and `samples_per_second_error`, `step_seconds_median`,
    `step_seconds_p95`, `jitter`, `first_step_seconds` and `peak_memory_mb`.

    Args:
        log_dir: A folder for `metrics.jsonl`, which gets a line for each step and each epoch.
        tensorboard: Whether to write TensorBoard's files under `log_dir` too.
        warmup_steps: Steps at the start that are not timed. The first call never is.
        batch_size: Samples in each step, for a model whose batches do not tell.
        count_objects: Takes a batch, and returns its real objects, such as tokens, and the
            number computed with padding; then, if some rows are only padding, its real samples.
            By default a sample is one object.

    Attributes:
        summary: The figures of the latest `fit`, for all workers; brought up to date after each
            epoch. One that cannot be known is None.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        tensorboard: bool = False,
        warmup_steps: int = 3,
        batch_size: int | None = None,
        count_objects: CountObjects | None = None,
    ) -> None:
        super().__init__()
        check_count("warmup_steps", warmup_steps, minimum=0)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        if tensorboard and log_dir is None:
            raise InputError("`tensorboard=True` needs a `log_dir` to write to.")
        if tensorboard:
            import_extra("tensorboard", "report", "Logging to TensorBoard")
        self._log_dir, self._tensorboard, self._warmup_steps = log_dir, tensorboard, warmup_steps
        self._batch_size, self._count_objects = batch_size, count_objects
        self._on_every_worker = False
        self._files: LogFiles | None = None
        self.summary: dict[str, Any] = {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._began, self._first_step_seconds, self._steps = time.perf_counter(), math.nan, 0
        self._meter = StepMeter(self.model, self._batch_size, self._count_objects)
        self.summary = {}
        remove_hook(self.model, self)  # a `fit` that raised has left its meter behind
        add_hook(self.model, self, self._meter)
        if self._log_dir is not None and job.rank() == 0:
            self._files = LogFiles(Path(self._log_dir), tensorboard=self._tensorboard)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._first_of_epoch = epoch, len(self._meter.calls)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        steps = self.params.get("steps")
        self._meter.steps_left = steps and steps - batch
        self._meter.expects_call = True

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        calls = self._meter.calls
        if len(calls) == 1:
            self._first_step_seconds = time.perf_counter() - self._began
        self._steps += int(calls["steps"][-1])
        recent = calls[max(len(calls) - _RECENT_CALLS, min(1, len(calls) - 1)) :]
        rate = recent["samples"].sum() / recent["seconds"].sum() * job.size()
        logs.update(samples_per_second=float(rate), **self._scaling())
        if self._files:
            measured = {name: calls[name][-1] for name in ("seconds", "samples")}
            self._files.write_step(self._steps, {"epoch": self._epoch + 1, **measured, **logs})

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self.summary = self._summarize(0)
        epoch_only = self._summarize(self._first_of_epoch)
        figures = {
            "samples_per_second": epoch_only["samples_per_second"],
            "samples_per_second_error": epoch_only["samples_per_second_error"],
            "step_seconds_median": epoch_only["step_seconds"]["median"],
            "step_seconds_p95": epoch_only["step_seconds"]["p95"],
            "jitter": epoch_only["jitter"],
            "first_step_seconds": self._first_step_seconds,
            "peak_memory_mb": epoch_only["peak_memory_bytes"] / 2**20,
        }
        logs.update({key: math.nan if value is None else value for key, value in figures.items()})
        logs.update(self._scaling())
        if self._files:
            self._files.write_epoch(epoch + 1, logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        remove_hook(self.model, self)
        self._on_every_worker = False
        if self._files:
            self._files.close()
            self._files = None

    def _summarize(self, first: int) -> dict[str, Any]:
        calls = self._meter.calls
        timed = speed.steady(calls, self._warmup_steps)
        timed[:first] = False
        # A worker that compiles holds all the others up.
        for untimed in self._from_all((first + np.flatnonzero(~timed[first:])).tolist()):
            timed[untimed] = False
        own = dataclasses.asdict(speed.totals_of(calls[timed], memory.peak_host_bytes()))
        workers = [speed.WorkerTotals(**totals) for totals in self._from_all(own)]
        samples = sum(self._from_all(float(calls["samples"][first:].sum())))
        return speed.without_nan(
            {
                "steps": self._steps,
                "samples": int(samples) if math.isfinite(samples) else None,
                **speed.summarize(calls[timed], workers),
                "first_step_seconds": self._first_step_seconds,
                "peak_gpu_memory_bytes": memory.peak_gpu_bytes(),
                **self._scaling(),
                "exchange": getattr(self.model.optimizer, "exchange_report", lambda: None)(),
            }
        )

    def _from_all(self, own: Any) -> list[Any]:
        """Each worker's value. Where they cannot be asked, they are taken to do as this one."""
        if self._on_every_worker:
            return job.engine().gather_objects(own, "throughput")
        return [own] * job.size()

    def _scaling(self) -> dict[str, Any]:
        counts = self._meter.counts
        return {"loss_scale": counts.loss_scale, "skipped_steps": counts.skipped}


def share_among_workers(callbacks: list[Any]) -> None:
    """Lets the `Throughput` callbacks exchange their counts, if every worker has as many."""
    ours = [callback for callback in callbacks if isinstance(callback, Throughput)]
    everywhere = len(set(job.engine().gather_objects(len(ours), "throughput"))) == 1
    for callback in ours:
        callback._on_every_worker = everywhere
