"""Hides what TensorFlow and XLA print on every start, and nothing else.

Some of those lines come before TensorFlow reads its log level, and one is logged as an error, so
no log level hides them and keeps real warnings. They are filtered by their text instead.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator

from kerasperf.runtime.devices import has_nvidia_driver

LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"  # JAX's native code reads it too
_ROUTINE = re.compile(
    r"^(WARNING: All log messages before absl::InitializeLog.*|I\d{4} [\d:.]+ +\d+ .*"
    r"|To enable the following instructions: .*|E\d{4} .*oneDNN supports DT_B?\w+ only on .*)\n",
    re.M,
)
# Routine only where there is no NVIDIA driver. With one, these say why the GPU is not used.
_NO_DRIVER = re.compile(
    r"^[EW]\d{4} .*failed call to cuInit.*\n(=== Source Location Trace.*\n(.+:\d+\n)*\n?)?", re.M
)


def without_noise(text: str, *, has_driver: bool) -> str:
    """Returns TensorFlow's start-up output less the routine lines."""
    text = _ROUTINE.sub("", text)
    return text if has_driver else _NO_DRIVER.sub("", text)


def quiet_start() -> contextlib.AbstractContextManager[None]:
    """Lets all of standard error through but the routine lines."""
    return filtered(lambda text: without_noise(text, has_driver=has_nvidia_driver()))


@contextlib.contextmanager
def filtered(shown: Callable[[str], str]) -> Iterator[None]:
    """Holds back standard error, native code's too, then prints what `shown` leaves of it."""
    sys.stderr.flush()
    real = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(real, 2)
            os.close(real)
            held.seek(0)
            text = held.read().decode(errors="replace")
            sys.stderr.write(shown(text))


@contextlib.contextmanager
def routine_lines_hidden(*, verbose: bool) -> Iterator[None]:
    """`quiet_start`, with the log level that a backend reads as it loads. Off if `verbose`."""
    if verbose or LOG_LEVEL in os.environ:
        yield
        return
    os.environ[LOG_LEVEL] = "1"  # drops INFO and keeps warnings
    try:
        with quiet_start():
            yield
    finally:
        os.environ.pop(LOG_LEVEL, None)  # so that child processes decide for themselves
