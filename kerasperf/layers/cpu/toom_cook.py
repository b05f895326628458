"""Wide 1-D convolution with under half the multiplications: Toom-Cook's F(4, 5).

The kernel is cut into groups of 5 taps. Each group, and the 8 frames that it meets in 4 outputs, is
carried to 8 points, where 8 products do the work of 20. The sum over the channels is then a matrix
product for each group and point.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from kerasperf.layers.cpu.winograd import evaluation

_TILE, _GROUP = 4, 5
_WINDOW = _TILE + _GROUP - 1
_POINTS = (0, 0.5, -0.5, 1, -1, 2, -2)  # and infinity
_FROM_WINDOW, _FROM_KERNEL, _TO_TILE = (
    matrix.astype(np.float32)
    for matrix in (
        np.linalg.inv(evaluation(_POINTS, _WINDOW)).T,
        evaluation(_POINTS, _GROUP),
        evaluation(_POINTS, _TILE).T,
    )
)
# The transforms cost the same for each channel, and pay only where the product is large.
_FEWEST_TAPS, _FEWEST_CHANNELS = 9, 256


def pays(sequences: Any, kernel: Any) -> bool:
    """Whether `convolve` takes these tensors, and is quicker than a direct convolution."""
    taps, *channels = kernel.shape
    is_large = taps >= _FEWEST_TAPS and min(channels) >= _FEWEST_CHANNELS
    return is_large and sequences.dtype == tf.float32


def convolve(sequences: Any, kernel: Any, same: bool, is_frozen: bool = False) -> Any:
    """Convolves `sequences`, channels last, at stride 1. The kernel may be of a 16-bit type."""
    taps, channels, filters = kernel.shape
    groups = -(-taps // _GROUP)
    batch, time = (sequences.shape[axis] or tf.shape(sequences)[axis] for axis in (0, 1))
    length, before = (time, (taps - 1) // 2) if same else (time - taps + 1, 0)
    tiles = (length + _TILE - 1) // _TILE
    padded_time = tiles * _TILE + groups * _GROUP - 1
    padded = tf.pad(sequences, [[0, 0], [before, padded_time - time - before], [0, 0]])
    # Frames are numbered through the whole batch: (group, place in the window, tile).
    starts = tf.reshape(tf.range(batch)[:, None] * padded_time + tf.range(tiles) * _TILE, [-1])
    places = np.arange(groups)[:, None, None] * _GROUP + np.arange(_WINDOW)[:, None]
    products = _multiply(tf.reshape(padded, [-1, channels]), kernel, starts + places, is_frozen)
    outputs = tf.matmul(np.tile(_TO_TILE, groups), tf.reshape(products, [groups * _WINDOW, -1]))
    outputs = tf.transpose(tf.reshape(outputs, [_TILE, -1, filters]), [1, 0, 2])
    return tf.reshape(outputs, [batch, tiles * _TILE, filters])[:, :length]


def _multiply(frames: Any, kernel: Any, numbers: Any, is_frozen: bool) -> Any:
    """The products at the points. Their operands are large, so they are made twice, not kept."""
    taps, channels, filters = kernel.shape
    groups = numbers.shape[0]

    def carry(matrix: np.ndarray, tensor: Any) -> Any:
        return tf.matmul(matrix[None], tf.reshape(tensor, [groups, matrix.shape[1], -1]))

    def at_points(frames: Any, kernel: Any, after: Any) -> tuple[Any, Any]:
        with tf.control_dependencies([after]):  # or every layer's are made as the step begins
            frames, kernel = tf.identity(frames), tf.identity(kernel)
        windows = carry(_FROM_WINDOW, tf.gather(frames, numbers))
        padded = tf.pad(kernel, [[0, -taps % _GROUP], [0, 0], [0, 0]])
        weights = carry(_FROM_KERNEL, tf.cast(padded, frames.dtype))
        stack = [groups * _WINDOW, -1]
        return tf.reshape(windows, [*stack, channels]), tf.reshape(weights, [*stack, filters])

    @tf.custom_gradient
    def multiply(frames: Any, kernel: Any) -> Any:
        def backward(upstream: Any) -> Any:
            upstream = tf.convert_to_tensor(upstream)
            windows, weights = at_points(frames, kernel, after=upstream)
            to_windows = carry(_FROM_WINDOW.T, tf.matmul(upstream, weights, transpose_b=True))
            rows = tf.reshape(to_windows, [-1, channels]), tf.reshape(numbers, [-1])
            to_frames = tf.math.unsorted_segment_sum(*rows, tf.shape(frames)[0])
            # The weights, their gradient and the next layer's weights take turns in memory.
            # Where nothing waits for the kernel's gradient, the graph drops it.
            with tf.control_dependencies([to_frames]):
                to_weights = tf.matmul(windows, upstream, transpose_a=True)
            to_kernel = tf.reshape(carry(_FROM_KERNEL.T, to_weights), [-1, channels, filters])
            to_kernel = tf.cast(to_kernel[:taps], kernel.dtype)
            with tf.control_dependencies([] if is_frozen else [to_kernel]):
                return tf.identity(to_frames), to_kernel

        return tf.matmul(*at_points(frames, kernel, after=frames)), backward

    return multiply(frames, kernel)
