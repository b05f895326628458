"""Lets virtual workers that take turns in one process meet in the collectives of their step.

All run the same traced step, whose collectives call this module on the host. Every worker but the
last only leaves its share here, and gets a stand-in for the result. Its caller then undoes the
step. The last one completes each collective with the other processes, and its step counts.

Where later collectives depend on one, the round ends there. The workers then run again, and that
result is known. A process that has one worker needs none of this, and runs straight through.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job
from kerasperf.distribute.gathering import as_array, gather_arrays
from kerasperf.distribute.virtual.tree import Sum
from kerasperf.runtime.errors import JobError

Finish = Callable[[list[Sum]], list[Tensor]]


class Rounds:
    """One step of this process's workers.

    Args:
        number: That of the step, where the trace cannot count it.
        is_dry: Whether no collective is to take place.
    """

    def __init__(self, number: int = 0, *, is_dry: bool = False) -> None:
        self.number, self.worker = number, job.own_workers()[0]
        self._is_dry, self._own = is_dry, job.own_workers()
        self._known: list[Any] = []
        self._found: list[Any] = []  # in this round
        self._shares: dict[int, list[Any]] = collections.defaultdict(list)
        self._place, self._is_waiting = 0, False

    def turns(self) -> Iterator[int]:
        """The place among this process's workers of each that is to run, until the step is done."""
        while True:
            for turn in reversed(range(1 if self._is_dry else len(self._own))):
                self.worker, self._place, self._is_waiting = self._own[turn], 0, False
                yield turn
            if not self._is_waiting:
                return
            self._known, self._found = self._known + self._found, []

    def meet(
        self,
        leave: Callable[[list[Any]], None],
        finish: Callable[[list[Any]], Any],
        *,
        is_awaited: bool,
    ) -> Any:
        """The next collective's result, or None if it cannot be known yet.

        Args:
            leave: Adds the running worker's share to those of the others.
            is_awaited: Whether a later collective may depend on the result.
        """
        place, self._place = self._place, self._place + 1
        if place < len(self._known):
            return self._known[place]
        if self._is_waiting or self._is_dry:
            return None
        self._is_waiting = is_awaited and len(self._own) > 1
        leave(self._shares[place])
        if self.worker != self._own[0]:
            return None
        result = finish(self._shares.pop(place))
        self._found += [result] * (len(self._own) > 1)
        return result


_running: list[Rounds] = []  # no context variable, as TensorFlow calls from its own threads


@contextlib.contextmanager
def running(rounds: Rounds) -> Iterator[Rounds]:
    _running.append(rounds)
    try:
        yield rounds
    finally:
        _running.pop()


def _current() -> Rounds:
    if not _running:
        raise JobError(
            "Virtual workers take turns in fit, evaluate and train_on_batch. For a training loop "
            "of your own, leave virtual_workers out."
        )
    return _running[-1]


def summed(vectors: Sequence[Tensor], finish: Finish, *, is_awaited: bool) -> list[Tensor] | None:
    """On the host: what `finish` makes of each vector's `Sum`, if it can be known yet."""
    rounds = _current()

    def leave(sums: list[Sum]) -> None:
        sums[:] = sums or [Sum(job.workers()) for _ in vectors]
        for one, vector in zip(sums, vectors, strict=True):
            one.add(range(rounds.worker, rounds.worker + 1), vector)

    return rounds.meet(leave, finish, is_awaited=is_awaited)


def total(tensor: Tensor, name: str, *, is_awaited: bool) -> Tensor:
    """In the step: the sum over all virtual workers. Its stand-in is zero."""

    def on_host(vectors: list[Tensor]) -> list[Tensor]:
        found = summed(vectors, lambda sums: [sums[0].of_job(name)], is_awaited=is_awaited)
        return found or [ops.zeros_like(vectors[0])]

    flat = [ops.reshape(tensor, [-1])]
    return ops.reshape(backend.tensors.on_host(on_host, flat, flat)[0], ops.shape(tensor))


def joined(tensor: Tensor, name: str, count: Tensor) -> Tensor:
    """In the step: all virtual workers' `count` rows, in order. Its stand-in repeats this one's."""

    def finish(arrays: list[np.ndarray]) -> np.ndarray:
        everyone = gather_arrays(arrays[::-1], None, name)
        return np.concatenate([array for theirs, _ in everyone for array in theirs])

    def on_host(tensors: list[Tensor]) -> list[Tensor]:
        own = np.array(as_array(tensors[0]))
        found = _current().meet(lambda arrays: arrays.append(own), finish, is_awaited=True)
        return [np.resize(own, (int(tensors[1]), *own.shape[1:])) if found is None else found]

    like = [backend.tensors.spec((None, *tensor.shape[1:]), tensor.dtype)]
    return backend.tensors.on_host(on_host, [tensor, count], like)[0]


def worker(after: Tensor) -> Tensor:
    """In the step: the running worker's number. It is asked for once `after` is known."""
    return _asked(lambda: _current().worker, after)


def step_number(after: Tensor) -> Tensor:
    """In the step: `Rounds.number`."""
    return _asked(lambda: _current().number, after)


def _asked(number: Callable[[], int], after: Tensor) -> Tensor:
    like = [backend.tensors.spec((), "int32")]
    return backend.tensors.on_host(lambda _: [np.int32(number())], [after], like)[0]
