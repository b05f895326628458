"""Attention over short sequences, with dropout, in one Pallas kernel for each direction.

A program holds one head of one example, so its scores never leave the chip. cuDNN's kernel does
the same for long sequences, but JAX offers it without dropout.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas
from jax.experimental.pallas import triton

from kerasperf.layers.gpu import dropout

Ref = Any

_SMALLEST, _LARGEST = 16, 128  # what Triton multiplies, and what a program's registers hold
_NEVER = -3e38  # below any bias, so that a row whose keys are all hidden ignores the filling


def takes(queries: Array, keys: Array, values: Array) -> bool:
    sizes = [size for tensor in (queries, keys, values) for size in tensor.shape[1::2]]
    scores = queries.shape[0] * queries.shape[2] * _LARGEST**2
    return max(sizes) <= _LARGEST and 0 < scores <= dropout.LARGEST


def attend(
    queries: Array, keys: Array, values: Array, bias: Array | None, key: Array, rate: float
) -> Array:
    """As `layers.gpu.attention.attend`. `key` is from `dropout.key_of`."""
    scale, (_, length, _, _), depth = queries.shape[-1] ** -0.5, queries.shape, values.shape[-1]
    bias = jnp.zeros((1, 1, 1, 1), jnp.float32) if bias is None else bias.astype(jnp.float32)
    bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
    bias = jnp.broadcast_to(bias, (*bias.shape[:2], length, keys.shape[1]))
    filled = [_filled(tensor, (1, 3)) for tensor in (queries, keys, values)]
    bias = _filled(_filled(jax.lax.stop_gradient(bias), (3,), _NEVER), (2,))
    return _attend(*filled, bias, key, scale, rate)[:, :length, :, :depth]


def _filled(tensor: Array, axes: tuple[int, ...], value: float = 0) -> Array:
    """Triton's sizes are powers of two."""
    widths = [
        (0, max(_SMALLEST, pallas.next_power_of_2(size)) - size if axis in axes else 0)
        for axis, size in enumerate(tensor.shape)
    ]
    return jnp.pad(tensor, widths, constant_values=value)


def _product(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    summed = (((axes[0],), (axes[1],)), ((), ()))
    return jax.lax.dot_general(a, b, summed, preferred_element_type=jnp.float32)


def _weights(
    queries: Array, keys: Array, bias: Ref, key: Ref, scale: float, rate: float
) -> tuple[Array, Array | float]:
    """The softmax of the scores, and dropout's factor on it."""
    scores = _product(queries, keys, (1, 1)) * scale + bias[...]
    powers = jnp.exp(scores - jnp.max(scores, axis=1, keepdims=True))
    weights = powers / jnp.sum(powers, axis=1, keepdims=True)
    if not rate:
        return weights, 1.0
    rows, columns = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (0, 1))
    head = pallas.program_id(0) * pallas.num_programs(1) + pallas.program_id(1)
    places = ((head * scores.shape[0] + rows) * scores.shape[1] + columns).astype(jnp.uint32)
    return weights, jnp.where(dropout.keeps(places, key[0], key[1], rate), 1 / (1 - rate), 0.0)


def _forward_kernel(
    scale: float, rate: float, queries: Ref, keys: Ref, values: Ref, bias: Ref, key: Ref, out: Ref
) -> None:
    weights, factor = _weights(queries[...], keys[...], bias, key, scale, rate)
    mixed = _product((weights * factor).astype(values.dtype), values[...], (1, 0))
    out[...] = mixed.astype(out.dtype)


def _backward_kernel(scale: float, rate: float, *refs: Ref) -> None:
    queries, keys, values, upstream = (ref[...] for ref in refs[:4])
    bias, key, to_queries, to_keys, to_values = refs[4:]
    dtype = values.dtype
    weights, factor = _weights(queries, keys, bias, key, scale, rate)
    to_weights = _product(upstream, values, (1, 1)) * factor
    to_scores = weights * (to_weights - jnp.sum(weights * to_weights, axis=1, keepdims=True))
    to_scores = (to_scores * scale).astype(dtype)
    to_queries[...] = _product(to_scores, keys, (1, 0)).astype(dtype)
    to_keys[...] = _product(to_scores.T, queries, (1, 0)).astype(dtype)
    to_values[...] = _product((weights * factor).astype(dtype).T, upstream, (1, 0)).astype(dtype)


def _launch(
    kernel: Callable[..., None], tensors: list[Array], bias: Array, key: Array, like: list[Array]
) -> list[Array]:
    def one_head(tensor: Array) -> pallas.BlockSpec:
        shape = (None, tensor.shape[1], None, tensor.shape[3])
        return pallas.BlockSpec(shape, lambda example, head: (example, 0, head, 0))

    by_example, by_head = (int(size > 1) for size in bias.shape[:2])
    own_bias = pallas.BlockSpec(
        (None, None, *bias.shape[2:]),
        lambda example, head: (example * by_example, head * by_head, 0, 0),
    )

    def call(*operands: Array, interpret: bool) -> list[Array]:
        return pallas.pallas_call(
            kernel,
            out_shape=[jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in like],
            grid=tensors[0].shape[::2],
            in_specs=[*map(one_head, tensors), own_bias, pallas.BlockSpec((2,), lambda *_: (0,))],
            out_specs=list(map(one_head, like)),
            compiler_params=triton.CompilerParams(num_warps=4 if bias.shape[3] <= 64 else 8),
            interpret=interpret,
        )(*operands)

    return call(*tensors, bias, key, interpret=jax.default_backend() != "gpu")


def _forward(
    queries: Array, keys: Array, values: Array, bias: Array, key: Array, scale: float, rate: float
) -> tuple[Array, tuple]:
    like = jnp.zeros((*queries.shape[:3], values.shape[3]), values.dtype)
    kernel = functools.partial(_forward_kernel, scale, rate)
    (mixed,) = _launch(kernel, [queries, keys, values], bias, key, [like])
    return mixed, (queries, keys, values, bias, key)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _attend(
    queries: Array, keys: Array, values: Array, bias: Array, key: Array, scale: float, rate: float
) -> Array:
    return _forward(queries, keys, values, bias, key, scale, rate)[0]


def _backward(scale: float, rate: float, kept: tuple, upstream: Array) -> tuple:
    *tensors, bias, key = kept
    kernel = functools.partial(_backward_kernel, scale, rate)
    return *_launch(kernel, [*tensors, upstream], bias, key, tensors), None, None


_attend.defvjp(_forward, _backward)
