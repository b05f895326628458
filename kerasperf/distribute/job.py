"""The job that this process belongs to."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kerasperf.distribute.cluster.discovery import discover
from kerasperf.distribute.cluster.rendezvous import name_ranks
from kerasperf.distribute.engines.engine import Engine
from kerasperf.distribute.engines.single import SingleEngine
from kerasperf.runtime.errors import JobError

_SINGLE = SingleEngine()
_LONGEST_VALUE = 200
_engine: Engine | None = None
_set_aside: list[Engine] = []


@dataclasses.dataclass(frozen=True)
class Virtual:
    """A step takes a batch for each of `count` workers, however many processes there are.

    With more processes than that, which only a resume brings about, they cut the batches up.

    Attributes:
        is_exact: Whether the user has asked for the same bits, and not only the same batches.
        steps: Those of an epoch of the run that is resumed, if they are known.
        rows: Those of that run's first batch, if it came from a generator.
        pieces: Into how many each batch is cut, so that every process gets as many.
    """

    count: int
    is_exact: bool
    steps: int | None = None
    rows: int | None = None
    pieces: int = 1

    def for_batch_size(self, before: int | None, now: int | None) -> "Virtual":
        """The workers that make the same global batch, where a script has changed its own."""
        if not (before and now) or self.is_exact or self.count * before % now:
            return self
        return dataclasses.replace(self, count=self.count * before // now)


_virtual: Virtual | None = None


def in_job() -> bool:
    """Whether this process was started as one of several ranks. Needs no `kp.init`."""
    return discover() is not None


def engine() -> Engine:
    """The engine that joins this worker to the others.

    Raises:
        JobError: This process is one of several ranks, and has not called `kp.init`.
    """
    if _engine is not None:
        return _engine
    if placement := discover():
        placement.require_no_doubt()
        raise JobError(
            f"{placement}, but it has not joined the job, so each rank would train alone. Call "
            "kp.init() at the start of the program."
        )
    return _SINGLE


def set_engine(joined: Engine | None) -> None:
    global _engine
    _engine = joined


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within this, a worker is by itself: `kp.size()` is 1, and nothing waits for the others.

    Use it for a model that each worker is meant to train for itself, or to evaluate on one rank.

        if kp.rank() == 0:
            with kp.alone():
                print(model.evaluate(x, y))
    """
    earlier = _engine  # which is None outside a job
    _set_aside.append(engine())
    set_engine(_SINGLE)
    try:
        yield
    finally:
        _set_aside.pop()
        set_engine(earlier)


def has_peers() -> bool:
    """Whether this worker has others, real or virtual, even if it is `alone` for now."""
    is_joined = any(one is not None and one.size > 1 for one in (_engine, *_set_aside))
    return is_joined or _virtual is not None


def rank() -> int:
    """This worker's number in the job, from 0."""
    return engine().rank


def size() -> int:
    """How many workers the job has; 1 outside a job."""
    return engine().size


def local_rank() -> int:
    """This worker's number among those on its host, from 0."""
    return engine().local_rank


def set_virtual(chosen: Virtual | None) -> None:
    global _virtual
    _virtual = None if chosen and chosen.count == size() == 1 else chosen


@contextlib.contextmanager
def restoring_virtual() -> Iterator[None]:
    """What `set_virtual` does within this is undone after it."""
    earlier = _virtual
    try:
        yield
    finally:
        set_virtual(earlier)


def virtual() -> Virtual | None:
    """How many workers the data is dealt out to, if that is set apart from the processes."""
    return None if _set_aside else _virtual


def virtual_size() -> int:
    """How many batches make one step: `virtual_workers`, or else `kp.size()`.

    Scale a learning rate by this, and it stays the same on any number of processes.
    """
    return chosen.count if (chosen := virtual()) else size()


def hands() -> int:
    """Among how many the data is dealt out."""
    return chosen.count * chosen.pieces if (chosen := virtual()) else size()


def is_virtual() -> bool:
    """Whether a step is that of a virtual worker."""
    return virtual() is not None and (hands() > size() or (hands() == size() and is_exact()))


def is_exact() -> bool:
    return (chosen := virtual()) is not None and chosen.is_exact


def workers() -> int:
    """How many parts a step's batch has: one for each virtual worker, or else for each process."""
    return max(hands(), size())


def workers_of(process: int) -> range:
    """Those whose batches the process of that rank trains on, or takes a piece of."""
    count, processes = hands(), size()
    if count < processes:
        return range(process % count, process % count + 1)
    return range(-(-process * count // processes), -(-(process + 1) * count // processes))


def own_workers() -> range:
    return workers_of(rank())


def layout() -> tuple[int, int, bool]:
    """What a traced step has built in."""
    return size(), workers(), is_virtual()


def require_same(what: str, values: Mapping[str, Any]) -> None:
    """Raises `JobError` on every rank unless all pass equal JSON-compatible `values`.

    The error names `what` is compared, such as "models", the first key that differs, and each
    rank's value for it. All ranks must call this at the same point, eagerly.
    """
    if size() == 1:
        return
    # Under one name whatever `what` is, so that ranks which check different things find out.
    gathered = engine().gather_objects([what, dict(values)], "kerasperf agreement")
    if difference := describe_difference([{"what they compare": kind} for kind, _ in gathered]):
        raise JobError(f"The ranks differ in {difference}. All must run the same program.")
    if difference := describe_difference([theirs for _, theirs in gathered]):
        raise JobError(f"The ranks' {what} differ in {difference}. They must be the same on all.")


def require_one_kind_of_device(on_gpu: Sequence[int]) -> None:
    """Raises `JobError` unless all ranks are on a GPU, or none."""
    if difference := describe_difference([{"device": "GPU" if gpu else "CPU"} for gpu in on_gpu]):
        raise JobError(f"The ranks differ in {difference}. All must use one kind of device.")


def describe_difference(values: Sequence[Mapping[str, Any]]) -> str | None:
    """The first key on which the ranks' `values` differ, with who holds what; else None."""
    for key in dict.fromkeys(key for theirs in values for key in theirs):
        holders: dict[str, list[int]] = {}
        for index, theirs in enumerate(values):
            text = json.dumps(theirs[key], sort_keys=True) if key in theirs else "missing"
            holders.setdefault(text, []).append(index)
        if len(holders) > 1:
            held = (f"{_short(text)} on {name_ranks(ranks)}" for text, ranks in holders.items())
            return f"{key}: {'; '.join(held)}"
    return None


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
