"""TensorFlow's fused batch normalization, for sequences and images."""

from typing import Any

import tensorflow as tf

from kerasperf.layers import routes


def normalize(
    x: Any, gamma: Any, beta: Any, moving: tuple[Any, Any] | None, epsilon: float, first: bool
) -> tuple[Any, Any, Any]:
    """Returns the normalized `x`, and the mean and variance of the batch.

    Args:
        x: The input, of rank 3 or 4.
        gamma: The scale.
        beta: The offset.
        moving: A mean and a variance to use, or None for the batch's own. Only in that case do
            the returned ones mean anything.
        epsilon: Added to the variance.
        first: Whether the channels are axis 1 and not the last.
    """
    if len(x.shape) == 3:
        y, mean, variance = normalize(tf.expand_dims(x, 2), gamma, beta, moving, epsilon, first)
        return tf.squeeze(y, 2), mean, variance
    options: dict[str, Any] = {"epsilon": epsilon, "is_training": moving is None}
    if not routes.on_cpu():
        options["data_format"] = "NCHW" if first else "NHWC"
        y, mean, variance, *_ = _forward(x, gamma, beta, moving, options)
    elif moving is None and routes.cpu_arithmetic(x.dtype.name) != x.dtype.name:
        y, mean, variance = _widened(x, gamma, beta, first, options)
    else:
        y, mean, variance, *_ = _forward(routes.to_cpu_form(x, first), gamma, beta, moving, options)
        y = routes.from_cpu_form(y, first, x.dtype.name)
    # The op divides the variance by one less than the count, and Keras by the count.
    count = tf.cast(tf.size(x, tf.int64) // gamma.shape[0], tf.float32)
    return y, mean, variance * ((count - 1) / count)


def _forward(x: Any, gamma: Any, beta: Any, moving: Any, options: dict[str, Any]) -> Any:
    mean, variance = moving or ([], [])
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=gamma, offset=beta, mean=mean, variance=variance, **options
    )


def _widened(x: Any, gamma: Any, beta: Any, first: bool, options: dict[str, Any]) -> Any:
    """Computes in float32, and keeps only the narrow `x` for the backward pass."""

    @tf.custom_gradient
    def normalization(x: Any, gamma: Any, beta: Any) -> Any:
        y, mean, variance, *kept = _forward(
            routes.to_cpu_form(x, first), gamma, beta, None, options
        )

        def backward(upstream: Any, *_: Any) -> Any:
            upstream = routes.to_cpu_form(tf.convert_to_tensor(upstream), first)
            with tf.control_dependencies([upstream]):  # or the forward pass's copy is reused
                wide = routes.to_cpu_form(x, first)
            to_x, to_gamma, to_beta, *_rest = tf.raw_ops.FusedBatchNormGradV3(
                y_backprop=upstream,
                x=wide,
                scale=gamma,
                **{f"reserve_space_{number}": space for number, space in enumerate(kept, 1)},
                **options,
            )
            return routes.from_cpu_form(to_x, first, x.dtype.name), to_gamma, to_beta

        return (routes.from_cpu_form(y, first, x.dtype.name), mean, variance), backward

    return normalization(x, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))
