"""A dilated 1-D convolution, as a plain one down the columns of an image.

XLA has no cuDNN call for a dilated kernel's gradient, and makes a slow convolution of it.
"""

import jax
import jax.numpy as jnp
from jax import Array


def convolve(x: Array, kernel: Array, rate: int, padding: str) -> Array:
    """With a stride of 1, the channels last, and Keras's `padding`, "same" or "valid"."""
    (count, length, channels), reach = x.shape, rate * (kernel.shape[0] - 1)
    before, outputs = (reach // 2, length) if padding == "same" else (0, length - reach)
    x = jnp.pad(x, ((0, 0), (before % rate, -(length + before) % rate), (0, 0)))
    image, above = x.reshape(count, x.shape[1] // rate, rate, channels), before // rate
    below = -(-outputs // rate) + reach // rate - image.shape[1] - above
    margins, layouts = ((above, below), (0, 0)), ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(image, kernel[:, None], (1, 1), margins, None, None, layouts)
    return y.reshape(count, y.shape[1] * rate, kernel.shape[-1])[:, :outputs]
