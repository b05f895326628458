"""Picks a fused kernel for attention, among those that are being tried."""

import jax
import jax.numpy as jnp
import keras
from jax import Array

from kerasperf.layers import routes
from kerasperf.layers.gpu import dropout, pallas_attention

_CUDNN_DEEPEST, _CUDNN_MULTIPLE, _AMPERE = 128, 8, 8.0
_CUDNN_HIDDEN = -3e4  # cuDNN takes the bias in 16 bits, and all keys of a row may be hidden


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    rate: float,
    seed: keras.random.SeedGenerator | None,
) -> Array | None:
    """softmax(queries · keys / √depth + bias) · values, or None if no kernel takes these.

    Args:
        queries: (batch, length, heads, depth), as are the other two and the result.
        keys: With their own length.
        values: With the length of `keys`.
        bias: A mask, which gets no gradient. It broadcasts to (batch, heads, queries, keys).
        rate: The share of the weights to drop.
        seed: Is needed if there is any.
    """
    is_known = routes.is_dense(queries) and routes.is_dense(keys)
    if not (is_known and _has_tensor_cores()) or queries.dtype not in (jnp.float16, jnp.bfloat16):
        return None
    if routes.tries("cudnn_attention") and not rate and _suits_cudnn(queries, keys, values):
        if bias is not None:
            bias = jnp.maximum(bias, _CUDNN_HIDDEN).astype(queries.dtype)
            bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
            bias = jnp.broadcast_to(bias, (*bias.shape[:2], queries.shape[1], keys.shape[1]))
        if jax.default_backend() == "gpu":
            return jax.nn.dot_product_attention(queries, keys, values, bias, implementation="cudnn")
        wide = queries.astype(float), keys.astype(float), values.astype(float)
        return jax.nn.dot_product_attention(*wide, bias).astype(queries.dtype)
    if routes.tries("pallas_attention") and pallas_attention.takes(queries, keys, values):
        key = dropout.key_of(seed.next()) if rate and seed else jnp.zeros(2, jnp.uint32)
        return pallas_attention.attend(queries, keys, values, bias, key, rate)
    return None


def _has_tensor_cores() -> bool:
    """Of the kind that both kernels need. A CPU runs stand-ins for them."""
    return float(getattr(jax.local_devices()[0], "compute_capability", _AMPERE)) >= _AMPERE


def _suits_cudnn(queries: Array, keys: Array, values: Array) -> bool:
    depth = queries.shape[-1]
    has_even_lengths = queries.shape[1] % 2 == keys.shape[1] % 2 == 0
    is_aligned = depth % _CUDNN_MULTIPLE == 0 and depth <= _CUDNN_DEEPEST
    return has_even_lengths and is_aligned and values.shape[-1] == depth
