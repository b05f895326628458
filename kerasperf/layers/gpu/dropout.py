"""Dropout whose mask is a hash of each element's place, and is never stored.

JAX's generator takes about a hundred integer operations for two elements. This takes a dozen for
one, which XLA can repeat within the backward pass's kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

LARGEST = 2**32  # elements, each with a number of its own


def key_of(seed: jax.Array) -> jax.Array:
    """Two unrelated words from a Keras seed, whose second word only counts."""
    return jax.random.bits(jax.random.wrap_key_data(seed, impl="threefry2x32"), (2,), jnp.uint32)


def keeps(places: jax.Array, first: jax.Array, second: jax.Array, rate: float) -> jax.Array:
    """Whether the elements with these uint32 numbers survive, under a key of two words."""
    bits = places ^ first
    for shift, factor, word in ((16, 0x85EBCA6B, second), (13, 0xC2B2AE35, first)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor) + word
    bits = (bits ^ (bits >> 16)) * np.uint32(0x9E3779B1)
    return bits >= np.uint32(min(round(rate * 2**32), 2**32 - 1))


def _dropped(x: jax.Array, key: jax.Array, rate: float) -> jax.Array:
    places = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape)
    return jnp.where(keeps(places, key[0], key[1], rate), x / (1 - rate), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def dropout(x: jax.Array, key: jax.Array, rate: float) -> jax.Array:
    """`key` is from `key_of`."""
    return _dropped(x, key, rate)


def _backward(rate: float, key: jax.Array, upstream: jax.Array) -> tuple[jax.Array, None]:
    # Or XLA would find that the forward pass has this mask, and keep it.
    return _dropped(upstream, jax.lax.optimization_barrier(key), rate), None


dropout.defvjp(lambda x, key, rate: (_dropped(x, key, rate), key), _backward)
