"""Training batches, each a pure function of the seed, the step and the worker."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kerasperf import backend
from kerasperf.backend.interface.steps import Batch
from kerasperf.data.shapes import MULTIPLE, Shape, group_by_shape, round_up
from kerasperf.data.text.corpus import ParallelCorpus
from kerasperf.data.text.packing import pack
from kerasperf.data.text.vocabulary import BOS, EOS, UNK
from kerasperf.data.worker import workers_served
from kerasperf.distribute import job
from kerasperf.distribute.sharding import as_shard
from kerasperf.runtime.errors import InputError, check_count


class TextBatches:
    """This worker's shuffled batches of a corpus, in a few fixed shapes.

    An epoch uses every pair once. The pairs of one update have one shape, and are dealt among
    its workers and micro-batches, so all have the same work and the same number of steps. Rows
    that no pair fills are all padding.

        batches = kp.data.text.TextBatches(corpus, batch_tokens=4096)
        model.fit(batches.dataset(), steps_per_epoch=batches.steps_per_epoch, epochs=8)

    The dataset is this worker's part already.

    Args:
        corpus: The pairs.
        batch_tokens: The most tokens, padding included, on either side of a worker's batch.
            A shape gets no more rows than its pairs need.
        batch_size: Or else, the rows of a worker's batch. N workers with B rows then make the
            updates that one would with N * B.
        packing: Whether several pairs share a row. Each side's ids then come with the number of
            their sentence in the row, from 1, which keeps a `Transformer`'s attention within it.
        seed: Sets the order of every epoch.
        accumulation_steps: The micro-batches in an update.
        rank: This worker's number; by default, its number in the job.
        size: The number of workers; by default, the job's.

    Attributes:
        steps_per_epoch: Batches in an epoch, the same on every worker.
        shapes: The rows, source length and target length of each kind of batch.
        real_tokens: Source and target tokens in an epoch, over all workers.
        padding_share: The part of an epoch's computed tokens that is padding.
    """

    def __init__(
        self,
        corpus: ParallelCorpus,
        *,
        batch_tokens: int | None = None,
        batch_size: int | None = None,
        packing: bool = False,
        seed: int = 0,
        accumulation_steps: int = 1,
        rank: int | None = None,
        size: int | None = None,
    ) -> None:
        check_count("seed", seed, 0)
        check_count("accumulation_steps", accumulation_steps)
        self._workers, self._size = workers_served(rank, size)
        longest = round_up(int(corpus.lengths.max()))
        batch_rows(longest, batch_tokens, batch_size)
        self._corpus = corpus
        self._packed = pack(corpus.lengths, batch_tokens) if packing else None
        self._seed = seed
        self._accumulation = accumulation_steps
        self._parts = parts = self._size * accumulation_steps

        def rows(shape: Shape) -> int:
            return batch_rows(max(shape), batch_tokens, batch_size)

        def in_update(shape: Shape) -> int:
            return rows(shape) * parts

        packed = self._packed
        groups = packed.by_shape(in_update) if packed else group_by_shape(corpus.lengths, in_update)
        self._members = list(groups.values())
        self._updates = [-(-len(pairs) // in_update(shape)) for shape, pairs in groups.items()]
        self.shapes: list[tuple[int, int, int]] = []
        for (shape, pairs), updates in zip(groups.items(), self._updates, strict=True):
            needed = -(-len(pairs) // (updates * parts))
            needed = needed if needed < MULTIPLE else round_up(needed)
            self.shapes.append((needed if batch_size is None else batch_size, *shape))
        self._plan: tuple[int, np.ndarray, list[np.ndarray]] | None = None

        self.steps_per_epoch = sum(self._updates) * accumulation_steps
        self.real_tokens = int(corpus.lengths.sum(dtype="int64"))
        computed = np.dot(self._updates, [n * (s + t) * parts for n, s, t in self.shapes])
        self.padding_share = 1 - self.real_tokens / int(computed)

    def pairs(self, step: int) -> tuple[np.ndarray, tuple[int, int, int]]:
        """The numbers of the pairs in batch `step`, counted over all epochs, and its shape."""
        rows, shape = self._rows(step)
        return np.array([pair for row in rows for pair in row], "int64"), shape

    def batch(self, step: int, turn: int = 0) -> tuple[np.ndarray, ...]:
        """The source and target ids of batch `step`, and with packing their sentences' numbers."""
        rows, (count, *lengths) = self._rows(int(step), turn)
        ids, numbers = ([np.zeros((count, n), "int32") for n in lengths] for _ in range(2))
        for row, pairs in enumerate(rows):
            ends = [0, 0]
            for number, pair in enumerate(pairs, 1):
                for side, sentence in enumerate(self._corpus[pair]):
                    places = row, slice(ends[side], ends[side] + len(sentence))
                    ids[side][places], numbers[side][places] = sentence, number
                    ends[side] += len(sentence)
        return (*ids, *numbers) if self._packed else tuple(ids)

    def dataset(self, first_step: int = 0) -> Any:
        """An endless `tf.data.Dataset` of `((source_ids, target_ids), target_ids)`.

        With packing, the sentences' numbers are two more inputs. It begins at batch `first_step`
        without reading those before.
        """
        from kerasperf.data import delivery, python_calls
        from kerasperf.data.tf_data import tf

        check_count("first_step", first_step, 0)
        gate, nothing = python_calls.gate(), np.zeros((0, 0), np.int32)

        def load(place: Any) -> Any:
            given = [place // len(self._workers), place % len(self._workers)]
            return tuple(gate.call(self.batch, given, [nothing] * (4 if self._packed else 2)))

        rows, *lengths = self.shapes[0] if len(self.shapes) == 1 else (None,) * 3

        def arrange(*parts: Any) -> Any:
            inputs = [tf.ensure_shape(part, (rows, lengths[i % 2])) for i, part in enumerate(parts)]
            return tuple(inputs), inputs[1]

        options = tf.data.Options()
        # Steps in parallel would gain nothing under the GIL, and replan at each epoch's end.
        options.experimental_optimization.map_parallelization = False
        options.experimental_optimization.map_fusion = False
        loaded = (
            tf.data.Dataset.counter(first_step * len(self._workers)).map(load).with_options(options)
        )
        return delivery.deliver(loaded, arrange, self._size)

    def _rows(self, step: int, turn: int = 0) -> tuple[list[list[int]], tuple[int, int, int]]:
        """The pairs in each row of a batch."""
        rank = self._workers[turn]
        epoch, step = divmod(step, self.steps_per_epoch)
        update, micro_batch = divmod(step, self._accumulation)
        order, members = self._epoch_plan(epoch)
        kind, first = order[update]
        # Taking every n-th row spreads the shortfall, so that no update is nearly empty.
        rows = members[kind][first :: self._updates[kind]]
        own = rows[micro_batch * self._size + rank :: self._parts].tolist()
        packed = self._packed
        return [packed[row].tolist() if packed else [row] for row in own], self.shapes[kind]

    def _epoch_plan(self, epoch: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each update's shape and turn within it, and each shape's pairs, shuffled."""
        plan = self._plan
        if plan is None or plan[0] != epoch:
            plan = self._plan = None  # frees the last epoch's before this one's is made
            chance = np.random.default_rng([self._seed, epoch])
            kinds = np.repeat(np.arange(len(self._updates)), self._updates)
            turns = np.concatenate([np.arange(count) for count in self._updates])
            order = chance.permutation(np.stack([kinds, turns], axis=1))
            plan = self._plan = (epoch, order, [chance.permutation(m) for m in self._members])
        return plan[1:]


def batch_rows(length: int, batch_tokens: int | None, batch_size: int | None) -> int:
    """The rows of a batch whose longer side is padded to `length`."""
    if (batch_tokens is None) == (batch_size is None):
        raise InputError(
            "Give one of `batch_tokens` and `batch_size`. "
            f"Received: batch_tokens={batch_tokens}, batch_size={batch_size}."
        )
    if batch_size is not None:
        check_count("batch_size", batch_size)
        return batch_size
    if not isinstance(batch_tokens, int | np.integer) or batch_tokens < length:
        raise InputError(
            f"`batch_tokens` must be a whole number that holds the longest sentence, which is "
            f"padded to {length} tokens. Received: {batch_tokens!r}."
        )
    rows = int(batch_tokens) // length
    return rows if rows < MULTIPLE else rows - rows % MULTIPLE


def synthetic_text(
    batch_size: int, length: int, vocabulary_size: int, *, seed: int = 0
) -> Iterable[Batch]:
    """Endless input that repeats one batch of random sentences, with no padding.

    Workers get different sentences, and so different rows in a sparse gradient.
    """
    check_count("batch_size", batch_size)
    check_count("sequence_length", length, 3)
    check_count("vocabulary_size", vocabulary_size, UNK + 2)
    chance = np.random.default_rng([seed, job.rank()])
    ids = chance.integers(UNK + 1, vocabulary_size, (2, batch_size, length), "int32")
    ids[..., 0], ids[..., -1] = BOS, EOS
    return as_shard(backend.inputs.repeated(((ids[0], ids[1]), ids[1])))


def count_tokens(batch: Any) -> tuple[int, int, int]:
    """A batch's real source and target tokens, all that are computed, and its real pairs."""
    sides = [np.asarray(ids) for ids in batch[0][:2]]
    numbers = np.asarray(batch[0][2]) if len(batch[0]) > 2 else sides[0] != 0
    real, computed = sum(map(np.count_nonzero, sides)), sum(ids.size for ids in sides)
    return int(real), computed, int(numbers.max(axis=1).sum())
