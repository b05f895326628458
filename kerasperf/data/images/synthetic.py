"""Made-up images, to time a model without its input."""

import numpy as np
import tensorflow as tf

from kerasperf.data.delivery import with_options
from kerasperf.data.images.transform import DTYPES, ImageTransform
from kerasperf.runtime.errors import check_choice, check_count


def synthetic_images(
    transform: ImageTransform,
    batch_size: int,
    classes: int,
    dtype: str = "float32",
    *,
    seed: int = 0,
    soft_labels: bool = False,
) -> tf.data.Dataset:
    """One batch of normal noise and random labels, repeated for ever without a copy.

    The shapes and types are those of `ImageSplit.for_training`; with `soft_labels`, of mixup.
    """
    check_count("batch_size", batch_size)
    check_count("classes", classes)
    check_count("seed", seed, minimum=0)
    check_choice("dtype", dtype, DTYPES)
    random = np.random.default_rng(seed)
    with tf.device("CPU"):
        images = tf.cast(random.standard_normal((batch_size, *transform.shape), np.float32), dtype)
        labels = tf.constant(random.integers(classes, size=batch_size), tf.int32)
        batch = images, tf.one_hot(labels, classes) if soft_labels else labels
        return with_options(tf.data.Dataset.from_tensors(batch).repeat())
