"""Writes training logs to `metrics.jsonl` and to TensorBoard."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from kerasperf.analysis import record
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.mirror import Mirror
from kerasperf.runtime.storage.paths import Location
from kerasperf.runtime.storage.url import Url

_FLUSH_SECONDS = 2.0
_SEND_SECONDS = 30.0
_SENT_BYTES_A_SECOND = 100_000  # each upload is of the whole file, so a long one goes more rarely
_LONGEST_LINE = 2**20


class LogFiles:
    """Appends to the files in `folder`, buffered so that a step does not wait for the disk.

    What a full disk refuses is lost, in whole lines, and training goes on. The files of a URL grow
    in a temporary folder, and are uploaded now and then.
    """

    def __init__(self, folder: Location, *, tensorboard: bool) -> None:
        self._folder, self._mirror = folder, None
        try:
            if isinstance(folder, Url):
                check_writable(folder)
                self._mirror = Mirror(folder, [record.METRICS])
                folder = self._mirror.local
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / record.METRICS).open("a+b", buffering=0)
        except OSError as error:
            cause = error.strerror
            raise InputError(f"{self._folder}: cannot write logs there: {cause}.") from error
        # An earlier run may have been killed within a line.
        self._lines = [] if self._end_of_lines(self._size()) == self._size() else [""]
        self._flushed = self._sent = time.monotonic()
        self._charts = _Charts(folder / "tensorboard") if tensorboard else None

    def write_step(self, step: int, values: dict[str, Any]) -> None:
        self._lines.append(record.to_json({"step": step, **values}))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._chart("step", step, values)
            self._flush()

    def write_epoch(self, epoch: int, values: dict[str, Any]) -> None:
        self._lines.append(record.to_json({"end_of_epoch": epoch, **values}))
        self._chart("epoch", epoch, values)
        self._flush()

    def make_durable(self) -> int:
        """Puts all lines on the disk, and returns the file's length."""
        self._flush()
        with contextlib.suppress(OSError):
            os.fsync(self._file.fileno())
        self._send()
        return self._size()

    def cut(self, length: int) -> None:
        """Drops what was written after `make_durable` returned `length`, and any broken line."""
        self._lines.clear()
        self._file.truncate(self._end_of_lines(min(length, self._size())))

    def close(self) -> None:
        self._flush()
        with contextlib.suppress(OSError):
            self._file.close()
        if self._mirror:
            self._mirror.finish()

    def _send(self) -> None:
        if self._mirror:
            self._sent = time.monotonic()
            self._mirror.send()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _end_of_lines(self, length: int) -> int:
        """Where the last whole line within the first `length` bytes ends."""
        start = max(0, length - _LONGEST_LINE)
        return start + os.pread(self._file.fileno(), length - start, start).rfind(b"\n") + 1

    def _chart(self, unit: str, position: int, values: dict[str, Any]) -> None:
        if self._charts is None:
            return
        numbers = {f"{unit}/{k}": v for k, v in values.items() if isinstance(v, int | float)}
        try:
            self._charts.add(position, numbers)
        except OSError as error:
            self._charts = None
            notice(f"TensorBoard's files in {self._folder} end here: {error.strerror}.")

    def _flush(self) -> None:
        data = "".join(f"{line}\n" for line in self._lines).encode()
        self._lines.clear()
        self._flushed, size = time.monotonic(), self._size()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(size)
            notice(f"{self._folder / record.METRICS} will lack some steps: {error.strerror}.")
        if self._flushed - self._sent > max(_SEND_SECONDS, size / _SENT_BYTES_A_SECOND):
            self._send()


class _Charts:
    """One event file. TensorBoard's own writer would need a thread, which dies on a full disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"

    def add(self, position: int, numbers: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb
        from tensorboard.summary.writer.record_writer import RecordWriter

        now = time.time()
        events = [] if self._path.exists() else [Event(wall_time=now, file_version="brain.Event:2")]
        for name, value in numbers.items():
            events.append(Event(wall_time=now, step=position, summary=scalar_pb(name, value)))
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())
