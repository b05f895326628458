"""Training batches, each a pure function of the seed, the step and the worker."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kerasperf import backend
from kerasperf.backend.interface.steps import Batch
from kerasperf.data.shapes import round_up
from kerasperf.data.speech.alphabet import PADDING, Alphabet
from kerasperf.data.speech.audio import MAX_SECONDS
from kerasperf.data.speech.augmentation import Augmentation
from kerasperf.data.speech.features import Features
from kerasperf.data.speech.recordings import Recordings
from kerasperf.data.speech.schedule import Schedule
from kerasperf.data.speech.transcripts import Transcripts
from kerasperf.data.tolerance import MAX_BROKEN_SHARE, most_broken
from kerasperf.data.worker import workers_served
from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError, StorageError, check_count
from kerasperf.runtime.notices import notice

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # features, frames, labels

_STEPS_SIDE_BY_SIDE = 4  # decoding, resampling and the FFT release the GIL
_CHARACTERS_A_SECOND = 15  # of read English


class SpeechBatches:
    """This worker's shuffled batches of recordings, in a few fixed shapes.

    An epoch uses every usable clip once. The clips of one update have one shape, and are dealt
    among its workers and micro-batches, so N workers with B rows make the updates that one would
    with N * B, augmentation included. A row that no clip fills has 0 frames.

        batches = kp.data.speech.SpeechBatches(clips, features, alphabet, batch_size=32, stride=2)
        model.fit(batches.dataset(), steps_per_epoch=batches.steps_per_epoch, epochs=10)

    The dataset is this worker's part already.

    Args:
        recordings: The clips.
        features: What the model hears.
        alphabet: What it writes.
        batch_size: The rows of a worker's batch.
        stride: The model gives `ceil(frames / stride)` outputs. A clip with too few for its
            transcript, when played at its fastest, is left out.
        augmentation: By default, none.
        max_duration: Clips of more seconds are left out. None or 0 gives the limit, 120.
        seed: Sets the order, the augmentation and the dither.
        accumulation_steps: The micro-batches in an update.
        rank: This worker's number; by default, its number in the job.
        size: The number of workers; by default, the job's.

    Attributes:
        steps_per_epoch: Batches in an epoch, the same on every worker.
        shapes: The rows, frames and labels of each kind of batch.

    Raises:
        InputError: Transcripts have letters or digits outside the alphabet, or no clip is usable.
    """

    def __init__(
        self,
        recordings: Recordings,
        features: Features,
        alphabet: Alphabet,
        *,
        batch_size: int,
        stride: int,
        augmentation: Augmentation | None = None,
        max_duration: float | None = 16.7,
        seed: int = 0,
        accumulation_steps: int = 1,
        rank: int | None = None,
        size: int | None = None,
    ) -> None:
        check_count("batch_size", batch_size)
        check_count("stride", stride)
        check_count("seed", seed, 0)
        check_count("accumulation_steps", accumulation_steps)
        if max_duration and not 0 < max_duration <= MAX_SECONDS:
            raise InputError(
                f"`max_duration` must be from 0 to {MAX_SECONDS} seconds. Received: {max_duration}."
            )
        self._workers, self._size = workers_served(rank, size)
        self._recordings, self._features, self._alphabet = recordings, features, alphabet
        self._augmentation = augmentation or Augmentation()
        self._seed, self._accumulation = seed, accumulation_steps
        self._broken: dict[int, str] = {}

        transcripts = Transcripts(recordings, alphabet)
        clips = self._usable(transcripts, stride, max_duration or MAX_SECONDS)
        self._planned = len(clips)
        self._failure: StorageError | None = None
        longest = self._frames(1 + self._augmentation.speed)[clips]
        rows = batch_size * self._size * accumulation_steps
        self._schedule = Schedule(clips, longest, rows, seed)
        self._shapes = {
            frames: (batch_size, frames, round_up(max(1, int(transcripts.lengths[bucket].max()))))
            for frames, bucket in self._schedule.buckets.items()
        }
        self.shapes = list(self._shapes.values())
        self.steps_per_epoch = self._schedule.updates_per_epoch * accumulation_steps

    def batch(self, step: int, turn: int = 0) -> Arrays:
        """The features, frames and labels of batch `step`, counted over all epochs."""
        update, micro_batch = divmod(int(step), self._accumulation)
        epoch, length, clips = self._schedule.update(update)
        first = micro_batch * self._size + self._workers[turn]
        own = clips[first :: self._size * self._accumulation]
        features, frames, labels = empty_batch(*self._shapes[length], self._features.size)
        for row, clip in enumerate(own.tolist()):
            try:
                values = self._augmented(clip, epoch)
            except InputError as error:
                self._broken[clip] = str(error)
                notice(f"skipping {error}", every_rank=True)
                self.raise_if_stopped()
                continue
            ids = self._alphabet.encode(self._alphabet.normalize(self._recordings.text(clip)))
            features[row, : len(values)], frames[row] = values, len(values)
            labels[row, : len(ids)] = ids
        return features, frames, labels

    def dataset(self, first_step: int = 0) -> Any:
        """An endless `tf.data.Dataset` of `((features, frames), labels)`.

        It begins at batch `first_step` without reading those before.
        """
        from kerasperf.data import delivery, python_calls
        from kerasperf.data.tf_data import tf
        from kerasperf.layers.tracing import compiles_each_shape

        check_count("first_step", first_step, 0)
        gate, nothing = python_calls.gate(), empty_batch(0, 0, 0, self._features.size)
        # Given the rows, Keras on JAX would stack the batches of a call, whatever their lengths.
        rows = None if compiles_each_shape() else self.shapes[0][0]

        def batch_or_nothing(place: int) -> Arrays:
            try:
                return nothing if self._failure else self.batch(*divmod(place, len(self._workers)))
            except InputError:  # TensorFlow would log its traceback
                return nothing
            except StorageError as error:
                self._failure = error
                return nothing

        def arrange(features: Any, frames: Any, labels: Any) -> Any:
            message = "Too many clips cannot be read: see SpeechBatches.raise_if_stopped()."
            with tf.control_dependencies([tf.debugging.Assert(tf.size(frames) > 0, [message])]):
                features = tf.ensure_shape(features, (rows, None, self._features.size))
                frames = tf.ensure_shape(frames, (rows,))
                return (features, frames), tf.ensure_shape(labels, (rows, None))

        loaded = tf.data.Dataset.counter(first_step * len(self._workers)).map(
            lambda place: tuple(gate.call(batch_or_nothing, [place], nothing)),
            num_parallel_calls=_STEPS_SIDE_BY_SIDE,
        )
        return delivery.deliver(loaded, arrange, self._size)

    def examples(self) -> dict[str, int]:
        """How many clips are `used` and `skipped`. In a job, all workers call it together."""
        found = job.engine().gather_objects(list(self._broken), "broken clips")
        used = self._planned - len(set().union(*found))
        return {"used": used, "skipped": len(self._recordings) - used}

    def raise_if_stopped(self) -> None:
        """Raises `InputError` if too many clips have proved broken behind their headers.

        The dataset can only raise `tf.errors.OpError`: call this on catching one.
        """
        if self._failure:
            raise self._failure
        if len(causes := list(self._broken.values())) > most_broken(self._planned):
            raise InputError(
                f"{self._recordings.name}: at least {len(causes):,} of {self._planned:,} clips "
                f"cannot be decoded, and the limit is {MAX_BROKEN_SHARE:.0%}. The first was "
                f"{causes[0]}"
            )

    def _frames(self, stretch: float) -> Any:
        return self._features.frames(self._recordings.samples(self._features.rate * stretch))

    def _usable(self, transcripts: Transcripts, stride: int, max_duration: float) -> np.ndarray:
        recordings = self._recordings
        recordings.refuse(
            list(transcripts.outside),
            f"have letters or digits outside the alphabet ({transcripts.all_outside()})",
            "Spell them out, or give an alphabet that has them (--alphabet).",
            lambda clip: " ".join(transcripts.outside[clip]),
        )
        long = recordings.seconds > max_duration
        short = ~transcripts.fit(self._frames(1 - self._augmentation.speed), stride) & ~long
        faults = {f"over {max_duration:g} s long": long, "too short for their transcripts": short}
        if (long | short).all():
            counts = " and ".join(f"{clips.sum():,} are {fault}" for fault, clips in faults.items())
            raise InputError(f"{recordings.name}: no clip is left to train on: {counts}.")
        for fault, clips in faults.items():
            recordings.mention(np.flatnonzero(clips).tolist(), f"are {fault}, and are left out")
        return np.flatnonzero(~(long | short))

    def _augmented(self, clip: int, epoch: int) -> np.ndarray:
        # With a last 0, the key would equal that of the epoch's order.
        chance = np.random.default_rng([self._seed, epoch, clip + 1])
        rate = self._features.rate * self._augmentation.stretch(chance)
        signal = self._augmentation.add_noise(self._recordings.signal(clip, rate), chance)
        values = self._features(signal, chance)
        self._augmentation.mask(values, chance)
        return values


def empty_batch(rows: int, frames: int, labels: int, size: int) -> Arrays:
    return (
        np.zeros((rows, frames, size), np.float32),
        np.zeros(rows, np.int32),
        np.full((rows, labels), PADDING, np.int32),
    )


def synthetic_speech(
    batch_size: int,
    frames: int,
    features: Features,
    alphabet: Alphabet,
    *,
    stride: int,
    seed: int = 0,
) -> Iterable[Batch]:
    """Endless input that repeats one batch of noise with random labels, and no padding."""
    check_count("batch_size", batch_size)
    check_count("sequence_length", frames)
    check_count("stride", stride)
    if frames > (most := features.frames(MAX_SECONDS * features.rate)):
        raise InputError(f"`sequence_length` must be at most {most:,} frames. Received: {frames}.")
    chance = np.random.default_rng([seed, job.rank()])
    spoken = int(frames * features.frame_seconds * _CHARACTERS_A_SECOND)
    length = max(1, min(spoken, frames // stride // 2))  # fits even if all are the same
    values = chance.standard_normal((batch_size, frames, features.size), np.float32)
    labels = chance.integers(alphabet.blank, size=(batch_size, length), dtype=np.int32)
    batch = (values, np.full(batch_size, frames, np.int32)), labels
    from kerasperf.distribute.sharding import as_shard  # which loads Keras

    return as_shard(backend.inputs.repeated(batch))


def count_frames(batch: Any) -> tuple[int, int, int]:
    """A batch's real frames, all that are computed, and its real clips, for `Throughput`."""
    features, frames = batch[0][0], np.asarray(batch[0][1])
    return int(frames.sum()), len(frames) * features.shape[1], int(np.count_nonzero(frames))
