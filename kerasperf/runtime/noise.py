"""Hides what TensorFlow prints on every start, and nothing else.

Some of those lines come before TensorFlow reads its log level, and one is logged as an error, so
no log level hides them and keeps real warnings. They are filtered by their text instead.
"""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator

from kerasperf.runtime.devices import has_nvidia_driver
from kerasperf.runtime.settings import current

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


@contextlib.contextmanager
def quiet_start() -> Iterator[None]:
    """Holds back standard error, native code's too, then prints all but the routine lines."""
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
            sys.stderr.write(without_noise(text, has_driver=has_nvidia_driver()))


@functools.cache
def hide_fallback_line(dtype: str) -> None:
    """Draws out the error that oneDNN logs, once, for a 16-bit type that the CPU has no units for.

    `kp.init` says the same in a notice. It cannot do this itself, since running an op would fix
    TensorFlow's devices before the user has had a chance to configure them.
    """
    import tensorflow as tf

    chosen = current()
    if chosen is None or chosen.verbose or dtype not in ("float16", "bfloat16"):
        return
    with quiet_start(), tf.init_scope(), tf.device("CPU"):
        square = tf.function(lambda x: tf.matmul(x, x), autograph=False)
        square(tf.ones((2, 2), dtype))
