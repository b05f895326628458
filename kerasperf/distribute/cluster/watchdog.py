"""Ends this worker when the job cannot go on, since a collective would wait for ever.

One thread exchanges a report with all ranks every second, through the engine. A second thread
judges, because the first blocks when a rank is frozen. A rank that exits says so in a last
report, after which there are no more, and any collective that another rank begins is a fault.
One that holds shards stays until all exit, since another may yet save them.
"""

import atexit
import contextlib
import dataclasses
import os
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import NoReturn

from kerasperf.distribute.cluster.diagnosis import (
    Neighbours,
    Peer,
    Report,
    State,
    explain_timeout,
    ranks_in,
)
from kerasperf.distribute.cluster.fetching import Fetches
from kerasperf.distribute.cluster.meeting import Meetings
from kerasperf.distribute.cluster.rendezvous import name_ranks
from kerasperf.distribute.cluster.variables import FOLLOW_ON_EXIT_CODE, RANK
from kerasperf.distribute.engines.engine import DifferentCallsError, JobEngine
from kerasperf.runtime import background
from kerasperf.runtime.notices import notice

_PULSE_SECONDS = 1.0
_TICK_SECONDS = 0.5
# Lets the rank that caused the end exit first, so that launchers report its error and exit code.
_GRACE_SECONDS = 3.0
_FAILED_EXIT_SECONDS = 12.0
_MOST_PULSES_TO_LEAVE = 15
_LAST_WRITE_SECONDS = 60.0  # for a checkpoint that is being written


def end_process(message: str, code: int = 1) -> NoReturn:
    """Exits from any thread, whatever the main thread is blocked in."""
    if message:
        notice(message, every_rank=True)
    background.finish(_LAST_WRITE_SECONDS)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def end_process_later(seconds: float, message: str) -> threading.Timer:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), end_process, [message])
    timer.daemon = True
    timer.start()
    return timer


def _leaving(reports: list[Report]) -> list[int]:
    """The collectives that each rank has made which may exit now."""
    made = [reports[rank].completed for rank in ranks_in(State.LEAVING, reports)]
    if not made or len(made) == len(reports) or not any(report.holds for report in reports):
        return made
    is_missed = any(report.completed + report.waiting > min(made) for report in reports)
    return made if is_missed else []


class Watchdog:
    """Watches the job from its construction, which is collective, until the process exits.

    Attributes:
        timeout: How many seconds this rank waits in a collective.
    """

    def __init__(self, engine: JobEngine, timeout: float) -> None:
        self.timeout = timeout
        self._engine = engine
        self._pid = os.getpid()
        peers = engine.gather_objects(dataclasses.astuple(Peer.this()), "kerasperf peers")
        self._neighbours = Neighbours([Peer(*peer) for peer in peers])
        self._state = State.RUNNING
        self._reports: list[Report] = []
        self._waited = 0.0  # in a collective
        self._silence = 0.0  # since the last reports
        self._lost = False  # the engine has failed
        self._parted = False  # the last reports have been exchanged
        self._told = False  # where this rank is stuck
        self._meetings = Meetings(engine, lambda: self.timeout)
        self._fetches = Fetches(engine, self._meetings.wake)
        self._released = threading.Event()
        self._pulse_thread = threading.Thread(target=self._pulse, name="kp-pulse", daemon=True)
        self._judge_thread = threading.Thread(target=self._judge, name="kp-judge", daemon=True)
        self._pulse_thread.start()
        self._judge_thread.start()
        self._previous_hook, sys.excepthook = sys.excepthook, self._on_uncaught
        atexit.register(self._leave)  # after Horovod's own handler, so that this runs before it

    def _pulse(self) -> None:
        pulses_to_leave = _MOST_PULSES_TO_LEAVE
        try:
            while pulses_to_leave:
                self._meetings.pause(_PULSE_SECONDS if self._state == State.RUNNING else 0.0)
                begun, waiting = self._engine.progress()
                calls = begun - len(waiting), len(waiting), int(self._waited)
                own = Report(self._state, *calls, self._fetches.asks, int(self._fetches.holds))
                reports = self._reports = self._meetings.pulse(own)
                self._silence = 0.0
                self._fetches.serve(reports)
                leaving = _leaving(reports)
                pulses_to_leave -= bool(leaving)
                # A rank stays until the others have received all that it sent.
                delivered = leaving and min(report.completed for report in reports) >= min(leaving)
                if delivered or ranks_in(State.FAILED, reports):
                    break
                self._tell_if_stuck(own, reports)
            self._parted = True
            self._engine.pulse(own)  # whoever is through this knows that all have the reports
            self._engine.part()
        except DifferentCallsError as error:
            end_process(f"the job ends: {error}. All must make the same calls, in one order.")
        except Exception:
            self._lost = not self._parted
        finally:
            self._fetches.close()

    def _tell_if_stuck(self, own: Report, reports: list[Report]) -> None:
        longest = max(report.waited for report in reports)
        if own.waiting or longest < max(self.timeout - 3 * _PULSE_SECONDS, self.timeout / 2):
            return
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame and not self._told:
            self._told = True
            at = traceback.extract_stack(frame, limit=1)[0]
            place = f"{at.filename}, line {at.lineno}, in {at.name}"
            notice(f"the others wait for rank {self._engine.rank}, at {place}.", every_rank=True)

    def _judge(self) -> None:
        last, before, since_fault = time.monotonic(), None, 0.0
        while not self._released.wait(_TICK_SECONDS):
            now = time.monotonic()
            # Time during which this process was itself suspended does not count.
            passed, last = min(now - last, 4 * _TICK_SECONDS), now
            progress = self._engine.progress()
            waiting = progress[1]
            self._waited = self._waited + passed if waiting and progress == before else 0.0
            self._silence += passed
            before = progress
            if self._state == State.FAILED:
                continue  # it has a deadline of its own
            if cause := self._known_cause(bool(waiting)) or self._unknown_cause():
                since_fault += passed
                if since_fault > _GRACE_SECONDS:
                    code = FOLLOW_ON_EXIT_CODE if RANK in os.environ else 1
                    end_process(f"the job ends: {cause}.", code)
                continue
            since_fault = 0.0
            held_at_exit = self._state == State.LEAVING and not self._parted
            if self._waited > self.timeout or (held_at_exit and self._silence > self.timeout):
                fresh = self._reports if self._silence < self.timeout * 0.75 else []
                frozen = self._neighbours.frozen()
                end_process(explain_timeout(self.timeout, frozen, fresh, waiting))

    def _known_cause(self, is_waiting: bool) -> str | None:
        """Which other rank's end stops this one."""
        if not self._parted:
            is_late = self._lost or self._silence > 2 * _PULSE_SECONDS
            dead = self._neighbours.dead() if is_late else []
            return f"{name_ranks(dead)} died" if dead and not self._parted else None
        if self._state != State.RUNNING:
            return None
        if failed := ranks_in(State.FAILED, self._reports):
            return f"{name_ranks(failed)} failed"
        if is_waiting:
            left = name_ranks(ranks_in(State.LEAVING, self._reports))
            return f"{left} exited while the others had more to exchange"
        return None

    def _unknown_cause(self) -> str | None:
        return "a rank died, or the link to it broke" if self._lost else None

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid or sys.flags.inspect or hasattr(sys, "ps1"):
            self._previous_hook(kind, error, trace)
            return
        if self._engine.has_caused(error):
            # If another rank's end broke this collective, one line says more than a traceback.
            deadline = time.monotonic() + 2 * _PULSE_SECONDS
            while self._known_cause(True) or time.monotonic() < deadline:
                time.sleep(0.05)
        try:
            self._previous_hook(kind, error, trace)
        finally:
            # After Ctrl-C the others may still be saving their work, so they are not stopped.
            self._state = State.LEAVING if kind is KeyboardInterrupt else State.FAILED
            self._meetings.wake()
            if self._state == State.FAILED:
                end_process_later(_FAILED_EXIT_SECONDS, "")

    def _leave(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._state == State.RUNNING:
            self._engine.finish_calls()
        self._state = max(self._state, State.LEAVING)
        self._meetings.wake()
        self._pulse_thread.join()
        if self._lost:
            if self._state == State.FAILED:
                end_process("")  # shutting a broken engine down may hang
            self._judge_thread.join()  # which ends the process
        self._released.set()
        self._judge_thread.join()
