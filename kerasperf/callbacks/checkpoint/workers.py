"""What becomes of a checkpoint in a job of another size."""

from kerasperf.callbacks.checkpoint.files import Manifest, Position
from kerasperf.distribute import job


def workers_to_keep(stored: Manifest | None) -> job.Virtual | None:
    """The virtual workers with which this job goes on as the same run, unless it has them."""
    if stored is None:
        return None
    was = Position(**stored["position"])
    is_exact = bool(stored.get("exact")) or job.is_exact()
    if (was.workers, is_exact) == (job.virtual_size(), job.is_exact()):
        return None
    return job.Virtual(was.workers, is_exact, was.steps_per_epoch)


def is_same_job(stored: Manifest) -> bool:
    """Whether each rank can take back the state that was its own."""
    return len(stored["ranks"]) == job.size() and stored.get("virtual", False) == job.is_virtual()


def position_in(stored: Manifest, workers: int, steps_per_epoch: int | None) -> Position:
    """Where a run of so many workers goes on: at the same step, or the same share of the epoch."""
    was = Position(**stored["position"])
    if workers == was.workers:
        return was
    batch = was.batch - was.batch % was.stride
    if steps_per_epoch and was.steps_per_epoch:
        batch = batch * steps_per_epoch // was.steps_per_epoch
    else:
        batch = batch * was.workers // workers
    batch -= batch % was.stride
    return Position(was.step, was.epoch, batch, steps_per_epoch, was.stride, workers)
