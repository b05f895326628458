"""What a command does when its standard output or error cannot be written."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from kerasperf.runtime.errors import JobError


@contextlib.contextmanager
def results_or_error() -> Iterator[None]:
    """Within this, a result that cannot be printed raises `JobError`, or `BrokenPipeError`."""

    def refuse(error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            raise error
        raise JobError(f"Cannot write to standard output: {error.strerror}.") from error

    with _watched(sys.stdout, refuse) as stream, contextlib.redirect_stdout(stream):
        yield
        stream.flush()


@contextlib.contextmanager
def messages_if_possible() -> Iterator[None]:
    """Within this, a line of progress that cannot be printed is lost, and the work goes on."""
    with _watched(sys.stderr, lambda error: None) as stream, contextlib.redirect_stderr(stream):
        yield


@contextlib.contextmanager
def _watched(stream: TextIO | None, on_error: Callable[[OSError], None]) -> Iterator[Any]:
    if stream is None:  # it was closed when Python started. Writing to this one fails alike
        stream = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    try:
        yield _Watched(stream, on_error)
    finally:
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Watched:
    """A text stream whose errors go to `on_error`."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream, self._on_error = stream, on_error

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._on_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_error(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
