"""The job that this process belongs to."""

from kerasperf.distribute.engine import Engine
from kerasperf.distribute.single import SingleEngine

_engine: Engine = SingleEngine()


def engine() -> Engine:
    """The engine that joins this worker to the others."""
    return _engine


def rank() -> int:
    """This worker's number in the job, from 0."""
    return engine().rank


def size() -> int:
    """How many workers the job has; 1 outside a job."""
    return engine().size


def local_rank() -> int:
    """This worker's number among those on its host, from 0."""
    return engine().local_rank
