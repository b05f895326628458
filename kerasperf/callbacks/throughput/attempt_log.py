"""Keeps `attempts.json` up to date, so that a run which is killed knows where its time went."""

import atexit
import contextlib
import dataclasses
import itertools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from kerasperf.analysis import goodput, record
from kerasperf.analysis.goodput import Attempt, History, Work
from kerasperf.callbacks.throughput.pause_clock import PauseClock
from kerasperf.callbacks.throughput.step_meter import Ended
from kerasperf.runtime.errors import InputError, StorageError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, exists
from kerasperf.runtime.storage.url import Url

_DISK_SECONDS, _STORE_SECONDS = 1.0, 10.0  # between two writes
_is_first_fit = True
_writing: dict["AttemptLog", Callable[[], bool]] = {}  # with whether its `fit` runs


class AttemptLog:
    """The attempt of one `fit`, after those before it.

    A thread writes the file, since `fit` may be killed deep in a compile or an evaluation.

    Args:
        folder: Where the file is. Without one, only a checkpoint tells of earlier attempts.
        clock: That of the time between the steps.
        is_running: Whether the `fit` still is. One that raises tells no callback.
    """

    def __init__(
        self,
        folder: Location | None,
        workers: int,
        clock: PauseClock,
        is_running: Callable[[], bool],
    ) -> None:
        global _is_first_fit
        self._folder, self._workers, self._clock = folder, workers, clock
        # What came before a later `fit`, or before one at a prompt, was not its start-up.
        is_own_process = _is_first_fit and not hasattr(sys, "ps1")
        self._began = goodput.process_start() if is_own_process else time.time()
        self._origin, _is_first_fit = time.perf_counter() - (time.time() - self._began), False
        _close_stopped()
        self._earlier = self._stored()
        self._saved = self._earlier.kept
        self._resumed: Work | None = None
        self._work, self._steady, self._start_up = Work(), Work(), 0.0
        self._last_call: float | None = None
        self._paused_before = 0.0  # the first step
        self._has_begun = self._has_saved = False
        self._final: History | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="kp-attempts", daemon=True)
        if folder is not None:
            self._write()
            _writing[self] = is_running
            self._thread.start()

    def resume(self, state: dict[str, Any] | None) -> None:
        """Takes what `save` returned. A checkpoint of an earlier release has none."""
        stored = History.from_json(state) if state else History()
        since = self._since(stored.attempts[0]) if stored.attempts else self._unfinished()
        known = goodput.merged(stored.attempts, since)
        self._earlier, self._resumed, self._saved = History(known), stored.kept, stored.kept

    def begin_epoch(self, epoch: int) -> None:
        """By the first, it is known whether this `fit` goes on with a run."""
        if self._last_call is None:  # a resume may have had only an epoch's evaluation left
            self._paused_before = sum(self._pauses().values())
        if self._has_begun or self._resumed is not None:
            return
        # With `initial_epoch`, something else has resumed it, and what that kept is not known.
        self._earlier, self._saved = History(() if epoch else self._unfinished()), Work()
        self._has_begun = True

    def add(self, ended: Ended) -> None:
        """A call that compiles is start-up, but for what its steps usually take."""
        steps, seconds = int(ended.call["steps"]), ended.call["seconds"]
        if self._last_call is None:
            self._start_up = ended.seconds - seconds - self._origin - self._paused_before
        if ended.call["may_compile"]:
            usual = min(seconds, steps * self._steady.seconds / max(self._steady.steps, 1))
            self._start_up, seconds = self._start_up + seconds - usual, usual
        else:
            self._steady = _sum(self._steady, Work(steps, seconds))
        self._work, self._last_call = _sum(self._work, Work(steps, seconds)), ended.seconds

    def save(self) -> dict[str, Any]:
        """What a checkpoint keeps. All calls must have been added."""
        history = self.history()
        self._saved, self._has_saved = history.kept, True
        return history.to_json()

    def history(self) -> History:
        """The run as it stands, if its steps so far are kept."""
        kept = _sum(self._resumed or Work(), self._work)
        return self._final or History((*self._earlier.attempts, self._attempt()), kept)

    def finish(self) -> None:
        *earlier, own = self.history().attempts
        if self._has_saved:  # `fit` has waited for the last write since its last epoch
            waited = time.perf_counter() - self._clock.turn()[1]
            own.seconds["checkpoints"] += waited
            if self._last_call is None:  # all its time has counted as start-up
                own.seconds["start_up"] = max(0.0, own.seconds["start_up"] - waited)
        attempts = [*earlier, dataclasses.replace(own, finished=True)]
        # To open a run that had finished is no attempt at it.
        after = [*self._unfinished(), own]
        if len(after) < len(attempts) and not any(one.steps for one in after):
            attempts = attempts[: -len(after)]
        self._final = History(tuple(attempts), self.history().kept)
        self._close()

    def _close(self) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        elif self._final:  # no `fit` has called the callback, so the thread has not stayed
            self._write()

    def _attempt(self, *, with_open_step: bool = False) -> Attempt:
        now, (kind, since) = time.perf_counter(), self._clock.turn()
        pauses = self._pauses()
        if kind in pauses:
            pauses[kind] += now - max(since, self._last_call or since)
        seconds = {**pauses, "steps": self._work.seconds, "start_up": self._start_up}
        if self._last_call is None:
            seconds["start_up"] = max(0.0, now - self._origin - sum(pauses.values()))
        elif kind is None and with_open_step:  # it may wait for a rank that is gone
            seconds["steps"] += now - max(since, self._last_call)
        ended = self._began + now - self._origin
        return Attempt(self._began, ended, self._workers, self._work.steps, seconds)

    def _pauses(self) -> dict[str, float]:
        return {use: self._clock.totals.get(use, 0.0) for use in ("checkpoints", "evaluation")}

    def _since(self, first: Attempt) -> tuple[Attempt, ...]:
        """The file's attempts from the first of a checkpoint's. Any before are another run's."""
        attempts = self._earlier.attempts
        return tuple(itertools.dropwhile(lambda one: one.began != first.began, attempts))

    def _unfinished(self) -> tuple[Attempt, ...]:
        """The earlier attempts since the last that finished."""
        attempts = self._earlier.attempts
        return attempts[max((n + 1 for n, one in enumerate(attempts) if one.finished), default=0) :]

    def _stored(self) -> History:
        if self._folder is not None and exists(self._folder / record.ATTEMPTS):
            try:
                return goodput.read(self._folder)
            except InputError as error:
                notice(f"{error} The goodput will count their time as down.")
        return History()

    def _keep_writing(self) -> None:
        pause = _STORE_SECONDS if isinstance(self._folder, Url) else _DISK_SECONDS
        written = time.monotonic()
        while not self._ended.wait(_DISK_SECONDS) and _writing[self]():
            if time.monotonic() - written >= pause:
                self._write()
                written = time.monotonic()
        self._write()
        del _writing[self]

    def _write(self) -> None:
        """A disk that is full, or a store that is away, costs only the record's last seconds."""
        if self._folder is None:
            return
        attempts = (*self._earlier.attempts, self._attempt(with_open_step=True))
        content = (self._final or History(attempts, self._saved)).to_json()
        path = self._folder / record.ATTEMPTS
        with contextlib.suppress(InputError, OSError, StorageError):
            if isinstance(path, Url):
                text = record.to_json({"format": record.FORMAT, **content})
                path.write_bytes(text.encode(), patient=False)
            else:
                record.write_json(path, content)


def _close_stopped() -> None:
    """Has each `fit` that has raised make its last entry now."""
    for log, is_running in list(_writing.items()):
        if not is_running():
            log._close()


atexit.register(_close_stopped)


def _sum(first: Work, second: Work) -> Work:
    return Work(first.steps + second.steps, first.seconds + second.seconds)
