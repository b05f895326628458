"""Writes training logs to `metrics.jsonl` and to TensorBoard."""

import time
from pathlib import Path
from typing import Any

from kerasperf.analysis import record
from kerasperf.runtime.errors import InputError

_FLUSH_SECONDS = 2.0


class LogFiles:
    """Appends to the files in `folder`, buffered so that a step does not wait for the disk."""

    def __init__(self, folder: Path, *, tensorboard: bool) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._lines = (folder / record.METRICS).open("a", encoding="utf-8")
        except OSError as error:
            raise InputError(f"{folder}: cannot write logs there: {error.strerror}.") from error
        self._flushed = time.monotonic()
        self._events = None
        if tensorboard:
            import tensorflow as tf

            self._events = tf.summary.create_file_writer(str(folder / "tensorboard"))

    def write_step(self, step: int, values: dict[str, Any]) -> None:
        self._lines.write(record.to_json({"step": step, **values}) + "\n")
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._chart("step", step, values)
            self._flush()

    def write_epoch(self, epoch: int, values: dict[str, Any]) -> None:
        self._lines.write(record.to_json({"end_of_epoch": epoch, **values}) + "\n")
        self._chart("epoch", epoch, values)
        self._flush()

    def close(self) -> None:
        self._lines.close()
        if self._events is not None:
            self._events.close()

    def _chart(self, unit: str, position: int, values: dict[str, Any]) -> None:
        if self._events is None:
            return
        import tensorflow as tf

        with self._events.as_default(step=position):
            for name, value in values.items():
                if isinstance(value, int | float):
                    tf.summary.scalar(f"{unit}/{name}", value)

    def _flush(self) -> None:
        self._lines.flush()
        if self._events is not None:
            self._events.flush()
        self._flushed = time.monotonic()
