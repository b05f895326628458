"""Max pooling that notes each window's winner in a byte.

XLA's own backward pass finds the winners again, as four int32 tensors, and scatters to them. Here
each pixel gathers from the few windows that cover it, which joins the kernel that uses the result.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Pair = tuple[int, int]
Margins = tuple[Pair, Pair]

_MOST_TAPS = 16  # each is code of its own


def takes(images: Array, window: Pair) -> bool:
    """`images` have their channels last."""
    fits = all(side >= size for side, size in zip(images.shape[1:3], window, strict=True))
    return fits and math.prod(window) <= _MOST_TAPS


def max_pool(images: Array, window: Pair, strides: Pair, padding: str, margin: int) -> Array:
    """With Keras's `padding`, or with a `margin`. Of equal values, the first wins."""
    sides = images.shape[1:3]
    rows, columns = jax.lax.padtype_to_pads(sides, window, strides, padding.upper())
    margins = ((rows[0] + margin, rows[1] + margin), (columns[0] + margin, columns[1] + margin))
    return _pool(images, sides, window, strides, margins)


def _forward(
    images: Array, sides: Pair, window: Pair, strides: Pair, margins: Margins
) -> tuple[Array, Array]:
    padded = jnp.pad(images, ((0, 0), *margins, (0, 0)), constant_values=-jnp.inf)
    height, width = (side - size + 1 for side, size in zip(padded.shape[1:3], window, strict=True))
    best, *others = (
        padded[:, row : row + height : strides[0], column : column + width : strides[1]]
        for row, column in np.ndindex(window)
    )
    winners = jnp.zeros(best.shape, jnp.int8)
    for tap, values in enumerate(others, 1):
        best, winners = jnp.maximum(best, values), jnp.where(values > best, tap, winners)
    return best, winners


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4))
def _pool(images: Array, sides: Pair, window: Pair, strides: Pair, margins: Margins) -> Array:
    return _forward(images, sides, window, strides, margins)[0]


def _backward(
    sides: Pair, window: Pair, strides: Pair, margins: Margins, winners: Array, upstream: Array
) -> tuple[Array]:
    """The padded image is cut into cells of one stride, so that window i starts in cell i."""
    winners = jax.lax.optimization_barrier(winners)
    count, *windows, channels = upstream.shape
    cells = [-(-(m[0] + side) // s) for side, m, s in zip(sides, margins, strides, strict=True)]
    total = jnp.zeros((), jnp.float32)
    for back in itertools.product(*(range(0, w, s) for w, s in zip(window, strides, strict=True))):
        shifts = [start // stride for start, stride in zip(back, strides, strict=True)]
        widths = [(s, c - w - s, 0) for s, c, w in zip(shifts, cells, windows, strict=True)]
        values, won = (
            jax.lax.pad(t, jnp.zeros((), t.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
            for t in (upstream, winners)
        )
        rows, columns = (start + np.arange(s) for start, s in zip(back, strides, strict=True))
        taps = np.where(columns < window[1], rows[:, None] * window[1] + columns, -1)
        taps = np.where(rows[:, None] < window[0], taps, -1).astype(np.int8)
        is_winner = won[:, :, None, :, None] == taps[:, None, :, None]
        total += jnp.where(is_winner, values[:, :, None, :, None], 0)
    padded = total.astype(upstream.dtype).reshape(count, *np.multiply(cells, strides), channels)
    (top, _), (left, _) = margins
    return (padded[:, top : top + sides[0], left : left + sides[1]],)


_pool.defvjp(_forward, _backward)
