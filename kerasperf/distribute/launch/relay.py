"""Brings the workers' standard error to the user: rank 0's, the others' notices, and one error."""

import collections
import contextlib
import os
import re
import select
import signal
import subprocess
import termios
import time
import tty
from collections.abc import Iterator

from kerasperf.distribute.cluster.variables import FOLLOW_ON_EXIT_CODE

_NOTICE = b"kerasperf: "
_TRACEBACK = b"Traceback (most recent call last):"
# How TensorFlow and Horovod begin an error. One may be only the echo of another rank's death,
# which the supervisor learns of a moment later.
_NATIVE_ERROR = re.compile(
    rb"^([EWF]\d{4} |\[?\d{4}-\d\d-\d\d [\d:.]+ [EWF] |WARNING: All log)", re.M
)
_HOLD_SECONDS = 1.0
# What is surely such an echo. It is shown only if no rank turns out to have a cause of its own.
_ECHO = re.compile(
    rb"Horovod has been shut down|Collective ops is aborted|kerasperf: the job ends:"
)
_ECHO_HOLD_SECONDS = 20.0
_KEPT_BYTES = 1 << 16
_SHOWN_LINES = 40
_LONGEST_WORDS = 500
_SHOW_CURSOR = b"\x1b[?25h"


class Relay:
    """Reads what the workers write, and decides what the user sees.

    It counts them from 0. In the job, and so in what it says, the first is `first_rank`.
    """

    def __init__(self, all_output: bool, first_rank: int = 0) -> None:
        self._all_output, self._first_rank = all_output, first_rank
        self._ranks: dict[int, int] = {}  # by file descriptor
        self._tails: dict[int, bytes] = collections.defaultdict(bytes)
        self._partial: dict[int, bytes] = collections.defaultdict(bytes)
        self._notices: set[bytes] = set()
        self._shown = b""
        self._held, self._held_until = b"", 0.0
        self._is_muted = False

    @contextlib.contextmanager
    def streams(self, rank: int) -> Iterator[tuple[int | None, int | None, int]]:
        """The standard input, output and error to start `rank` with."""
        if rank == 0 and os.isatty(2):  # a terminal of its own, so that it draws progress bars
            reader, writer = os.openpty()
            tty.setraw(writer)

            def resize(*_: object) -> None:
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(reader, termios.tcgetwinsize(2))

            resize()
            signal.signal(signal.SIGWINCH, resize)
        else:
            reader, writer = os.pipe()
        self._ranks[reader] = rank
        try:
            if rank == 0:
                yield None, None, writer
            else:
                yield subprocess.DEVNULL, writer if self._all_output else subprocess.DEVNULL, writer
        finally:
            os.close(writer)

    def sources(self) -> list[int]:
        return list(self._ranks)

    def pump(self) -> bool:
        """Handles what has been written so far. Returns whether there was any."""
        ready = select.select(self.sources(), [], [], 0)[0]
        for source in ready:
            rank, data = self._ranks[source], b""
            with contextlib.suppress(OSError):  # how a terminal says that it was closed
                data = os.read(source, _KEPT_BYTES)
            if not data:
                del self._ranks[source]
            self._tails[rank] = (self._tails[rank] + data)[-_KEPT_BYTES:]
            if not self._is_muted:
                self._from_first(data) if rank == 0 else self._from_other(rank, data)
        if self._held and self._is_due():
            self._release()
        return bool(ready)

    def show_failure(self, rank: int, code: int) -> None:
        """Shows why `rank` ended, unless that has been shown, and nothing more from anyone."""
        self._is_muted = rank != 0
        self._drain()
        if rank == 0:
            self._held = _error_in(self._held) if code == FOLLOW_ON_EXIT_CODE else self._held
            self._release()
        self._held, self._is_muted = b"", True
        error = b"" if rank == 0 else _error_in(self._tails[rank])
        last_line = error.rstrip().rpartition(b"\n")[2].strip()
        if code < 0:
            self._write(b"" if last_line in self._shown else error)
            hint = " Did it run out of memory?" if -code == signal.SIGKILL else ""
            self.say(f"rank {self._first_rank + rank} was killed by {_signal_name(-code)}.{hint}")
        elif not self._tails[rank].strip():
            self.say(f"rank {self._first_rank + rank} failed with exit code {code}.")
        elif last_line not in self._shown:
            if code not in (2, FOLLOW_ON_EXIT_CODE) and not error.startswith(_NOTICE):
                self.say(f"rank {self._first_rank + rank} failed with exit code {code}:")
            self._write(error)

    def last_words(self, rank: int) -> str:
        """The exception or the error message that `rank` ended on, or nothing."""
        error = _error_in(self._tails[rank])
        if error.startswith(_TRACEBACK):
            lines = error.rpartition(_TRACEBACK)[2].splitlines()
            error = next((line for line in lines if line[:1].strip()), b"")
        elif not error.startswith((_NOTICE + b"error: ", _NOTICE + b"the job ends after")):
            return ""
        return error.partition(b"\n")[0][:_LONGEST_WORDS].decode(errors="replace")

    def say(self, message: str) -> None:
        self._write(self._fresh_line() + _NOTICE + message.encode(errors="replace") + b"\n")

    def close(self) -> None:
        self._drain()
        self._release()
        if self._shown.rfind(b"\x1b[?25l") > self._shown.rfind(_SHOW_CURSOR):
            self._write(_SHOW_CURSOR)  # a progress bar was cut short

    def _drain(self) -> None:
        for _ in range(64):  # a worker that still runs may never stop writing
            if not self.pump():
                return

    def _from_first(self, data: bytes) -> None:
        if not self._held:
            self._held_until = time.monotonic() + _HOLD_SECONDS * bool(_NATIVE_ERROR.search(data))
        if _ECHO.search(data):
            self._held_until = time.monotonic() + _ECHO_HOLD_SECONDS
        self._held += data

    def _is_due(self) -> bool:
        is_amid_notice = self._held.rpartition(b"\n")[2].startswith(_NOTICE)
        return time.monotonic() >= self._held_until + _HOLD_SECONDS * is_amid_notice

    def _release(self) -> None:
        lines, self._held = self._held.splitlines(keepends=True), b""
        # Another rank may have given one of its notices already.
        self._write(b"".join(line for line in lines if line.rstrip() not in self._notices))

    def _from_other(self, rank: int, data: bytes) -> None:
        *lines, rest = (self._partial[rank] + (data or b"\n")).split(b"\n")
        self._partial[rank] = rest[-_KEPT_BYTES:]
        for line in filter(None, lines):
            if self._all_output:
                self._write(
                    b"%s[rank %d] %s\n" % (self._fresh_line(), self._first_rank + rank, line)
                )
            elif line.startswith(_NOTICE) and line not in self._notices and not _ECHO.match(line):
                self._notices.add(line.rstrip())
                if line not in self._shown:
                    self._write(self._fresh_line() + line + b"\n")

    def _fresh_line(self) -> bytes:
        return b"\n" if self._shown and not self._shown.endswith(b"\n") else b""

    def _write(self, data: bytes) -> None:
        self._shown = (self._shown + data)[-_KEPT_BYTES:]
        with contextlib.suppress(OSError):  # nobody reads any more
            while data:
                data = data[os.write(2, data) :]


def _error_in(text: bytes) -> bytes:
    """The last traceback or message in what a rank wrote, else its last lines."""
    lines = text.rstrip().splitlines(keepends=True)
    tracebacks = [i for i, line in enumerate(lines) if line.startswith(_TRACEBACK)]
    notices = [i for i, line in enumerate(lines) if line.startswith(_NOTICE)]
    start = max(tracebacks[-1:] + notices[-1:], default=max(0, len(lines) - _SHOWN_LINES))
    while start in tracebacks[1:] and b"exception" in b"".join(lines[max(0, start - 2) : start]):
        start = tracebacks[tracebacks.index(start) - 1]  # with the exceptions that led to it
    return b"".join(lines[start:]) + b"\n" if lines else b""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
