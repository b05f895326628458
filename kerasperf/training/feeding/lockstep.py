"""Makes all workers run the same steps, however many batches each has."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import keras

from kerasperf import backend
from kerasperf.backend.epochs import Call, Calls, Epochs
from kerasperf.backend.interface.steps import Batch, filler, without_mark
from kerasperf.distribute import job
from kerasperf.distribute.agreement import poll
from kerasperf.distribute.sharding.fingerprints import gather
from kerasperf.training.feeding.dealing import Hands, Stream
from kerasperf.training.feeding.lending import pattern_from

Value = TypeVar("Value")


class Lockstep:
    """Takes the place of Keras's count of an epoch's steps. Making it is collective.

    An epoch lasts as long as the worker with most batches. The others run on with fillers. Where a
    length is not known, the workers tell each other before each call how many batches they have.

    Args:
        length: Returns this worker's batches in a pass: infinity, or None if that is not known.
            With virtual workers, the stream that has their batches.
        is_divided: Whether each worker has every N-th batch of data that the steps were counted
            for. If not, each takes its own number of steps.
        trains: Whether an epoch goes on where the last has stopped.
        after_epoch: Is called on all workers together.
    """

    def __init__(
        self,
        model: keras.Model,
        epochs: Epochs,
        length: Callable[[], float | None] | Stream,
        *,
        is_divided: bool,
        trains: bool,
        after_epoch: Callable[[], None],
    ) -> None:
        self._model, self._epochs, self._length = model, epochs, length
        self._after_epoch, self._width = after_epoch, model.steps_per_execution
        self._stream = length if isinstance(length, Stream) else None
        ranks, self._passes = range(job.size()), 0
        self._workers = [job.workers_of(r) if self._stream else range(r, r + 1) for r in ranks]
        self._rank, self._size = job.rank(), max(own.stop for own in self._workers)
        self._filler: Batch = None
        self._has_begun = self._must_ask = False
        self._used = [0] * self._size  # of the open pass
        own_steps = -1 if epochs.steps is None else int(epochs.steps)
        steps = self._of_all([own_steps] * len(self._workers[self._rank]))
        if is_divided and max(steps) > 0:
            # Keras ends an epoch with a whole call. In training, so does the job.
            whole = self._width * (self._size if trains and self._width > 1 else 1)
            self._total: int | None = _round_up(max(steps), whole)
            job_steps: int | None = math.ceil(max(steps) / self._size)
        else:
            self._total, job_steps = None, max(steps) if max(steps) > 0 else None
        self._steps = [
            _round_up(own, self._width) if job_steps and own >= 0 else math.inf for own in steps
        ]
        self._has_steps = job_steps is not None
        epochs.steer(self._calls, job_steps, self._job_length)
        epochs.notes["any call"] = self._any_call

    def _of_all(self, own: list[Value]) -> list[Value]:
        return [value for theirs in gather(own) for value in theirs][: self._size]

    def _lengths(self) -> list[float | None]:
        length = self._length
        own = length.lengths() if isinstance(length, Stream) else [length()]
        return self._of_all([None if one is None else float(one) for one in own])

    def _job_length(self) -> int | None:
        longest = max(math.inf if length is None else length for length in self._lengths())
        return None if math.isinf(longest) else int(longest)

    def _calls(self) -> Calls:
        if self._stream and self._stream.skip:
            goes_on = self._has_steps and self._epochs.open_pass() is not None
            self._epochs.forget_read_ahead()
            self._stream.skip(self._own_used() if goes_on else 0)
        self._epochs.begin_epoch()
        found = self._lengths()
        self._must_ask |= None in found
        lengths = [math.inf if length is None else length for length in found]
        source = self._source()
        left = [max(length - used, 0) for length, used in zip(lengths, self._used, strict=True)]
        wanted = self._wanted()
        counts = list(map(min, wanted, left))
        for start in itertools.count(0, self._width):
            if start >= max(counts):
                break
            now = [int(min(max(count - start, 0), self._width)) for count in counts]
            self._used = [used + count for used, count in zip(self._used, now, strict=True)]
            yield start, start + self._width - 1, self._call(source, now)
        if self._has_steps and max(counts) <= max(wanted) - self._width:
            self._epochs.warn_of_early_end()
        if counts == left:
            self._new_pass()  # as Keras does, on which the orders of a seeded shuffle depend
        self._after_epoch()
        self._epochs.end_epoch()

    def _call(self, source: Iterator[Batch] | Hands, counts: list[int]) -> Iterator[Batch]:
        """The data for one, in which each worker has so many batches."""
        by_rank = [counts[own.start : own.stop] for own in self._workers]
        own, complete = by_rank[self._rank], functools.partial(self._complete, [*map(max, by_rank)])
        if isinstance(source, Hands):
            return Call(source.call(own), complete)
        if own[0] == self._width and self._has_begun and not self._must_ask:
            return source
        return Call(source if own[0] else iter(()), complete)

    def _own_used(self) -> int:
        return sum(self._used[worker] for worker in self._workers[self._rank])

    def _wanted(self) -> list[float]:
        """The batches that the steps of an epoch ask of each worker."""
        if self._total is None:
            return self._steps
        start, ranks = sum(self._used), range(self._size)
        return [len(range((rank - start) % self._size, self._total, self._size)) for rank in ranks]

    def _source(self) -> Iterator[Batch] | Hands:
        """The pass that this epoch reads from."""
        source = self._epochs.open_pass()
        if source is None or not self._has_steps:
            return self._new_pass()
        if self._stream and self._stream.skip:
            self._epochs.close_pass()
            self._epochs.notes.pop("ahead", None)
            return Hands(self._model, self._epochs.new_pass(), self._stream, self._own_used())
        if not self._must_ask:
            return self._epochs.notes.get("ahead", source) if self._stream else source
        # A pass of unknown length may have ended with the last epoch, which leaves this one none.
        ahead = self._epochs.notes.pop("ahead", None) or _ReadAhead(source)
        if not any(gather(ahead.has_more())):
            return self._new_pass()
        self._epochs.notes["ahead"] = ahead
        return ahead

    def _new_pass(self) -> Iterator[Batch] | Hands:
        self._used = [0] * self._size
        self._epochs.notes.pop("ahead", None)
        if self._stream is None:
            return self._epochs.new_pass()
        self._epochs.close_pass()
        self._stream.before_pass(self._passes)
        self._passes += 1
        hands = Hands(self._model, self._epochs.new_pass(), self._stream)
        return self._epochs.notes.setdefault("ahead", hands)

    def _complete(self, expected: list[int], batches: list[Batch]) -> list[Batch]:
        batches, counts = batches[: expected[self._rank]], expected
        if self._must_ask or not self._has_begun:
            counts = poll("batches left", len(batches))
            self._must_ask |= counts != expected  # what repeats nothing calls itself endless too
        if not any(counts):
            self._after_epoch()
            return []
        if not self._has_begun:
            (pattern,), self._has_begun = pattern_from(batches), True
            # One with no rows is marked further on, where it is also given a row.
            is_empty = 0 in tuple(getattr(keras.tree.flatten(pattern)[0], "shape", ()))[:1]
            self._filler = pattern if is_empty else filler(without_mark(pattern))
        return batches + [self._filler] * (max(counts) - len(batches))

    def _any_call(self) -> list[Batch]:
        """Batches for a call whose effects are thrown away. The epochs miss none of them."""
        own = self._epochs.peeked() or backend.steps.take(self._model, self._epochs.spare_pass())
        return pattern_from(own) * self._width


class _ReadAhead(Iterator[Batch]):
    def __init__(self, source: Iterator[Batch]) -> None:
        self._source, self._ahead = source, list[Batch]()

    def has_more(self) -> bool:
        self._ahead = self._ahead or list(itertools.islice(self._source, 1))
        return bool(self._ahead)

    def __next__(self) -> Batch:
        return self._ahead.pop() if self._ahead else next(self._source)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
