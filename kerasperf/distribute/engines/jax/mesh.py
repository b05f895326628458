"""Runs programs over a mesh that has one device of every worker."""

import collections
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kerasperf.distribute.engines.jax.calls import OpenCalls
from kerasperf.distribute.engines.jax.runtime import own_part

AXIS = "workers"
Tree = Any  # arrays with at least one axis, in any nest of lists and tuples
Program = Callable[..., tuple[jax.Array, Tree]]
Signature = tuple[str, list[tuple[np.dtype, tuple[int, ...]]]]

# On a CPU, JAX runs a program of under 1,000 operations on the calling thread, which would then
# wait for the other workers. Adding to a token of this length takes more.
_TOKEN_LENGTH = 1024
_WORTH_COPIES = range(2**16, 2**25 + 1)  # the slices need room for two more of the array


def sum_over_workers(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """`psum`, for use in a program.

    On CPUs each worker sums one slice for all, which moves the same bytes. For a bucket of
    gradients that takes half of Gloo's time. Gloo's own float16 sum also drops an addend when the
    sum equals the other one's bits, read as a whole number.
    """
    on_gloo = jax.default_backend() == "cpu"
    return [
        _sum_by_slices(array) if on_gloo and _needs_slices(array) else jax.lax.psum(array, AXIS)
        for array in arrays
    ]


def sum_of_own_row(matrix: jax.Array) -> jax.Array:
    """A reduce-scatter of one row for each worker, for use in a program."""
    if jax.default_backend() == "cpu":
        return jax.lax.all_to_all(matrix, AXIS, 0, 0).sum(0)
    return jax.lax.psum_scatter(matrix, AXIS)


def _needs_slices(array: jax.Array) -> bool:
    if array.dtype == jnp.float16:
        return array.size > 0
    return array.dtype == jnp.float32 and array.size in _WORTH_COPIES


def _sum_by_slices(array: jax.Array) -> jax.Array:
    workers = jax.lax.axis_size(AXIS)
    slices = jnp.pad(array.reshape(-1), (0, -array.size % workers)).reshape(workers, -1)
    own = jax.lax.all_to_all(slices, AXIS, 0, 0).sum(0, jnp.float32).astype(array.dtype)
    return jax.lax.all_gather(own, AXIS, tiled=True)[: array.size].reshape(array.shape)


class Dispatched(NamedTuple):
    """A program's results on this worker, and a token that is ready when they are."""

    results: Tree
    token: jax.Array


class WorkerMesh:
    """Workers match programs by their order, so each takes a token from the one before.

    Attributes:
        unchecked: What has been dispatched, until somebody compares it among the workers.
    """

    def __init__(self, devices: Sequence[jax.Device], calls: OpenCalls) -> None:
        self._size, self._calls = len(devices), calls
        self._mesh = jax.sharding.Mesh(np.array(devices), (AXIS,))
        self._by_worker = jax.sharding.PartitionSpec(AXIS)
        self._sharding = jax.sharding.NamedSharding(self._mesh, self._by_worker)
        self._token = self._as_shard(jnp.zeros(_TOKEN_LENGTH, jnp.float32))
        self._dispatching = threading.Lock()
        self.unchecked: collections.deque[Signature] = collections.deque()

    def program(self, body: Callable[[Tree, Tree], Tree]) -> Program:
        """`body(kept, given)` sees one worker's arrays, and may use collectives over `AXIS`."""

        def collective(token: jax.Array, kept: Tree, given: Tree) -> tuple[jax.Array, Tree]:
            return token + 1, body(kept, given)

        # Nothing is declared replicated: XLA may turn a sum of such values into a product.
        specs = {"in_specs": self._by_worker, "out_specs": self._by_worker}
        mapped = jax.shard_map(collective, mesh=self._mesh, check_vma=False, **specs)
        return jax.jit(mapped, donate_argnums=2)

    def run(self, name: str, program: Program, kept: Tree, given: Tree = ()) -> Dispatched:
        """Dispatches `program`. It takes over the buffers of `given`; `kept` may not be empty."""
        shapes = [(array.dtype, array.shape) for array in jax.tree.leaves((kept, given))]
        own = min(jax.tree.leaves(kept), key=lambda array: array.size)
        arguments = jax.tree.map(self._as_shard, (kept, given))
        with self._dispatching, self._calls.on_device(name, own) as call:
            self._token, results = program(self._token, *arguments)
            call.token = token = self._token.addressable_data(0)
            self.unchecked.append((name, shapes))
        return Dispatched(jax.tree.map(own_part, results), token)

    def _as_shard(self, array: jax.Array) -> jax.Array:
        shape = (self._size * array.shape[0], *array.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._sharding, [array])
