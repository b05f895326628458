"""The process between the launcher and its workers, which sees to it that none is left behind.

It stays in the launcher's process group, so the terminal's keys reach the workers directly.
"""

import contextlib
import ctypes
import dataclasses
import json
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from kerasperf.distribute.cluster import progress, variables
from kerasperf.distribute.cluster.diagnosis import rank_blamed_in
from kerasperf.distribute.cluster.rendezvous import reserve_port
from kerasperf.distribute.launch import growth
from kerasperf.distribute.launch.isolation import isolate
from kerasperf.distribute.launch.relay import Relay

_POLL_SECONDS = 0.05
_SECONDS_AFTER_SIGNAL = 25.0  # for workers that save a checkpoint when asked to stop
_SECONDS_FOR_CAUSE = 12.0  # for a failed rank to exit, after one that it brought down has
_SECONDS_TO_TERMINATE = 2.0
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


@dataclasses.dataclass(frozen=True)
class Plan:
    """A job, as the launcher describes it.

    `variables` holds each worker's own. `part` is this launcher's number among those that share the
    job, and how many they are. `absent` are the slots that an elastic job would like back.
    """

    command: list[str]
    variables: list[dict[str, str]]
    isolate: bool | None
    all_output: bool
    part: tuple[int, int] = (0, 1)
    absent: list[growth.Absent] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a job ended.

    Attributes:
        code: Its exit code.
        rank: The worker that caused its failure, counted on this host.
        error: That one's exception or message, without its numbers. Empty if it just died.
        has_trained: Whether an elastic job took a step under a `Checkpoint`.
        saved_steps: How far an elastic job's checkpoints had come.
        returning: The slots for which it has saved its work and stopped.
    """

    code: int
    rank: int | None = None
    error: str = ""
    has_trained: bool = False
    saved_steps: int = 0
    returning: list[int] = dataclasses.field(default_factory=list)


def stop_signals() -> list[signal.Signals]:
    """The signals that end a job, less those that this process ignores, as under nohup."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def die_with_parent() -> None:
    """Has the system kill this process when its parent ends."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


class Supervisor:
    """Runs one job. `launcher` is a pipe that brings the launcher's signals, a byte each."""

    def __init__(self, plan: Plan, launcher: int) -> None:
        self._plan = plan
        self._launcher = launcher
        self._first_rank = plan.part[0] * len(plan.variables)
        self._relay = Relay(plan.all_output, self._first_rank)
        self._workers: list[subprocess.Popen[bytes]] = []
        self._own_signals: list[int] = []  # the workers share the group, so they had these too
        self._passed_signals: list[int] = []
        self._returning: list[int] = []

    def run(self) -> Ending:
        for number in stop_signals():
            signal.signal(number, lambda number, frame: self._own_signals.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # the launcher has blocked it
        if self._plan.isolate is not False and not isolate() and self._plan.isolate:
            self._relay.say(
                "this system allows no private network namespace, so this host's other users "
                "can reach the job."
            )
        _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans become our children, and can still be found
        with contextlib.ExitStack() as stack:
            exits = stack.enter_context(tempfile.TemporaryDirectory(prefix="kerasperf-job-"))
            ports = [stack.enter_context(reserve_port()) for _ in self._plan.variables]
            shared = {variables.PORTS: ",".join(map(str, ports)), variables.EXITS: exits}
            if self._plan.part[1] == 1:  # not in the plan, which all can read in our arguments
                shared[variables.SECRET] = secrets.token_hex(32)
            shared[variables.PARTS] = str(self._plan.part[1])
            stack.callback(self._relay.close)
            stack.callback(_end_descendants)
            for rank, own in enumerate(self._plan.variables):
                if self._own_signals:  # a worker that started now would miss it
                    return Ending(128 + self._own_signals[0])
                try:
                    self._start(rank, {**shared, **own, variables.RANK: str(rank)})
                except OSError as error:
                    self._relay.say(f"cannot run {self._plan.command[0]}: {error.strerror}.")
                    return Ending(2)
            files = progress.Files(Path(exits))
            if absent := [growth.Absent(*one) for one in self._plan.absent]:
                arguments = files, absent, self._returning
                threading.Thread(target=growth.watch, args=arguments, daemon=True).start()
            ending = self._wait(Path(exits), files)
            has_trained, steps = files.training.exists(), files.saved_steps()
            return dataclasses.replace(ending, has_trained=has_trained, saved_steps=steps)

    def _start(self, rank: int, own: dict[str, str]) -> None:
        outer = (variables.JOINED, variables.SLOTS)  # of a job that this launcher is a child of
        inherited = {name: value for name, value in os.environ.items() if name not in outer}
        with self._relay.streams(rank) as (stdin, stdout, stderr):
            worker = subprocess.Popen(
                self._plan.command,
                env={**inherited, **own},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                preexec_fn=die_with_parent,
            )
        self._workers.append(worker)

    def _wait(self, exits: Path, files: progress.Files) -> Ending:
        ended: dict[int, int] = {}  # exit codes, in the order of exit
        deadline = float("inf")
        while len(ended) < len(self._workers) and time.monotonic() < deadline:
            ready = select.select([self._launcher, *self._relay.sources()], [], [], _POLL_SECONDS)[
                0
            ]
            if self._launcher in ready and not self._hear_launcher():
                return Ending(1)
            for rank, worker in enumerate(self._workers):
                if rank not in ended and worker.poll() is not None:
                    ended[rank] = worker.returncode
                    if worker.returncode == 0:
                        (exits / str(self._first_rank + rank)).touch()
            if signals := max(self._own_signals, self._passed_signals, key=len):
                wait = _SECONDS_AFTER_SIGNAL if len(signals) == 1 else 0
                deadline = min(deadline, time.monotonic() + wait)
            elif ended and files.stopped.exists():
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_SIGNAL)
            elif any(code not in (0, variables.FOLLOW_ON_EXIT_CODE) for code in ended.values()):
                break
            elif any(ended.values()):
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_CAUSE)
            self._relay.pump()

        is_unfinished = files.stopped.exists()  # even if a script has turned that into exit code 0
        if len(ended) == len(self._workers) and not any(ended.values()) and not is_unfinished:
            return Ending(0)
        if signals := self._own_signals or self._passed_signals:
            return Ending(128 + signals[0])
        if is_unfinished:
            return Ending(progress.GROW_EXIT_CODE, returning=list(self._returning))
        return self._failure(ended, files)

    def _failure(self, ended: dict[int, int], files: progress.Files) -> Ending:
        causes = [r for r, code in ended.items() if code not in (0, variables.FOLLOW_ON_EXIT_CODE)]
        rank = (causes or [r for r, code in ended.items() if code])[0]
        self._relay.show_failure(rank, ended[rank])
        if not causes or ended[rank] < 0:
            return Ending(1, rank)
        code, words = ended[rank], self._relay.last_words
        if (stuck := rank_blamed_in(words(rank))) in range(len(self._workers)):
            return Ending(code, stuck)
        if error := _without_numbers(words(rank)):
            # Which of those that have one error exits first is chance.
            first = next(r for r in range(rank + 1) if _without_numbers(words(r)) == error)
            return Ending(code, first, error)
        # A syntax error or a usage message. Above 128, a shell tells of a signal.
        is_refusal = code < 128 and not files.training.exists()
        return Ending(code, rank, f"exit code {code}" * is_refusal)

    def _hear_launcher(self) -> bool:
        """Passes on a signal that the launcher alone got. Returns whether the launcher lives."""
        message = os.read(self._launcher, 1)
        if message:
            self._passed_signals.append(message[0])
            time.sleep(_POLL_SECONDS)  # one sent to the whole group has then reached us too
            if len(self._passed_signals) > len(self._own_signals):
                for worker in self._workers:
                    worker.send_signal(message[0])
        return bool(message)


def _without_numbers(words: str) -> str:
    return re.sub(r"0x[0-9a-f]+|\d+", "", words)


def _end_descendants() -> None:
    numbers = (signal.SIGTERM, signal.SIGCONT)
    for _ in range(5):  # again, for those that were forked meanwhile
        processes = psutil.Process().children(recursive=True)
        if not processes:
            return
        for process in processes:
            for number in numbers:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        psutil.wait_procs(processes, _SECONDS_TO_TERMINATE)
        numbers = (signal.SIGKILL, signal.SIGCONT)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def main(launcher: str, answer: str, plan: str) -> int:
    """The first two are pipes: from the launcher, and to it."""
    ending = Supervisor(Plan(**json.loads(plan)), int(launcher)).run()
    with contextlib.suppress(OSError):  # the launcher has been killed
        os.write(int(answer), json.dumps(dataclasses.asdict(ending)).encode())
    return ending.code
