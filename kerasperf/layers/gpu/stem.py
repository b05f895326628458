"""A first convolution of stride 2, as one of stride 1 over blocks of 2 x 2 pixels.

Tensor cores take channels in eights, so three leave most of them idle. A block has sixteen.
"""

import jax
import jax.numpy as jnp

_CHANNELS = 4


def takes(images: jax.Array, strides: tuple[int, ...]) -> bool:
    """`images` have their channels last."""
    return strides == (2, 2) and images.ndim == 4 and images.shape[-1] <= _CHANNELS


def convolve(images: jax.Array, kernel: jax.Array, padding: str) -> jax.Array:
    """With Keras's `padding`, "same" or "valid"."""
    taps, sides = kernel.shape[:2], images.shape[1:3]
    margins = jax.lax.padtype_to_pads(sides, taps, (2, 2), padding.upper())
    widths = []
    for side, count, (before, after) in zip(sides, taps, margins, strict=True):
        outputs = (before + side + after - count) // 2 + 1
        needed = 2 * (outputs - 1) + count + count % 2
        widths.append((before, needed - before - side, 0))  # a negative width cuts
    more = _CHANNELS - images.shape[-1]
    images = jax.lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *widths, (0, more, 0)])
    kernel = jnp.pad(kernel, [(0, taps[0] % 2), (0, taps[1] % 2), (0, more), (0, 0)])
    kernel = jnp.moveaxis(_blocks(jnp.moveaxis(kernel, -1, 0)), 0, -1)
    layouts = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        _blocks(images), kernel.astype(images.dtype), (1, 1), "VALID", dimension_numbers=layouts
    )


def _blocks(images: jax.Array) -> jax.Array:
    count, height, width, channels = images.shape
    split = images.reshape(count, height // 2, 2, width // 2, 2 * channels)
    return split.swapaxes(2, 3).reshape(count, height // 2, width // 2, 4 * channels)
