"""Which worker a pipeline serves."""

from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError, check_count


def place_in_job(rank: int | None, size: int | None) -> tuple[int, int]:
    """The checked `rank` and `size`, which default to the job's."""
    rank, size = job.rank() if rank is None else rank, job.size() if size is None else size
    check_count("rank", rank, 0)
    check_count("size", size)
    if rank >= size:
        raise InputError(f"`rank` must be below `size`, which is {size}. Received: {rank}.")
    return rank, size


def workers_served(rank: int | None, size: int | None) -> tuple[range, int]:
    """Whom a pipeline gives a batch in turn, of how many. By default, this process's workers."""
    if rank is None and size is None:
        return job.own_workers(), job.virtual_size()
    rank, size = place_in_job(rank, size)
    return range(rank, rank + 1), size
