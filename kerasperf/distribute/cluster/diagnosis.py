"""Says, from what the ranks last told each other, who holds a job up."""

import dataclasses
import enum
import os
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from kerasperf.distribute.cluster.rendezvous import name_ranks


class State(enum.IntEnum):
    RUNNING = 0
    LEAVING = 1
    FAILED = 2


class Report(NamedTuple):
    """What a rank tells the others, about once a second.

    Attributes:
        state: A `State`.
        completed: How many collectives it has come out of.
        waiting: How many it is in.
        waited: For how many seconds none has begun or ended, if it is in one.
        asks: The key of the divided arrays that it wants whole, or 0.
        holds: Whether it has parts of any, which another rank may yet ask for.
    """

    state: int
    completed: int
    waiting: int
    waited: int
    asks: int = 0
    holds: int = 0


@dataclasses.dataclass(frozen=True)
class Peer:
    """A rank's process, as the ranks on its host can find it."""

    host: str
    pid: int
    started: float

    @classmethod
    def this(cls) -> "Peer":
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())

    def process(self) -> psutil.Process | None:
        """The process, if it can be seen from here. Containers may share a host name."""
        try:
            process = psutil.Process(self.pid)
            is_same = self.host == socket.gethostname() and process.create_time() == self.started
        except psutil.Error:
            return None
        return process if is_same else None


class Neighbours:
    """The ranks whose processes this one can look at."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        found = {rank: peer.process() for rank, peer in enumerate(peers)}
        self._processes = {rank: process for rank, process in found.items() if process}

    def dead(self) -> list[int]:
        return self._with_status(psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)

    def frozen(self) -> list[int]:
        return self._with_status(psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def _with_status(self, *statuses: str) -> list[int]:
        return [rank for rank, process in self._processes.items() if _status(process) in statuses]


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def ranks_in(state: State, reports: Sequence[Report]) -> list[int]:
    return [rank for rank, report in enumerate(reports) if report.state == state]


def explain_timeout(
    timeout: float, frozen: Sequence[int], reports: Sequence[Report], waiting_in: Sequence[str]
) -> str:
    """Why this rank has waited so long. `reports` is empty if the ranks have stopped reporting."""
    absent = [rank for rank, report in enumerate(reports) if not report.waiting]
    if frozen:
        cause = f"{name_ranks(frozen)} froze (the process is stopped)"
    elif absent:
        cause = f"{name_ranks(absent)} got stuck and never came to the next exchange"
    elif reports:
        cause = (
            "every rank waits, so they make different calls or a link is too slow (this one "
            f"waits in {', '.join(map(repr, dict.fromkeys(waiting_in)))})"
        )
    else:
        cause = "a rank stopped answering: it is frozen, or its host or network is down"
    return (
        f"the job ends after a wait of {timeout:g} s: {cause}. If such a wait is normal here, "
        "raise the limit with kp.init(timeout=...) or KERASPERF_TIMEOUT."
    )


def rank_blamed_in(text: str) -> int | None:
    """The rank that froze, got stuck or never came, if `text` tells of such a timeout."""
    pattern = (
        r"the job ends after a wait of \S+ s: ranks? (\d+)"
        r"|The job cannot start: ranks? (\d+)[^.]* did not join"
        r"|Rank (\d+) did not answer at "
    )
    found = re.search(pattern, text)
    return int(next(filter(None, found.groups()))) if found else None
