"""The environment variables of a job, and how their values are read."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping

from kerasperf.runtime.errors import InputError

# Users may set these.
TIMEOUT = "KERASPERF_TIMEOUT"
HOST = "KERASPERF_HOST"
PORT = "KERASPERF_PORT"
SECRET = "KERASPERF_SECRET"
ADMIT = "KERASPERF_ADMIT"
SEPARATE = "KERASPERF_SEPARATE"
GROW_AFTER = "KERASPERF_GROW_AFTER"
VIRTUAL_WORKERS = "KERASPERF_VIRTUAL_WORKERS"

# Our launcher tells its workers these.
RANK = "KERASPERF_RANK"
PORTS = "KERASPERF_PORTS"
ENGINE = "KERASPERF_ENGINE"
PARTS = "KERASPERF_PARTS"  # how many launchers share the job
EXITS = "KERASPERF_EXITS"  # a folder that gets a file for each rank that has exited
SLOTS = "KERASPERF_SLOTS"  # the workers of an elastic job when it lacks none

# A worker's children inherit its variables, but are not workers. This holds the worker's id.
JOINED = "KERASPERF_JOINED"

# Tells our launcher that a worker ended only because another one had.
FOLLOW_ON_EXIT_CODE = 75
DEFAULT_TIMEOUT = 600.0
ENGINES = ("auto", "horovod", "tensorflow", "jax", "single")


def whole_number(variables: Mapping[str, str], name: str, default: int | None = None) -> int:
    """The value of variable `name`, which must be set unless there is a default."""
    if name not in variables and default is not None:
        return default
    value = variables.get(name, "")
    if not value.strip().isdecimal():
        raise InputError(f"{name} must be a whole number. Received: {value!r}.")
    return int(value)


def sharing_cores(local_size: int) -> int:
    """Among how many the cores are divided. A job that shrinks keeps its threads, and its bits."""
    return max(local_size, whole_number(os.environ, SLOTS, 1))


@contextlib.contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """For a library that reads the variable as it starts. Child processes do not inherit it."""
    own = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if own is None else {name: own})


def choose_timeout(given: float | None) -> float:
    """The seconds that a rank waits for the others: `given`, else the variable, else ours."""
    source = TIMEOUT if given is None else "`timeout`"
    value = (os.environ.get(TIMEOUT) or DEFAULT_TIMEOUT) if given is None else given
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if isinstance(value, bool) or not seconds > 0:
        raise InputError(
            f"{source} must be a number of seconds above 0, or inf for no limit. "
            f"Received: {value!r}."
        )
    return seconds
