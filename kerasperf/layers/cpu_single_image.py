"""Keeps a batch of one image off oneDNN's reference loops.

For such a batch TensorFlow fixes the kernel's layout. Without AVX-512, oneDNN then has no quick
forward pass, and takes up to a hundred times as long as for two images. So the image is doubled.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasperf.layers import routes


def conv2d(images: Any, kernel: Any, strides: Sequence[int], padding: str) -> Any:
    """`tf.nn.conv2d` on images with their channels last."""
    options = {"strides": [1, *strides, 1], "padding": padding}
    if images.shape[0] not in (None, 1) or not routes.is_slow_on_one_image():
        return tf.nn.conv2d(images, kernel, **options)

    @tf.custom_gradient
    def convolution(images: Any, kernel: Any) -> Any:
        def backward(upstream: Any) -> Any:
            given = {"out_backprop": tf.convert_to_tensor(upstream), **options}
            return (
                tf.raw_ops.Conv2DBackpropInput(
                    input_sizes=tf.shape(images), filter=kernel, **given
                ),
                tf.raw_ops.Conv2DBackpropFilter(
                    input=images, filter_sizes=tf.shape(kernel), **given
                ),
            )

        # For any other batch, neither the tiling nor the slice copies anything.
        batch = images.shape[0] or tf.shape(images)[0]
        copies = 2 if images.shape[0] else 1 + tf.cast(tf.equal(batch, 1), tf.int32)
        doubled = tf.tile(images, [copies, 1, 1, 1])
        return tf.nn.conv2d(doubled, kernel, **options)[:batch], backward

    return convolution(images, kernel)
