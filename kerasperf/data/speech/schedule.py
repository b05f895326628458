"""Decides which clips go into each step, before any is read."""

import functools

import numpy as np

from kerasperf.data import shapes

FRAME_MULTIPLE = 16


class Schedule:
    """Sorts clips into a few buckets by length, and deals each epoch's into updates.

    Args:
        clips: The numbers of the clips to use.
        frames: The most frames that each of them can have.
        rows: The most clips in an update, over all workers.
        seed: Sets the order of every epoch.

    Attributes:
        buckets: For each padded number of frames, its clips.
        updates_per_epoch: In which every clip comes once.
    """

    def __init__(self, clips: np.ndarray, frames: np.ndarray, rows: int, seed: int) -> None:
        # A clip is bucketed as a pair of equal sentences would be, whose lengths step by less.
        scale = FRAME_MULTIPLE // shapes.MULTIPLE
        lengths = np.repeat(-(-frames[:, None] // scale), 2, axis=1)
        groups = shapes.group_by_shape(lengths, lambda _: rows)
        self.buckets = {shape[0] * scale: clips[members] for shape, members in groups.items()}
        self._rows, self._seed = rows, seed
        self.updates_per_epoch = sum(-(-len(group) // rows) for group in groups.values())
        self._epoch = functools.lru_cache(2)(self._deal)  # steps are loaded side by side

    def update(self, number: int) -> tuple[int, int, np.ndarray]:
        """The epoch, padded frames and clips of an update, counted over all epochs."""
        epoch, number = divmod(number, self.updates_per_epoch)
        return epoch, *self._epoch(epoch)[number]

    def _deal(self, epoch: int) -> list[tuple[int, np.ndarray]]:
        chance = np.random.default_rng([self._seed, epoch])
        updates = [
            (frames, part)
            for frames, clips in self.buckets.items()
            # Even parts spread the shortfall, so that no update is nearly empty.
            for part in np.array_split(chance.permutation(clips), -(-len(clips) // self._rows))
        ]
        return [updates[index] for index in chance.permutation(len(updates))]
