"""Decides when to save: by steps, by the clock, or on a signal. Imports no backend."""

import numbers
import re
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from kerasperf.distribute import job
from kerasperf.distribute.agreement import poll
from kerasperf.distribute.cluster import progress
from kerasperf.distribute.launch.supervisor import stop_signals
from kerasperf.runtime import background
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

# A worker's wish is one of these, or TO_GROW plus a signal's number. The largest wins.
GO_ON, TIME_IS_UP, TO_GROW = 0, 1, 2
_SECONDS = {"s": 1, "m": 60, "h": 3600}


def parse_interval(value: Any, argument: str) -> tuple[int, float]:
    """The steps and the seconds between checkpoints, of which one is 0."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    text = str(value).strip().lower() if is_whole or isinstance(value, str) else ""
    if re.fullmatch(r"[0-9]{1,18}", text) and int(text):
        return int(text), 0
    if (found := re.fullmatch(r"([0-9]*\.?[0-9]+) ?(s|m|min|h)", text)) and float(found[1]):
        return 0, float(found[1]) * _SECONDS[found[2][0]]
    raise InputError(
        f"`{argument}` must be a number of steps above 0, or a time such as 30s, 10m or 2h. "
        f"Received: {value!r}."
    )


class Timing:
    """One worker's view of when the job saves.

    Attributes:
        heard: The job's wish, if a poll that was due anyway has asked for it at this step.
        launcher: Where an elastic job's progress goes, and the request to stop and grow comes from.
    """

    def __init__(self, every: int | str) -> None:
        self._steps, self._seconds = parse_interval(every, "every")
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        self.heard: int | None = None
        self.launcher = progress.Reporter()

    def restart(self, step: int) -> None:
        """Counts from now."""
        self._saved_step, self._saved_at = step, time.monotonic()
        self.launcher.saved(step, job.size())

    def steps_are_up(self, step: int) -> bool:
        return bool(self._steps) and step // self._steps > self._saved_step // self._steps

    def wish(self) -> int:
        """What this worker wants. Rank 0's clock is the job's."""
        if self._signal:
            return TO_GROW + self._signal
        if self.launcher.is_asked_to_stop():
            return TO_GROW
        is_late = 0 < self._seconds <= time.monotonic() - self._saved_at
        return TIME_IS_UP if is_late and job.rank() == 0 else GO_ON

    def agreed_wish(self) -> int:
        """What the job wants. All workers call it together."""
        heard, self.heard = self.heard, None
        return max(poll("checkpoint", self.wish())) if heard is None else heard

    def catch_signals(self, is_training: Callable[[FrameType | None], bool]) -> None:
        """Holds back the signals that would end the process, while `is_training` is true."""

        def handle(number: int, frame: FrameType | None) -> None:
            # Schedulers and launchers may each send a SIGTERM. Only a person asks twice.
            if not is_training(frame) or (self._signal and number == signal.SIGINT):
                self._signal = number
                self.release_signals()
                if number != signal.SIGINT:  # after which Python itself waits
                    background.finish()
                self.pass_signal_on()
            elif not self._signal:
                self._signal = number

        self._signal, self.heard = 0, None
        if threading.current_thread() is threading.main_thread():
            known = [number for number in stop_signals() if signal.getsignal(number) is not None]
            self._handlers = {number: signal.signal(number, handle) for number in known}
        else:
            notice("`fit` is not on the main thread, so a signal will not save a checkpoint.")

    def release_signals(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def pass_signal_on(self) -> None:
        """Delivers a signal that was held back, and that no save has answered."""
        number, self._signal = self._signal, 0
        if number:
            signal.raise_signal(number)

    def leave(self, wish: int) -> NoReturn:
        """Exits as the signal behind `wish` would have, after any handler of the user's."""
        if wish == TO_GROW:
            raise SystemExit(progress.GROW_EXIT_CODE)
        number, handler = wish - TO_GROW, self._handlers.get(wish - TO_GROW)
        if callable(handler):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
