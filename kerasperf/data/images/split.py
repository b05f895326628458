"""One split of a data set, as batches to train or to evaluate on."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Mapping

import numpy as np

from kerasperf.data.delivery import deliver, in_turn
from kerasperf.data.images import loader, pixels, plans
from kerasperf.data.images.broken import BrokenImage, BrokenLog, Tally
from kerasperf.data.images.source import Source
from kerasperf.data.images.transform import DTYPES, ImageTransform
from kerasperf.data.images.views import View
from kerasperf.data.tf_data import tf
from kerasperf.data.worker import workers_served
from kerasperf.runtime.errors import InputError, StorageError, check_choice, check_count

# So many broken images in a row, drawn at random, show that far more than the limit are broken.
_STAND_IN_TRIES = 100
_FINGERPRINTED = 256

Pair = tuple[tf.Tensor, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Batches:
    """One worker's input.

    Attributes:
        dataset: Yields (images, labels).
        steps_per_epoch: In training, the batches of one epoch. In evaluation, those of the
            dataset, or more if every image of a batch proves broken.
    """

    dataset: tf.data.Dataset
    steps_per_epoch: int


class ImageSplit:
    """Labelled images, as `open_images` returns them. `len` counts the broken ones too."""

    def __init__(
        self,
        where: str,
        source: Source,
        labels: np.ndarray,
        classes: int,
        broken: Mapping[int, str],
    ) -> None:
        self._where, self._source = where, source
        self._classes = classes
        with tf.device("CPU"):
            self._labels = tf.constant(labels, tf.int32)
        # What the listing showed to be broken is the same on every worker, and is never planned.
        self._planned = np.delete(np.arange(len(source)), list(broken))
        self._log = BrokenLog(where, len(source))
        for index, cause in sorted(broken.items()):
            self._log.add(source.name(index), cause, every_rank=False)
        self._log.raise_if_stopped()

    def __len__(self) -> int:
        return len(self._source)

    def check_trainable(self) -> None:
        """Raises `InputError` if there is one class, which any model would score 100% on."""
        if np.ptp(self._labels.numpy()[self._planned]) == 0:
            raise InputError(
                f"{self._where}: all {len(self._planned):,} images have the same class, so there "
                "is nothing to learn. Give each class a folder or a label of its own."
            )

    def fingerprint(self) -> str:
        """A hash of every image's label and size in bytes, and of the content of a sample."""
        digest = hashlib.sha256(
            np.concatenate([self._labels, self._source.sizes()], dtype="<i8").data
        )
        for index in self._planned[:: len(self._planned) // _FINGERPRINTED + 1].tolist():
            with contextlib.suppress(BrokenImage):
                digest.update(self._source.read(index))
        return digest.hexdigest()

    def for_training(
        self,
        transform: ImageTransform,
        batch_size: int,
        *,
        seed: int,
        rank: int | None = None,
        size: int | None = None,
        mixup: float = 0.0,
        dtype: str = "float32",
        first_step: int = 0,
    ) -> Batches:
        """Endless full batches, shuffled afresh each epoch. A stand-in replaces a broken image.

        Args:
            transform: What is done to each image.
            batch_size: Images a step on this worker.
            seed: With the step, it decides the order and the augmentation. Give every worker
                the same one.
            rank: Which of the `size` workers this is. Both default to the job's.
            size: How many workers share each global batch.
            mixup: Above 0, each image is blended with another by a weight from
                Beta(mixup, mixup), and the labels are float32 of shape [batch_size, classes].
            dtype: That of the images.
            first_step: The step to begin at. Nothing before it is read.
        """
        _check_arguments(batch_size, dtype)
        workers, size = workers_served(rank, size)
        check_count("first_step", first_step, minimum=0)
        check_count("seed", seed, minimum=0)
        if not 0 <= mixup < math.inf:
            raise InputError(f"`mixup` must be a number of at least 0. Received: {mixup!r}.")
        view = View(transform, training=True, dtype="float32" if mixup else dtype)

        def rescue(index: int, draw: list[int]) -> tuple[np.ndarray | None, int]:
            stand_ins = np.random.default_rng(draw).choice(self._planned, _STAND_IN_TRIES)
            for candidate in (index, *stand_ins.tolist()):
                image, found = self._decode(candidate, view)
                if found != loader.SKIPPED:
                    return image, found
            self._log.stop(f"none of {_STAND_IN_TRIES} images drawn at random can be read")
            return None, loader.STOPPED

        def label(rank: int, step: tf.Tensor, batch: Pair) -> Pair:
            images = tf.ensure_shape(batch[0], [batch_size, *transform.shape])
            labels = tf.ensure_shape(tf.gather(self._labels, batch[1]), [batch_size])
            if not mixup:
                return images, labels
            key = tf.stack([tf.constant(seed % 2**63, tf.int64), -1 - (step * size + rank)])
            images, labels = _mix(images, tf.one_hot(labels, self._classes), mixup, key)
            return tf.cast(images, dtype), labels

        def of_one(rank: int) -> tf.data.Dataset:
            planned = plans.shuffled(
                self._planned, batch_size, seed=seed, rank=rank, size=size, first_step=first_step
            )
            batches = loader.load(planned, batch_size, self._source, view, rescue)
            endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            batches = batches.enumerate(first_step).apply(endless)
            return deliver(batches, plans.graph_only(functools.partial(label, rank)), size)

        steps = plans.steps_per_epoch(len(self._planned), batch_size * size)
        return Batches(in_turn(list(map(of_one, workers))), steps)

    def for_evaluation(
        self,
        transform: ImageTransform,
        batch_size: int,
        *,
        rank: int | None = None,
        size: int | None = None,
        dtype: str = "float32",
    ) -> Batches:
        """This worker's share of one pass, in which each readable image comes once.

        The last batch may be short, as is one that held a broken image. None is empty.
        """
        _check_arguments(batch_size, dtype)
        workers, size = workers_served(rank, size)
        if len(workers) > 1:
            each = [
                self.for_evaluation(transform, batch_size, rank=worker, size=size, dtype=dtype)
                for worker in workers
            ]
            steps = sum(one.steps_per_epoch for one in each)
            return Batches(in_turn([one.dataset for one in each]), steps)
        view = View(transform, training=False, dtype=dtype)
        own = self._planned[workers[0] :: size]

        def label(images: tf.Tensor, indices: tf.Tensor) -> Pair:
            kept = indices != loader.SKIPPED
            images = tf.cond(tf.reduce_all(kept), lambda: images, lambda: images[kept])
            return images, tf.gather(self._labels, indices[kept])

        planned = plans.in_order(own, batch_size)
        batches = loader.load(
            planned, batch_size, self._source, view, lambda index, _: self._decode(index, view)
        )
        batches = batches.filter(plans.graph_only(lambda _, i: tf.reduce_any(i != loader.SKIPPED)))
        return Batches(deliver(batches, label, size), math.ceil(len(own) / batch_size))

    def tally(self) -> Tally:
        """The broken examples that this process has met so far, and how many others there are."""
        return self._log.tally()

    def raise_if_stopped(self, skipped: Iterable[str] = ()) -> None:
        """Raises `InputError` if too many examples are broken, and `StorageError` for a lost store.

        A dataset that meets too many can only raise `tf.errors.OpError`: call this on catching
        one. In a job each worker meets its own; pass the others' `skipped` to judge them all.
        """
        self._log.check_share({*skipped, *self.tally().skipped})
        self._log.raise_if_stopped()

    def _decode(self, index: int, view: View) -> tuple[np.ndarray | None, int]:
        if not self._log.stop_reason:
            try:
                return pixels.decode(self._source.read(index), view.least_image), index
            except BrokenImage as error:
                self._log.add(self._source.name(index), str(error))
            except StorageError as error:
                self._log.fail(error)
        return None, loader.STOPPED if self._log.stop_reason else loader.SKIPPED


def _check_arguments(batch_size: int, dtype: str) -> None:
    check_count("batch_size", batch_size)
    check_choice("dtype", dtype, DTYPES)


def _mix(images: tf.Tensor, labels: tf.Tensor, alpha: float, key: tf.Tensor) -> Pair:
    """Blends each example with its opposite number in the reversed batch."""
    count = images.shape[0]
    gammas = tf.random.stateless_gamma([2, count], key, alpha, dtype=tf.float64)
    weights = tf.cast(gammas[0] / (gammas[0] + gammas[1]), tf.float32)[:, None]

    def blend(values: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(values, [count, -1])
        partners = tf.gather(rows, tf.range(count - 1, -1, -1))
        return tf.reshape(partners + weights * (rows - partners), values.shape)

    return blend(images), blend(labels)
