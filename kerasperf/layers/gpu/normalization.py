"""Normalization that reads its input once for the moments, and keeps it in 16 bits.

Left to itself, JAX keeps float32 intermediates for the backward pass. Here that pass gets the
narrow input and works them out again, which costs less than reading them.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from kerasperf.layers.gpu import folding, relu as relus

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
    gamma, beta = jnp.asarray(gamma), jnp.asarray(beta)
    made = folding.origin_of(x) if x.ndim - 1 not in axes else None
    has_relu_within = False
    if made and made.folds and real is None:
        y, mean, variance = folding.normalized(made, gamma, beta, epsilon)
    else:
        has_relu_within = relu and residual is None
        weights = (jnp.expand_dims(weight, axes) for weight in (gamma, beta))
        x = made.before_bias if made and made.before_bias is not None else x
        y, mean, variance = _normalize(x, *weights, real, axes, epsilon, has_relu_within)
    y = y if residual is None else y + residual
    y = relus.relu(y) if relu and not has_relu_within else y
    # A bias cancels in the outputs, and shows only in the mean.
    mean = mean.reshape(-1) + (made.bias if made and made.bias is not None else 0)
    return y, *jax.lax.stop_gradient((mean, variance.reshape(-1)))


def layer_norm(x: Array, gamma: Array, beta: Array, epsilon: float) -> Array:
    """Normalizes the last axis."""
    gamma, beta = (jnp.expand_dims(jnp.asarray(w), range(x.ndim - 1)) for w in (gamma, beta))
    return _normalize(x, gamma, beta, None, (x.ndim - 1,), epsilon, False)[0]


def _mean(values: Array, real: Array | None, axes: Axes) -> Array:
    if real is None:
        return jnp.mean(values, axes, keepdims=True)
    return jnp.sum(jnp.where(real > 0, values, 0), axes, keepdims=True) / _count(values, real, axes)


def _count(values: Array, real: Array, axes: Axes) -> Array:
    repeats = math.prod(values.shape[axis] // real.shape[axis] for axis in axes)
    return jnp.maximum(jnp.sum(real, dtype=jnp.float32) * repeats, 1)


def _moments(x: Array, real: Array | None, axes: Axes) -> tuple[Array, Array]:
    """The mean square less the squared mean cancels where the mean is far from zero.

    That costs about as much as the rounding of float16 inputs has already. For float32 both are
    taken about the mean of a sample, which takes a small part of a pass.
    """
    origin, wide = jnp.zeros(()), x.astype(jnp.float32)
    if x.dtype == jnp.float32:
        sample = tuple(
            slice(None, None, 1 + size // 16 if axis in axes else 1)
            for axis, size in enumerate(x.shape)
        )
        origin = _mean(wide[sample], None if real is None else real[sample], axes)
    origin = jax.lax.stop_gradient(origin)
    moved = wide - origin
    rest = _mean(moved, real, axes)
    variance = jnp.maximum(_mean(moved * moved, real, axes) - rest * rest, 0)
    return origin + rest, variance


def _forward(
    x: Array, gamma: Array, beta: Array, real: Array | None, axes: Axes, epsilon: float, relu: bool
) -> tuple[tuple[Array, Array, Array], tuple]:
    mean, variance = _moments(x, real, axes)
    inverse = jax.lax.rsqrt(variance + epsilon)
    y = ((x.astype(jnp.float32) - mean) * inverse * gamma + beta).astype(x.dtype)
    return (relus.relu(y) if relu else y, mean, variance), (x, gamma, beta, mean, inverse, real)


def _backward(axes: Axes, epsilon: float, relu: bool, kept: tuple, upstream: tuple) -> tuple:
    x, gamma, beta, mean, inverse, real = kept
    # Or XLA would find that the forward pass has these values, and keep its float32 copies.
    x = jax.lax.optimization_barrier(x)
    wide, unit = upstream[0].astype(jnp.float32), (x.astype(jnp.float32) - mean) * inverse
    again = wide
    if relu:  # Each of the two passes has its own comparison. XLA would store a shared one.
        wide = jnp.where(unit * gamma > -beta, wide, 0)
        again = jnp.where(unit * -gamma < beta, again, 0)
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
    to_x = ((again * gamma - through_moments) * inverse).astype(x.dtype)
    return to_x, to_gamma.astype(gamma.dtype), to_beta.astype(gamma.dtype), None


_normalize = jax.custom_vjp(lambda *given: _forward(*given)[0], nondiff_argnums=(4, 5, 6))
_normalize.defvjp(_forward, _backward)
