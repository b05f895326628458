"""`kp.callbacks.Timeline`: what ran when, in a few training steps."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from kerasperf import backend
from kerasperf.analysis import record
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.measuring import ProfilerBusyError
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.callbacks.timeline import events as timeline_events
from kerasperf.callbacks.timeline.steps import parse_steps
from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.mirror import Mirror
from kerasperf.runtime.storage.paths import PathLike, location
from kerasperf.runtime.storage.url import Url

Run = Callable[[Iterator[Batch]], Logs]
_LISTED = 10
# A process has one profiler. This stops it, also after a `fit` that raised while it ran.
_recording = contextlib.ExitStack()


class Timeline(keras.callbacks.Callback):
    """Traces some steps of any Keras model, and lists their costliest ops.

        model.fit(dataset, callbacks=[kp.callbacks.Timeline("logs", steps=(10, 12))])

    Each worker writes into `log_dir/timeline/rankN`: a trace for Perfetto, TensorBoard's profile,
    and the list of ops. `Throughput` does not time the traced steps. It logs no keys.

    Args:
        log_dir: The folder or the URL to write under.
        steps: The first and the last step to trace, as a pair or as "A:B". They count from 1 at
            the start of `fit`, through all its epochs.

    Attributes:
        ops: A dict for each type of op, costliest first: `op`; `part`, "step" or "input";
            `seconds_per_step`; `share` of all ops' time; `calls_per_step`; and `costliest`, the
            name of the op of that type which took longest. Empty until the steps are traced.
    """

    def __init__(self, log_dir: PathLike, steps: str | int | Sequence[int] = (5, 7)) -> None:
        super().__init__()
        self._log_dir = location(log_dir)
        self._first, self._last = parse_steps("steps", steps)
        self.ops: list[dict[str, Any]] = []

    def on_train_begin(self, logs: Logs | None = None) -> None:
        _recording.close()
        self._done, self._in_call, self.ops = 0, 0, []
        self._logs: Logs = {}
        self._began_at: int | None = None
        self._is_tracing = False
        self._target = target = self._log_dir / "timeline" / f"rank{job.rank()}"
        try:
            check_writable(target)
        except OSError as error:
            raise InputError(f"{target}: cannot write a trace there: {error.strerror}.") from error
        self._mirror = Mirror(target) if isinstance(target, Url) else None
        self._folder = self._mirror.local if self._mirror else Path(str(target))
        self._trained = self.model  # on JAX, each use of `self.model` in an epoch copies all state
        Adapter.of(self._trained).add_hook(self, self._step)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        most = self._trained.steps_per_execution
        self._in_call = min(most, (self.params.get("steps") or batch + most) - batch)
        if self._began_at is None and self._done + self._in_call >= self._first:
            self._began_at = self._done
            self._start()

    def on_train_end(self, logs: Logs | None = None) -> None:
        Adapter.of(self._trained).remove_hook(self)
        if self._is_tracing and self._done != self._began_at:
            self._finish()
        elif self._done < self._first:
            if self._is_tracing:  # of a step for which there was no data
                _recording.close()
            notice(
                f"nothing was traced: training ended at step {self._done}, before {self._first}."
            )
        if self._mirror:
            self._mirror.finish()

    def _start(self) -> None:
        backend.measuring.wait_for_step(self._trained, self._logs)  # or its ops would be counted
        try:
            _recording.enter_context(self._profiling())
        except ProfilerBusyError:
            notice("nothing was traced: another profiler is running, such as TensorBoard's.")
            return
        if exchanges := getattr(job.engine(), "timeline", None):
            _recording.enter_context(exchanges(self._file("horovod.json")))
        # Now around all other hooks: their work is traced, and none times the writing.
        Adapter.of(self._trained).remove_hook(self)
        Adapter.of(self._trained).add_hook(self, self._step)

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[None]:
        model = self._trained
        with backend.measuring.profiling(self._folder):
            model.is_traced = self._is_tracing = True
            try:
                yield
            finally:
                model.is_traced = self._is_tracing = False

    def _step(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        """A hook: for an `on_train_batch_end`, Keras would wait for every step of the run."""
        steps, self._in_call = self._in_call, 0
        if not steps:  # left behind by a `fit` that raised
            return run(iterator)
        self._logs = self._marked(run, iterator) if self._is_tracing else run(iterator)
        self._done += steps
        if self._is_tracing and self._done >= self._last:
            self._finish()
        return self._logs

    def _marked(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        try:
            with backend.measuring.marking_step(timeline_events.STEP, self._done + 1):
                logs = run(iterator)
                backend.measuring.wait_for_step(self._trained, logs)
                return logs
        except backend.measuring.END_OF_DATA:
            raise
        except BaseException:
            _recording.close()
            raise

    def _finish(self) -> None:
        first, trace = (self._began_at or 0) + 1, self._file("trace.json.gz")
        _recording.close()
        profile = max(self._folder.glob("plugins/profile/*/*.xplane.pb"), key=os.path.getmtime)
        events = timeline_events.read_events(profile)
        self.ops = timeline_events.costliest_ops(events, self._done - first + 1)
        notice(f"the costliest ops of steps {first} to {self._done}:\n{_table(self.ops[:_LISTED])}")
        try:
            timeline_events.write_trace(events, trace)
            stored = {"first_step": first, "last_step": self._done, "ops": self.ops}
            record.write_json(self._file("ops.json"), stored)
        except OSError as error:  # no reason to lose the training
            notice(f"{trace} is not written: {error.strerror}.", every_rank=True)
        else:
            if self._mirror:
                self._mirror.send()
            notice(f"to see the steps, open {self._target / trace.name} at https://ui.perfetto.dev")

    def _file(self, ending: str) -> Path:
        return self._folder / f"steps-{self._first}-{self._last}.{ending}"


def _table(ops: Sequence[dict[str, Any]]) -> str:
    kinds = [op["op"][:48] + (" (input)" if op["part"] == "input" else "") for op in ops]
    width = max(map(len, ["op", *kinds]))
    lines = [f"  {'op':<{width}}    ms/step  share  calls  costliest"]
    for kind, op in zip(kinds, ops, strict=True):
        lines.append(
            f"  {kind:<{width}} {op['seconds_per_step'] * 1e3:10.3f} {op['share']:6.1%} "
            f"{op['calls_per_step']:6.0f}  {op['costliest'][-60:]}"
        )
    return "\n".join(lines)
