"""TensorFlow's own convolution, kept off oneDNN's reference loops.

For a batch of one image TensorFlow fixes the kernel's layout. Without AVX-512, oneDNN then has no
quick forward pass, and takes up to a hundred times as long as for two. So one image is given a
third axis, and a batch of unknown size is doubled if it turns out to be one.

Nor has it a quick kernel gradient for an image that is smaller than the kernel, unless the padding
is added ahead.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from kerasperf.layers import routes
from kerasperf.layers.cpu import kernel_gradient


def convolve(
    images: Any, kernel: Any, strides: Sequence[int], padding: str, *, by_windows: bool = False
) -> Any:
    """`tf.nn.conv2d` on images with their channels last.

    `by_windows` takes the kernel's gradient from `kernel_gradient`, and needs "VALID".
    """
    options = {"strides": [1, *strides, 1], "padding": padding}
    may_double = images.shape[0] in (None, 1) and routes.is_slow_on_one_image()
    pads_ahead = padding == "SAME" and may_be_smaller(images, kernel)
    if not (may_double or by_windows or pads_ahead):
        return tf.nn.conv2d(images, kernel, **options)

    @tf.custom_gradient
    def convolution(images: Any, kernel: Any) -> Any:
        def backward(upstream: Any) -> Any:
            upstream = tf.convert_to_tensor(upstream)
            given = {"out_backprop": upstream, **options}
            to_images = tf.raw_ops.Conv2DBackpropInput(
                input_sizes=tf.shape(images), filter=kernel, **given
            )
            if by_windows:
                to_kernel = kernel_gradient.from_windows(images, upstream, kernel.shape, strides)
            elif pads_ahead:
                to_kernel = tf.raw_ops.Conv2DBackpropFilter(
                    input=pad_same(images, kernel.shape[:2], strides),
                    filter_sizes=tf.shape(kernel),
                    **given | {"padding": "VALID"},
                )
            else:
                to_kernel = tf.raw_ops.Conv2DBackpropFilter(
                    input=images, filter_sizes=tf.shape(kernel), **given
                )
            return to_images, to_kernel

        if not may_double:
            return tf.nn.conv2d(images, kernel, **options), backward
        if images.shape[0] == 1:
            volume = tf.nn.conv3d(images[:, None], kernel[None], [1, 1, *strides, 1], padding)
            return tf.squeeze(volume, 1), backward
        # For any other batch, neither the tiling nor the slice copies anything.
        doubled = tf.nn.conv2d(doubled_if_alone(images), kernel, **options)
        return doubled[: tf.shape(images)[0]], backward

    return convolution(images, kernel)


def doubled_if_alone(images: Any) -> Any:
    copies = 2 if images.shape[0] == 1 else 1 + tf.cast(tf.equal(tf.shape(images)[0], 1), tf.int32)
    return tf.tile(images, [copies, 1, 1, 1])


def may_be_smaller(images: Any, kernel: Any) -> bool:
    """Whether a side of the images may be shorter than the kernel's."""
    sides = images.shape[1:-1]
    return any(taps > (side or 1) for side, taps in zip(sides, kernel.shape, strict=False))


def sizes_of(images: Any) -> list[Any]:
    """The batch and the sides: numbers where they are known, else tensors."""
    return [tf.shape(images)[axis] if n is None else n for axis, n in enumerate(images.shape[:-1])]


def pad_same(images: Any, window: Sequence[int], strides: Sequence[int]) -> Any:
    widths = []
    for side, taps, stride in zip(sizes_of(images)[1:], window, strides, strict=True):
        total = taps - 1 if stride == 1 else taps - 1 - (side - 1) % stride
        total = (total + abs(total)) // 2  # at least 0, for a number or a tensor
        widths.append([total // 2, total - total // 2])
    return tf.pad(images, [[0, 0], *widths, [0, 0]])
