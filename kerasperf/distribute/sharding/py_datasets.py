"""`keras.utils.PyDataset`: a worker asks only for the batches that are its own."""

import dis
import random
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.distribute import job
from kerasperf.distribute.sharding import draws, holdings
from kerasperf.distribute.sharding.fingerprints import agree, gather
from kerasperf.distribute.sharding.kinds import Origin, mark


def compare(data: keras.utils.PyDataset, *, declared: bool) -> tuple[Any, bool]:
    count = data.num_batches
    if not agree(gather(count)) or count == 0:
        return data, False
    indices = (0, 1) if count is None else sorted({0, count - 1})
    return data, holdings.is_same(data, lambda: [data[i] for i in indices], declared=declared)


def part(data: keras.utils.PyDataset, rank: int, size: int) -> keras.utils.PyDataset:
    return mark(Part(data, rank, size), Origin.PART)


def is_overridden(data: keras.utils.PyDataset, name: str) -> bool:
    return getattr(getattr(data, name), "__func__", None) is not getattr(
        keras.utils.PyDataset, name
    )


class Part(keras.utils.PyDataset):
    """Batches `rank`, `rank + size` and so on of `whole`, whose attributes it has too.

    Between epochs `whole` may shuffle itself. The workers meet there, and come to one order.
    """

    def __init__(self, whole: keras.utils.PyDataset, rank: int, size: int) -> None:
        self.whole, self._rank, self._size = whole, rank, size
        super().__init__(whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        self._reads_all = ignores_the_index(whole)

    def __getattr__(self, name: str) -> Any:
        if name == "whole":  # it is being copied
            raise AttributeError(name)
        return getattr(self.whole, name)

    @property
    def num_batches(self) -> int | None:
        count = self.whole.num_batches
        return None if count is None else len(range(self._rank, count, self._size))

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("An endless PyDataset has no length.")
        return self.num_batches

    def __getitem__(self, index: int) -> Any:
        first = index * self._size
        if not self._reads_all:
            return self.whole[first + self._rank]
        end = min(first + self._size, self.whole.num_batches or first + self._size)
        return [self.whole[index] for index in range(first, end)][self._rank]

    def on_epoch_begin(self) -> None:
        self._between_epochs("on_epoch_begin")
        if job.size() > 1:  # here, since a callback may have shuffled it too
            holdings.Survey.of(self.whole).align()

    def on_epoch_end(self) -> None:
        self._between_epochs("on_epoch_end")

    def _between_epochs(self, name: str) -> None:
        method: Callable[[], None] = getattr(self.whole, name)
        if job.size() == 1 or not is_overridden(self.whole, name):
            return method()
        held = holdings.Survey.of(self.whole).generators
        with draws.as_on_first([*draws.global_generators(), *held]):
            method()


class Dealt(Part):
    """The batches of several of `size` workers, in turn.

    Args:
        seed: With one, each batch is made with random draws that depend only on its place.
        shuffles: Whether each worker's batches come in the order that Keras would give its `Part`.
    """

    def __init__(
        self, whole: Any, workers: range, size: int, seed: int | None, shuffles: bool
    ) -> None:
        super().__init__(whole, workers[0], size)
        self._served, self._seed, self._shuffles = workers, seed, shuffles
        self._held = list(holdings.Holdings(whole).generators.values())
        self._epoch = self._pass = 0  # the second is the epoch in which the open pass began
        self._start = 0
        self._orders: dict[tuple[int, int], list[int]] = {}

    @property
    def num_batches(self) -> int | None:
        count = self.whole.num_batches
        return count and sum(len(range(worker, count, self._size)) for worker in self._served)

    def __getitem__(self, index: int) -> Any:
        index += self._start
        if index == 0:
            self._pass = self._epoch
        place, turn = divmod(index % (self.num_batches or index + 1), len(self._served))
        worker = self._served[turn]
        if self._shuffles and (count := self.whole.num_batches):
            place = self._order(len(range(worker, count, self._size)))[place]
        index = place * self._size + worker
        if self._seed is None:
            return self.whole[index]
        with draws.Draws(seed := draws.mixed(self._seed, self._pass, index)):
            states = list(map(draws.state_of, self._held))
            draws.reseed(self._held, seed)
            try:
                return self.whole[index]
            finally:
                draws.set_states(self._held, states)

    def on_epoch_begin(self) -> None:
        with draws.lock:  # a thread may still be making a batch
            super().on_epoch_begin()
        if (self.workers > 1 or self.use_multiprocessing) and not self._start:
            self._pass = self._epoch

    def on_epoch_end(self) -> None:
        with draws.lock:
            super().on_epoch_end()
        self._epoch, self._orders = self._epoch + 1, {}

    def skip(self, count: int) -> None:
        """From now on it begins that many batches into the open pass."""
        self._start = count

    def _order(self, count: int) -> list[int]:
        if (self._pass, count) not in self._orders:
            random.Random(self._pass).shuffle(order := list(range(count)))
            self._orders[self._pass, count] = order
        return self._orders[self._pass, count]


def ignores_the_index(data: keras.utils.PyDataset) -> bool:
    """Whether `__getitem__` never reads its argument, as one that hands out its next batch."""
    code = getattr(type(data).__getitem__, "__code__", None)
    if code is None or code.co_argcount < 2:
        return False
    read = keras.tree.flatten([step.argval for step in dis.get_instructions(code)])
    return code.co_varnames[1] not in read
