"""Picks the quickest way to convolve on a CPU, by the shape of the kernel."""

from typing import Any

import tensorflow as tf

from kerasperf.layers import routes
from kerasperf.layers.cpu import direct, toom_cook, winograd

Sizes = tuple[int, ...]

# Past this width (14 with AVX-512), oneDNN has only its reference loops for a kernel's gradient.
WIDEST_QUICK_KERNEL = 13
# Copying a window costs the same however many filters use it, and pixels must be worth a copy.
_FEWEST_CHANNELS_FOR_WINDOWS = 32
_FEWEST_FILTERS_FOR_WINDOWS = 128


def convolve(
    inputs: Any,
    kernel: Any,
    bias: Any,
    *,
    strides: Sizes,
    dilation: Sizes,
    same: bool,
    channels_first: bool,
    is_frozen: bool = False,
) -> Any:
    """A 1-D or 2-D convolution. Results and gradients are rounded to the arguments' dtypes.

    Args:
        inputs: A batch of sequences or images.
        kernel: Of shape (*window, channels, filters).
        bias: Of shape (filters,), or None.
        strides: One for each axis of the window.
        dilation: Likewise. Either it or the strides are all 1.
        same: Whether to pad as Keras's `padding="same"` does.
        channels_first: The layout of the input and the result.
        is_frozen: Whether nobody is likely to ask for the kernel's gradient.
    """
    x = routes.to_cpu_form(inputs, channels_first)
    kernel = tf.convert_to_tensor(kernel)  # a custom gradient must not read a variable
    if routes.is_portable():
        y = _plain(x, kernel, strides, dilation, same)
    elif max(dilation) == 1:
        y = _undilated(x, kernel, strides, same, is_frozen)
    else:
        y = tf.nn.with_space_to_batch(
            x,
            dilation,
            _padding(same),
            lambda phases, *_, **__: _undilated(phases, kernel, strides, False, is_frozen),
            filter_shape=kernel.shape,
        )
    if bias is not None:
        y = routes.add_bias(y, bias)
    return routes.from_cpu_form(y, channels_first, inputs.dtype.name)


def _padding(same: bool) -> str:
    return "SAME" if same else "VALID"


def _plain(x: Any, kernel: Any, strides: Sizes, dilation: Sizes, same: bool) -> Any:
    if same and max(dilation) > 1:  # ONNX Runtime does not work out this padding
        spans = [rate * (size - 1) for rate, size in zip(dilation, kernel.shape, strict=False)]
        x, same = tf.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in spans), (0, 0)]), False
    op = tf.nn.conv1d if len(strides) == 1 else tf.nn.conv2d
    return op(x, kernel, list(strides), _padding(same), dilations=list(dilation))


def _undilated(images: Any, kernel: Any, strides: Sizes, same: bool, is_frozen: bool) -> Any:
    if strides == (1,) and toom_cook.pays(images, kernel):
        return toom_cook.convolve(images, kernel, same, is_frozen)
    if len(strides) == 1:  # a sequence is an image of one row
        row, kernel = tf.expand_dims(images, 1), tf.expand_dims(kernel, 0)
        return tf.squeeze(_undilated(row, kernel, (1, *strides), same, is_frozen), 1)
    kernel = tf.cast(kernel, images.dtype)
    height, width, channels, filters = kernel.shape
    if strides == (1, 1) and height == width == 1:
        return _pointwise(images, kernel)
    if strides == (1, 1) and winograd.pays(images, kernel, margin=int(same)):
        return winograd.convolve(images, kernel, margin=int(same))
    windows_pay = (
        channels >= _FEWEST_CHANNELS_FOR_WINDOWS and filters >= _FEWEST_FILTERS_FOR_WINDOWS
    )
    if windows_pay or width > WIDEST_QUICK_KERNEL:
        padded = direct.pad_same(images, (height, width), strides) if same else images
        return direct.convolve(padded, kernel, strides, "VALID", by_windows=True)
    return direct.convolve(images, kernel, strides, _padding(same))


def _pointwise(images: Any, kernel: Any) -> Any:
    channels, filters = kernel.shape[2:]
    product = tf.matmul(tf.reshape(images, [-1, channels]), tf.reshape(kernel, [channels, filters]))
    return tf.reshape(product, [*direct.sizes_of(images), filters])
