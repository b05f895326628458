"""`kp.callbacks.Throughput`: how fast a model trains, and why it is no faster."""

import math
import sys
import time
from typing import Any

import keras

from kerasperf.analysis import speed
from kerasperf.analysis.verdict import text
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.measuring import MOST_IN_FLIGHT
from kerasperf.backend.interface.steps import Logs
from kerasperf.callbacks import internals
from kerasperf.callbacks.throughput.attempt_log import AttemptLog
from kerasperf.callbacks.throughput.batch_counts import CountObjects
from kerasperf.callbacks.throughput.log_files import LogFiles
from kerasperf.callbacks.throughput.pause_clock import CHECKPOINT, LOG_FILES, PauseClock
from kerasperf.callbacks.throughput.step_meter import StepMeter
from kerasperf.callbacks.throughput.step_times import Period, StepTimes
from kerasperf.callbacks.throughput.summary import Summarizer
from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError, check_count, import_extra
from kerasperf.runtime.storage.paths import PathLike, location


class Throughput(keras.callbacks.Callback):
    """Measures the samples that any Keras model really trains on each second.

    Only training steps are timed, with their wait for input. Compilation, warm-up, validation
    and other callbacks are not. `fit` ends with a verdict: where the time went, the rate to expect
    without each fault, and what to try. Put it before callbacks that should see its logs.

        throughput = kp.callbacks.Throughput()
        model.fit(dataset, callbacks=[throughput])
        print(throughput.summary["samples_per_second"])

    Each step logs `samples_per_second` (over the latest steps), `loss_scale` and `skipped_steps`.
    Each epoch logs those and `samples_per_second_error`, `step_seconds_median`,
    `step_seconds_p95`, `jitter`, `first_step_seconds` and `peak_memory_mb`.

    Args:
        log_dir: A folder or a URL for `metrics.jsonl`, with a line for each step and each epoch,
            and for `attempts.json`, from which the goodput of a resumed run is known.
        tensorboard: Whether to write TensorBoard's files under `log_dir` too.
        warmup_steps: Steps at the start that are not timed. The first call never is.
        batch_size: Samples in each step, for a model whose batches do not tell.
        count_objects: Takes a batch, and returns its real objects, such as tokens, and the
            number computed with padding; then, if some rows are only padding, its real samples.
            By default a sample is one object.
        verbose: Whether rank 0 prints the verdict on standard error.

    Attributes:
        summary: The figures of the latest `fit`, for all workers; brought up to date after each
            epoch. One that cannot be known is None.
    """

    def __init__(
        self,
        log_dir: PathLike | None = None,
        *,
        tensorboard: bool = False,
        warmup_steps: int = 3,
        batch_size: int | None = None,
        count_objects: CountObjects | None = None,
        verbose: bool = True,
    ) -> None:
        super().__init__()
        check_count("warmup_steps", warmup_steps, minimum=0)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        if tensorboard and log_dir is None:
            raise InputError("`tensorboard=True` needs a `log_dir` to write to.")
        if tensorboard:
            import_extra("tensorboard", "report", "Logging to TensorBoard")
        self._log_dir = None if log_dir is None else location(log_dir)
        self._tensorboard, self._warmup_steps = tensorboard, warmup_steps
        self._batch_size, self._count_objects = batch_size, count_objects
        self._verbose, self._on_every_worker = verbose, False
        self._files: LogFiles | None = None
        self.summary: dict[str, Any] = {}
        # Keras need not wait for each step on its account, unless a subclass does more there.
        self.async_safe = self.only_watches = all(
            getattr(type(self), name) is getattr(Throughput, name)
            for name in ("on_batch_end", "on_train_batch_end", "on_test_batch_end")
        )

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._began, self._first_step_seconds = time.perf_counter(), math.nan
        self._earlier: dict[str, Any] = {}  # the summary of the run that this one resumes
        self.summary, self._workers = {}, job.size()
        self._start_meters(self.model)
        self._close_files()  # a `fit` that raised has left them open
        if self._log_dir is not None and job.rank() == 0:
            self._files = LogFiles(self._log_dir, tensorboard=self._tensorboard)
        folder = self._log_dir if self._files else None
        self._attempts = AttemptLog(folder, self._workers, self._clock, internals.while_fitting())

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._times.epoch = epoch, Period()
        self._attempts.begin_epoch(epoch)
        self._clock.add_markers()
        self._meter.pipeline.expect()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        lines = self._collect(MOST_IN_FLIGHT if self._times.is_warm else 0)
        self._times.make_room(self._meter.in_flight)
        steps = self.params.get("steps")
        self._meter.expect(self._steps(), steps and steps - batch)
        if lines:
            self._clock.switch(LOG_FILES)
            self._write(lines)

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        """In another thread than `fit`'s, it only passes the latest figures on."""
        lines = self._collect(logs=logs) if self._clock.catch_up() else []
        logs.update(self._step_logs)
        if lines:
            self._clock.switch(LOG_FILES)
            self._write(lines)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        self._summarize()
        timed = self._times.epoch.timed
        own = speed.summarize(timed, self._from_all(timed.sums))
        logs.update(
            samples_per_second=own["samples_per_second"],
            samples_per_second_error=own["samples_per_second_error"],
            step_seconds_median=own["step_seconds"]["median"],
            step_seconds_p95=own["step_seconds"]["p95"],
            jitter=own["jitter"],
            first_step_seconds=self._first_step_seconds,
            peak_memory_mb=self.summary["peak_memory_bytes"] / 2**20,
            **self._scaling(),
        )
        if self._files:
            self._clock.switch(LOG_FILES)
            self._files.write_epoch(epoch + 1, logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        Adapter.of(self.model).remove_hook(self)
        self._clock.remove_markers()
        self._write(self._collect())
        self._attempts.finish()
        self._summarize(time.perf_counter() - self._began)
        self._close_files()
        self._meter.batches.new_elements.clear()
        self._on_every_worker = False
        if self._verbose and job.rank() == 0 and self.summary["verdict"]:
            print(text.render(self.summary, "library"), file=sys.stderr, flush=True)

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint keeps, so that a resumed run counts on. All workers call it."""
        self._clock.claim(CHECKPOINT)  # on JAX it saves between steps, where no marker stands
        self._summarize()
        log_bytes = self._files.make_durable() if self._files else None
        return {"summary": self.summary, "log_bytes": log_bytes, "attempts": self._attempts.save()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from `get_state`. Call it after `on_train_begin` and before the first epoch."""
        self._earlier = self.summary = state["summary"]
        self._attempts.resume(state.get("attempts"))
        self._meter.start_counting()  # the optimizer's counts have been restored
        if self._files and state["log_bytes"] is not None:
            self._files.cut(state["log_bytes"])

    def _start_meters(self, model: keras.Model) -> None:
        Adapter.of(model).remove_hook(self)  # a `fit` that raised has left its meter behind
        self._meter = StepMeter(model, self._batch_size, self._count_objects)
        self._clock = PauseClock(self, self._meter)
        self._times = StepTimes(self._warmup_steps, self._from_all)
        self._summarizer = Summarizer(model, self._meter, self._times, self._clock, self._from_all)
        self._step_logs = {"samples_per_second": math.nan, **self._scaling()}
        Adapter.of(model).add_hook(self, self._meter)

    def _collect(self, leaving: int = 0, logs: Logs | None = None) -> list[tuple[int, Logs]]:
        """Takes in the calls that have ended, and returns their lines for the log files.

        Args:
            leaving: How many may still be running.
            logs: Those of the latest call, with what earlier callbacks have added.
        """
        times, lines = self._times, []
        for collected in self._meter.collect(leaving):
            call, own_logs, ended = collected
            self._attempts.add(collected)
            if not times.calls:
                self._first_step_seconds = ended - self._clock.began
            if not times.is_warm:
                self._clock.restart()
            times.add(call)
            rate = times.recent_rate() * self._workers
            self._step_logs = {"samples_per_second": rate, **self._scaling()}
            if self._files:
                line = {name: float(call[name]) for name in ("seconds", "samples")}
                line |= _on_host(own_logs) if logs is None or self._meter.in_flight else logs
                lines.append((self._steps(), {"epoch": self._epoch + 1, **line, **self._step_logs}))
        return lines

    def _write(self, lines: list[tuple[int, Logs]]) -> None:
        if self._files:
            for step, line in lines:
                self._files.write_step(step, line)

    def _summarize(self, fit_seconds: float = 0.0) -> None:
        """Counts are those of the whole run. Speeds are this process's, if it has timed a step."""
        self._write(self._collect())
        found = {
            **self._summarizer.summary(fit_seconds),
            "first_step_seconds": self._first_step_seconds,
        }
        earlier_samples = self._earlier.get("samples", 0)
        samples = found["samples"] + (math.nan if earlier_samples is None else earlier_samples)
        found.update({} if found["timed_steps"] else self._earlier)
        found.update(steps=self._steps(), **self._scaling())
        found["samples"] = int(samples) if math.isfinite(samples) else None
        first = self._attempts.history().fields() if job.rank() == 0 else None
        found.update(self._from_all(first)[0] or self._attempts.history().fields())
        self.summary = speed.without_nan(found)

    def _from_all(self, own: Any) -> list[Any]:
        """Each worker's value. Where they cannot be asked, they are taken to do as this one."""
        if self._on_every_worker:
            return job.engine().gather_objects(own, "throughput")
        return [own] * job.size()

    def _steps(self) -> int:
        return self._earlier.get("steps", 0) + self._times.steps

    def _scaling(self) -> dict[str, Any]:
        counts = self._meter.counts
        skipped = self._earlier.get("skipped_steps", 0) + counts.skipped
        return {"loss_scale": counts.scales[-1], "skipped_steps": skipped}

    def _close_files(self) -> None:
        if self._files:
            self._files.close()
            self._files = None


def _on_host(logs: Logs) -> Logs:
    """As Keras gives them to callbacks: flat, and each scalar a float."""
    flat = {}
    for name, value in sorted(logs.items()):
        if isinstance(value, dict):
            flat.update(_on_host(value))
        elif keras.ops.is_tensor(value):
            array = keras.ops.convert_to_numpy(value)
            flat[name] = array if array.ndim else float(array)
        else:
            flat[name] = value
    return flat


def share_among_workers(callbacks: list[keras.callbacks.Callback]) -> None:
    """Lets the `Throughput` callbacks exchange their counts, if every worker has as many."""
    ours = [callback for callback in callbacks if isinstance(callback, Throughput)]
    everywhere = len(set(job.engine().gather_objects(len(ours), "throughput"))) == 1
    for callback in ours:
        callback._on_every_worker = everywhere
