"""What runs over JAX's mesh in an exchange. Each function sees one worker's arrays.

The `header` is the sum over the workers of their weights and then, for compression, of each
tensor's largest magnitude. `index` is a tensor's place in it, or None without compression.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from kerasperf.backend.interface.tensors import Rows
from kerasperf.distribute.engines.jax.mesh import AXIS, sum_of_own_row, sum_over_workers
from kerasperf.distribute.exchange.exchange import BOOST_LOG2_RANGE, LARGEST_SUM_LOG2


def sum_header(header: jax.Array, _: object) -> jax.Array:
    return jax.lax.psum(header, AXIS)


def sum_dense(
    indices: Sequence[int | None], header: jax.Array, tensors: list[jax.Array]
) -> list[jax.Array]:
    wires = [_Wire(header, i, tensor.dtype) for i, tensor in zip(indices, tensors, strict=True)]
    sums = sum_over_workers([w.encode(t) for w, t in zip(wires, tensors, strict=True)])
    return [wire.decode(total) for wire, total in zip(wires, sums, strict=True)]


def sum_scattered(matrices: list[jax.Array], _: object) -> list[jax.Array]:
    return list(map(sum_of_own_row, matrices))


def sum_rows(
    index: int | None, capacity: int, header: jax.Array, table: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sums a matrix by gathering `capacity` rows of each worker, which hold its non-zero ones.

    If they do not, the sum has NaN in it, so that no update is made from a part of the gradient.

    Returns:
        The sum, and whether this worker's rows were too many though they were all finite.
    """
    wire = _Wire(header, index, table.dtype)
    magnitudes = jnp.sum(jnp.abs(table), axis=1)
    touched = magnitudes != 0  # NaN is not zero
    (rows,) = jnp.nonzero(touched, size=capacity, fill_value=len(table))
    too_many = jnp.sum(touched) > capacity
    values = jnp.where(too_many, jnp.nan, table.at[rows].get(mode="fill", fill_value=0))
    rows, values = jax.lax.all_gather((rows.astype(jnp.int32), wire.encode(values)), AXIS)
    total = _added(jnp.zeros_like(table), rows, values, wire)
    return total, (too_many & jnp.all(jnp.isfinite(magnitudes))).reshape(1)


def join_rows(index: int | None, header_and_own: tuple[jax.Array, Rows], _: object) -> Rows:
    """Sums the rows of all workers, each of which has as many. The rest are zeros, at row 0."""
    header, own = header_and_own
    wire = _Wire(header, index, own.values.dtype)
    indices, values = jax.lax.all_gather((own.indices, wire.encode(own.values)), AXIS)
    distinct, places = jnp.unique(indices, return_inverse=True, size=indices.size, fill_value=0)
    zeros = jnp.zeros((indices.size, values.shape[2]), own.values.dtype)
    return Rows(distinct, _added(zeros, places.reshape(indices.shape), values, wire))


def _added(start: jax.Array, places: jax.Array, values: jax.Array, wire: "_Wire") -> jax.Array:
    # One worker's rows at a time: a GPU adds repeated indices in no fixed order, and the workers
    # would then round differently.
    def add(total: jax.Array, part: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total.at[part[0]].add(wire.decode(part[1]), mode="drop"), None

    return jax.lax.scan(add, start, (places, values))[0]


class _Wire:
    """The form in which a tensor travels: as it is, or lifted to the top of float16's range.

    Its bound is the sum of the workers' largest magnitudes, so no partial sum can overflow, and
    small gradients do not flush to zero. An infinity or NaN in a gradient survives as itself.
    """

    def __init__(self, header: jax.Array, index: int | None, dtype: jnp.dtype) -> None:
        self._dtype, self._exponent = dtype, None
        if index is not None:
            bound = header[index]
            exponent = jnp.where(jnp.isfinite(bound), LARGEST_SUM_LOG2 - jnp.frexp(bound)[1], 0)
            self._exponent = jnp.clip(exponent, *BOOST_LOG2_RANGE).astype(jnp.int32)

    def encode(self, tensor: jax.Array) -> jax.Array:
        if self._exponent is None:
            return tensor
        return (tensor * _power_of_two(self._exponent)).astype(jnp.float16)

    def decode(self, total: jax.Array) -> jax.Array:
        if self._exponent is None:
            return total
        return total.astype(self._dtype) * _power_of_two(-self._exponent)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Built from its bits, since `exp2` is not exact, nor the same on all devices."""
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
