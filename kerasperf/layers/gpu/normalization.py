"""Normalization that reads its input once for the moments, and keeps it in 16 bits.

Left to itself, JAX keeps float32 intermediates for the backward pass. Here that pass gets the
narrow input and works them out again, which costs less than reading them.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

Axes = tuple[int, ...]


def batch_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    axis: int,
    epsilon: float,
    *,
    residual: Array | None = None,
    relu: bool = False,
    real: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Returns the outputs, and the mean and variance of each channel, which have no gradient.

    Args:
        x: The inputs.
        gamma: The scale of each channel.
        beta: Its offset.
        axis: That of the channels.
        epsilon: Added to the variance.
        residual: Added after normalizing.
        relu: Whether to end with a ReLU.
        real: 1 where an element counts towards the moments, else 0. It broadcasts to `x`.
    """
    axes = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
    gamma, beta = (jnp.expand_dims(jnp.asarray(weight), axes) for weight in (gamma, beta))
    y, mean, variance = _normalize(x, gamma, beta, residual, real, axes, epsilon, relu)
    return y, *jax.lax.stop_gradient((mean.reshape(-1), variance.reshape(-1)))


def layer_norm(x: Array, gamma: Array, beta: Array, epsilon: float) -> Array:
    """Normalizes the last axis."""
    gamma, beta = (jnp.expand_dims(jnp.asarray(w), range(x.ndim - 1)) for w in (gamma, beta))
    return _normalize(x, gamma, beta, None, None, (x.ndim - 1,), epsilon, False)[0]


def _mean(values: Array, real: Array | None, axes: Axes) -> Array:
    if real is None:
        return jnp.mean(values, axes, keepdims=True)
    return jnp.sum(jnp.where(real > 0, values, 0), axes, keepdims=True) / _count(values, real, axes)


def _count(values: Array, real: Array, axes: Axes) -> Array:
    repeats = math.prod(values.shape[axis] // real.shape[axis] for axis in axes)
    return jnp.maximum(jnp.sum(real, dtype=jnp.float32) * repeats, 1)


def _moments(wide: Array, real: Array | None, axes: Axes) -> tuple[Array, Array]:
    """The mean square less the squared mean would cancel where the mean is far from zero.

    So both are taken about the mean of a sample, which costs a small part of a pass.
    """
    sample = tuple(
        slice(None, None, 1 + size // 16 if axis in axes else 1)
        for axis, size in enumerate(wide.shape)
    )
    origin = _mean(wide[sample], None if real is None else real[sample], axes)
    origin = jax.lax.stop_gradient(origin)
    moved = wide - origin
    rest = _mean(moved, real, axes)
    variance = jnp.maximum(_mean(moved * moved, real, axes) - rest * rest, 0)
    return origin + rest, variance


def _forward(
    x: Array,
    gamma: Array,
    beta: Array,
    residual: Array | None,
    real: Array | None,
    axes: Axes,
    epsilon: float,
    relu: bool,
) -> tuple[tuple[Array, Array, Array], tuple]:
    wide = x.astype(jnp.float32)
    mean, variance = _moments(wide, real, axes)
    inverse = jax.lax.rsqrt(variance + epsilon)
    y = (wide - mean) * (inverse * gamma) + beta
    y = (y if residual is None else y + residual).astype(x.dtype)
    y = jnp.maximum(y, 0) if relu else y
    like_residual = None if residual is None else jnp.zeros((), residual.dtype)
    return (y, mean, variance), (x, y if relu else None, gamma, mean, inverse, real, like_residual)


def _backward(axes: Axes, epsilon: float, relu: bool, kept: tuple, upstream: tuple) -> tuple:
    x, y, gamma, mean, inverse, real, like_residual = kept
    # Or XLA would find that the forward pass has these values, and keep its float32 copies.
    x, narrow = jax.lax.optimization_barrier((x, upstream[0]))
    narrow = jnp.where(y > 0, narrow, 0) if relu else narrow
    wide, unit = narrow.astype(jnp.float32), (x.astype(jnp.float32) - mean) * inverse
    shared = tuple(axis for axis, size in enumerate(gamma.shape) if size == 1)
    to_gamma, to_beta = (jnp.sum(t, shared, keepdims=True) for t in (wide * unit, wide))
    scaled = wide * gamma
    if set(axes) <= set(shared):  # batch norm: those two sums are the ones needed
        sums = [gamma * jnp.sum(t, axes, keepdims=True) for t in (wide, wide * unit)]
    else:
        sums = [jnp.sum(t, axes, keepdims=True) for t in (scaled, scaled * unit)]
    through_moments = sums[0] + unit * sums[1]
    if real is None:
        through_moments /= x.size // mean.size
    else:
        through_moments = jnp.where(real > 0, through_moments, 0) / _count(x, real, axes)
    to_x = ((scaled - through_moments) * inverse).astype(x.dtype)
    to_residual = None if like_residual is None else narrow.astype(like_residual.dtype)
    return to_x, to_gamma.astype(gamma.dtype), to_beta.astype(gamma.dtype), to_residual, None


_normalize = jax.custom_vjp(lambda *given: _forward(*given)[0], nondiff_argnums=(5, 6, 7))
_normalize.defvjp(_forward, _backward)
