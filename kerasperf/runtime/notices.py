"""Things that the user should know, said once through the logger "kerasperf"."""

import logging
import sys

from kerasperf.runtime.credentials import without_logins


class _ToStandardError(logging.Handler):
    """Writes to `sys.stderr` as it is now: a progress display may have replaced it."""

    def emit(self, record: logging.LogRecord) -> None:
        # In one write, so that the lines of several ranks do not run into each other.
        print(f"kerasperf: {self.format(record)}\n", end="", file=sys.stderr, flush=True)


_logger = logging.getLogger("kerasperf")
_logger.setLevel(_logger.level or logging.WARNING)  # whatever the root logger's level is
_logger.addHandler(_ToStandardError())
_logger.propagate = False  # TensorFlow gives the root logger a handler, which would repeat each
_said: set[str] = set()
_is_speaker = True


def notice(message: str, *, every_rank: bool = False) -> None:
    """Logs `message` as a warning, unless this process has done so before.

    In a job only rank 0 speaks. Pass `every_rank=True` for what one rank alone can know, such
    as a broken file in its shard.
    """
    if message in _said or not (_is_speaker or every_rank):
        return
    _said.add(message)
    _logger.warning("%s", printable(without_logins(message)))


def printable(text: str) -> str:
    """Escapes control characters but line feeds, so that a file name cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def set_speaker(is_speaker: bool) -> None:
    """Tells this process whether it speaks for the job."""
    global _is_speaker
    _is_speaker = is_speaker


def forget() -> None:
    """Lets every notice be said again."""
    _said.clear()
