"""Progressive resizing: a run begins on small images, which cost less, and ends on whole ones."""

from typing import Any

from kerasperf.data.delivery import deliver
from kerasperf.data.images.plans import graph_only
from kerasperf.data.images.transform import ImageTransform
from kerasperf.data.tf_data import tf
from kerasperf.distribute import job

# The share of the side in each of a run's equal parts. XLA compiles once for each size.
_SHARES = (0.5, 0.75, 1.0)
_MULTIPLE, _SMALLEST = 4, 8


def sides(size: int, smallest: int) -> list[int]:
    """The side of the images in each part of a run."""
    wanted = (round(size * share / _MULTIPLE) * _MULTIPLE for share in _SHARES[:-1])
    return [*(min(max(side, smallest, _SMALLEST), size) for side in wanted), size]


@graph_only
def growing(
    batches: tf.data.Dataset, transform: ImageTransform, smallest: int, first: int, steps: int
) -> tf.data.Dataset:
    """Shrinks the images of `batches`, which begin at step `first` of a run of `steps`."""
    by_part = sides(transform.size, smallest)
    is_first = transform.data_format == "channels_first"

    def shrunk(images: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
        last = tf.transpose(images, [0, 2, 3, 1]) if is_first else images
        last = tf.cast(tf.image.resize(last, [side, side], antialias=True), images.dtype)
        return tf.transpose(last, [0, 3, 1, 2]) if is_first else last

    def resize(place: tf.Tensor, batch: Any) -> Any:
        images, labels = batch
        step = first + place // len(job.own_workers())
        parts_left = tf.maximum(steps - 1 - step, 0) * len(by_part) // steps
        side = tf.gather(by_part[::-1], parts_left)
        return tf.cond(side == transform.size, lambda: images, lambda: shrunk(images, side)), labels

    return deliver(batches.enumerate(), resize, job.workers())
