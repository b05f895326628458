"""Smoothed cross-entropy that never holds all logits, or all their powers, in float32."""

import functools

import jax
import jax.numpy as jnp
from jax import Array


def _is_label(logits: Array, labels: Array) -> Array:
    """A comparison joins the kernel that reads the logits, which a gather would have stored."""
    return jax.lax.broadcasted_iota(labels.dtype, logits.shape, 1) == labels[:, None]


def _forward(logits: Array, labels: Array, extra: float, on_all: float) -> tuple[Array, tuple]:
    top = jax.lax.stop_gradient(jnp.max(logits, axis=1, keepdims=True).astype(jnp.float32))
    shifted = logits.astype(jnp.float32) - top
    log_total = jnp.log(jnp.sum(jnp.exp(shifted), axis=1))
    expected = jnp.sum(jnp.where(_is_label(logits, labels), extra + on_all, on_all) * shifted, 1)
    return log_total - expected, (logits, labels, top + log_total[:, None])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def cross_entropy(logits: Array, labels: Array, extra: float, on_all: float) -> Array:
    """Each row's, in float32, to a target with `on_all` on every class and `extra` on the label."""
    return _forward(logits, labels, extra, on_all)[0]


def _backward(extra: float, on_all: float, kept: tuple, upstream: Array) -> tuple[Array, None]:
    logits, labels, log_total = kept
    target = jnp.where(_is_label(logits, labels), extra + on_all, on_all)
    chances = jnp.exp(logits.astype(jnp.float32) - log_total)
    return ((chances - target) * upstream[:, None]).astype(logits.dtype), None


cross_entropy.defvjp(_forward, _backward)
