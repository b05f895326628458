"""Times what `fit` does between its steps: validation, and each of its callbacks."""

import re
import threading
import time
from typing import Protocol

import keras

from kerasperf.backend.interface.steps import Logs
from kerasperf.callbacks import internals

Label = tuple[str, str]  # the kind of pause, and who causes it

LOG_FILES = ("summaries", "Throughput's log files")
CHECKPOINT = ("checkpoints", "Checkpoint")
_VALIDATION = ("evaluation", "validation")
# By the name of a callback's class or of one of its bases.
_KINDS = {
    "checkpoints": re.compile("Checkpoint|Backup"),
    "evaluation": re.compile("Evaluat|Validat"),
    "summaries": re.compile("TensorBoard|Logger|Progress"),
}
# A trace was asked for, and the others' time is spent waiting for other ranks' callbacks.
_NO_FAULT = (
    "kerasperf.callbacks.timeline.callback",
    "kerasperf.callbacks.throughput.callback",
    "kerasperf.training.job_callbacks",
)


class Steps(Protocol):
    """Those that the host has started."""

    def idle_since(self) -> float:
        """When the last of them ended. Infinity if it has not."""

    def wait(self) -> None:
        """Waits until it has."""


class PauseClock:
    """Stands a marker before each callback of the running `fit`. The callbacks stay untouched.

    What they do while the device still has steps to run costs nothing, and is not counted.

    Attributes:
        began: When it was made.
        pauses: For each label, its seconds in all and in its longest turn.
        totals: The seconds of each kind of pause, which `restart` leaves as they are.
    """

    def __init__(self, member: keras.callbacks.Callback, steps: Steps) -> None:
        """Call it from the `on_train_begin` of `member`, one of the callbacks."""
        self._label: Label | None = None
        self._steps, self._thread = steps, threading.get_ident()
        self.totals: dict[str, float] = {}
        self.restart()
        self.began = self._start
        self._list = internals.calling_list(member)
        self._has_markers = False

    def add_markers(self) -> None:
        """Call it when an epoch begins. Until then another callback may rearrange the list."""
        if self._list is None or self._has_markers:
            return
        self._has_markers = True
        marked: list[keras.callbacks.Callback] = [_ValidationMarker(self, None)]
        for callback in self._list.callbacks:
            marked += [_Marker(self, _label_of(callback)), callback]
        self._list.callbacks = [*marked, _Marker(self, None)]

    @property
    def seconds(self) -> float:
        """The time since the start."""
        return time.perf_counter() - self._start

    def catch_up(self) -> bool:
        """Call it at a batch's end. Returns whether Keras has waited for that step.

        Unless a callback needs it to, Keras on JAX goes on, and leaves the end to another thread.
        """
        if has_waited := threading.get_ident() == self._thread:
            self._steps.wait()
        return has_waited

    def restart(self) -> None:
        self.pauses: dict[Label, tuple[float, float]] = {}
        self._start = self._since = time.perf_counter()

    def switch(self, label: Label | None) -> None:
        """Ends the present turn, and begins one of `label`."""
        now = time.perf_counter()
        if self._label is not None:
            seconds, longest = self.pauses.get(self._label, (0.0, 0.0))
            turn = max(0.0, now - max(self._since, self._steps.idle_since()))
            self.pauses[self._label] = (seconds + turn, max(longest, turn))
            self.totals[self._label[0]] = self.totals.get(self._label[0], 0.0) + turn
        self._label, self._since = label, now

    def turn(self) -> tuple[str | None, float]:
        """The kind of the present pause, if any, and when it began. Any thread may ask."""
        label = self._label
        return label and label[0], self._since

    def claim(self, label: Label) -> None:
        """Gives `label` the time until the next marker, unless this is someone's turn."""
        if self._label is None and self._has_markers:
            self.switch(label)

    def remove_markers(self) -> None:
        if self._list is not None:
            self._list.callbacks = [c for c in self._list.callbacks if not isinstance(c, _Marker)]
            self._list, self._has_markers = None, False


class _Marker(keras.callbacks.Callback):
    def __init__(self, clock: PauseClock, label: Label | None) -> None:
        super().__init__()
        self._clock, self._label = clock, label

    def _mark(self, position: int, logs: Logs | None = None) -> None:
        self._clock.switch(self._label)

    on_epoch_begin = on_epoch_end = on_train_batch_begin = _mark

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._clock.catch_up():
            self._mark(batch)


class _ValidationMarker(_Marker):
    """Each batch is a turn of its own, so that the one that traces can be told from the rest.

    The last lasts until the epoch ends: closing tf.data's iterator can take a second.
    """

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._clock.switch(_VALIDATION)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._clock.switch(_VALIDATION)


def _label_of(callback: keras.callbacks.Callback) -> Label | None:
    kind = type(callback)
    if isinstance(callback, _Marker) or kind.__module__ in _NO_FAULT:
        return None
    names = " ".join(base.__name__ for base in kind.__mro__)
    found = next((name for name, pattern in _KINDS.items() if pattern.search(names)), "callbacks")
    return found, kind.__name__.lstrip("_")
