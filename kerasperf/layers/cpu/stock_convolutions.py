"""Keeps the convolutions of any Keras layer off oneDNN's reference loops.

Those are about a hundred times slower. oneDNN takes them for the gradient of a kernel that is wide,
or larger than its image, and without AVX-512 for a batch of one. There is no switch for one op, so
the four functions of `tf.nn` that Keras calls are wrapped. They pass on all other shapes, and all
that is traced outside Keras's steps, so an exported graph is the stock one.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from kerasperf import backend
from kerasperf.backend.tensorflow.graphs import is_in_keras_step
from kerasperf.layers import routes
from kerasperf.layers.cpu import direct
from kerasperf.layers.cpu.convolution import WIDEST_QUICK_KERNEL

Sizes = tuple[int, ...]
# "VALID", spelt out. TensorFlow leaves the gradients of such an op to its own kernels.
_NO_MARGINS = [[0, 0]] * 4
_WIDEST_QUICK_DEPTHWISE = 3  # for oneDNN's kernel gradient; TensorFlow's own is then twice as fast
_CHANNELS_LAST = (None, "NWC", "NHWC")


@functools.cache
def install() -> None:
    """It lasts for the process."""
    handlers: dict[str, Callable[..., Any]] = {
        "convolution": _convolution,
        "depthwise_conv2d": _depthwise,
        "separable_conv2d": _separable,
        "conv_transpose": _transposed,
    }
    for name, handler in handlers.items():
        setattr(tf.nn, name, _wrapped(getattr(tf.nn, name), handler))


def _wrapped(stock: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """`handler` returns None for what it leaves to `stock`."""
    signature = inspect.signature(stock)

    def handled(bound: inspect.BoundArguments) -> Any:
        bound.apply_defaults()
        images, kernel, *rest, padding, data_format, dilations, _ = bound.arguments.values()
        if not (isinstance(images, tf.Tensor) and hasattr(kernel, "shape")):
            return None
        is_plain = images.shape.rank in (3, 4) and images.shape.rank == len(kernel.shape)
        is_plain = is_plain and data_format in _CHANNELS_LAST and padding in ("SAME", "VALID")
        if not (is_plain and routes.takes(images) and all(kernel.shape) and images.shape[-1]):
            return None
        return handler(images, kernel, *rest, padding == "SAME", _sizes(dilations, images))

    @functools.wraps(stock)
    def wrapped(*given: Any, **named: Any) -> Any:
        is_ours = tf.executing_eagerly() or is_in_keras_step()
        is_ours = is_ours and not backend.tensors.is_compiling()
        result = handled(signature.bind(*given, **named)) if is_ours else None
        return stock(*given, **named) if result is None else result

    return backend.tensors.as_written(wrapped)


def _convolution(images: Any, kernel: Any, strides: Any, same: bool, dilation: Sizes) -> Any:
    is_grouped = images.shape[-1] != kernel.shape[-2]
    may_be_small = same and direct.may_be_smaller(images, kernel)
    if is_grouped or not (may_be_small or _is_wide(kernel) or _may_be_slow_alone(images)):
        return None
    strides, kernel = _sizes(strides, images), _as_2d(tf.convert_to_tensor(kernel), 0)

    leaves_onednn = _is_wide(kernel) or _is_small(_as_2d(images), kernel)

    def valid(padded: Any) -> Any:
        if not leaves_onednn:
            return direct.convolve(padded, kernel, strides, "VALID")
        return _never_alone(padded, lambda x: tf.nn.conv2d(x, kernel, strides, _NO_MARGINS))

    if max(dilation) == 1 and not leaves_onednn:  # padding ahead would copy the input
        result = direct.convolve(_as_2d(images), kernel, strides, "SAME" if same else "VALID")
    else:
        result = _padded(valid, _as_2d(images), kernel, strides, same, dilation)
    return _like(result, images)


def _depthwise(images: Any, kernel: Any, strides: Any, same: bool, dilation: Sizes) -> Any:
    if not _has_slow_depthwise_gradient(images, kernel):
        return None
    to_images = _NO_MARGINS if _is_wide(kernel) or _is_small(images, kernel) else "VALID"

    @tf.custom_gradient
    def valid(padded: Any, kernel: Any) -> Any:
        def backward(upstream: Any) -> Any:
            return (
                tf.nn.depthwise_conv2d_backprop_input(
                    tf.shape(padded), kernel, upstream, strides, to_images
                ),
                tf.nn.depthwise_conv2d_backprop_filter(
                    padded, tf.shape(kernel), upstream, strides, _NO_MARGINS
                ),
            )

        # Given margins, oneDNN's forward pass aborts the process.
        given = {"strides": strides, "padding": "VALID"}
        return tf.raw_ops.DepthwiseConv2dNative(input=padded, filter=kernel, **given), backward

    kernel = tf.convert_to_tensor(kernel)
    sizes = _sizes(strides, images)
    return _padded(lambda padded: valid(padded, kernel), images, kernel, sizes, same, dilation)


def _separable(
    images: Any, kernel: Any, pointwise: Any, strides: Any, same: bool, dilation: Sizes
) -> Any:
    if _has_slow_depthwise_gradient(images, kernel):
        spread = _depthwise(images, kernel, strides, same, dilation)
    elif _may_be_slow_alone(images):
        padding = "SAME" if same else "VALID"
        spread = tf.nn.depthwise_conv2d(images, kernel, strides, padding, dilations=dilation)
    else:
        return None
    return direct.convolve(spread, tf.convert_to_tensor(pointwise), (1, 1), "VALID")


def _transposed(
    images: Any, kernel: Any, shape: Any, strides: Any, same: bool, dilation: Sizes
) -> Any:
    """Its gradient is a convolution. It is computed whole, and then cut to `shape`."""
    is_alone = images.shape[0] == 1 and _may_be_slow_alone(images)
    if max(dilation) > 1 or tf.is_tensor(shape) or not (_is_wide(kernel) or is_alone):
        return None
    strides, kernel = _sizes(strides, images), _as_2d(tf.convert_to_tensor(kernel), 0)
    wanted = [1, *shape[1:-1]][-2:]

    def whole(x: Any) -> Any:
        sides = zip(tf.unstack(tf.shape(x)[1:3]), strides, kernel.shape, wanted, strict=False)
        sizes = [tf.maximum((n - 1) * stride + taps, size) for n, stride, taps, size in sides]
        padding = _NO_MARGINS if _is_wide(kernel) else "VALID"
        y = tf.nn.conv2d_transpose(x, kernel, [tf.shape(x)[0], *sizes, shape[-1]], strides, padding)
        top, left = ((size - kept) // 2 for size, kept in zip(sizes, wanted, strict=True))
        return y[:, top : top + wanted[0], left : left + wanted[1]]

    result = _like(_never_alone(_as_2d(images), whole), images)
    known = [None if tf.is_tensor(size) else size for size in shape[1:]]
    return tf.ensure_shape(result, [images.shape[0], *known])


def _padded(
    valid: Callable[[Any], Any], images: Any, kernel: Any, strides: Sizes, same: bool, rate: Sizes
) -> Any:
    if max(rate) == 1:
        return valid(direct.pad_same(images, tuple(kernel.shape[:2]), strides) if same else images)
    return tf.nn.with_space_to_batch(
        images,
        rate,
        "SAME" if same else "VALID",
        lambda phases, *_, **__: valid(phases),
        filter_shape=kernel.shape,
    )


def _never_alone(images: Any, convolve: Callable[[Any], Any]) -> Any:
    if not _may_be_slow_alone(images):
        return convolve(images)
    batch = images.shape[0] or tf.shape(images)[0]
    return convolve(direct.doubled_if_alone(images))[:batch]


def _is_wide(kernel: Any) -> bool:
    return kernel.shape[-3] > WIDEST_QUICK_KERNEL


def _is_small(images: Any, kernel: Any) -> bool:
    is_known = images.dtype == tf.float32 and None not in images.shape[1:]
    return is_known and direct.may_be_smaller(images, kernel)


def _has_slow_depthwise_gradient(images: Any, kernel: Any) -> bool:
    is_past_limit = _is_small(images, kernel) or kernel.shape[-3] > _WIDEST_QUICK_DEPTHWISE
    return (is_past_limit and images.dtype == tf.float32) or _is_wide(kernel)


def _may_be_slow_alone(images: Any) -> bool:
    is_float32 = images.dtype == tf.float32
    return is_float32 and images.shape[0] in (None, 1) and routes.is_slow_on_one_image()


def _sizes(given: int | Sequence[int] | None, images: Any) -> Sizes:
    """Strides or dilations for the two axes of an image. A sequence is an image of one row."""
    axes = images.shape.rank - 2
    sizes = list(given) if isinstance(given, Sequence) else [given or 1]
    sizes = sizes[1:-1] if len(sizes) == axes + 2 else sizes * (axes // len(sizes))
    return tuple([1, *sizes][-2:])


def _as_2d(tensor: Any, axis: int = 1) -> Any:
    return tensor if tensor.shape.rank == 4 else tf.expand_dims(tensor, axis)


def _like(result: Any, images: Any) -> Any:
    return result if images.shape.rank == 4 else tf.squeeze(result, 1)
