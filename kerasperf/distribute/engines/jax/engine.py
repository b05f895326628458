"""JAX's collectives, on Gloo or NCCL, beside a channel for what is on the hosts."""

import functools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kerasperf.distribute.cluster.channel import Channel
from kerasperf.distribute.cluster.placement import Placement
from kerasperf.distribute.engines.engine import DifferentCallsError, JobEngine, Tensor
from kerasperf.distribute.engines.jax import runtime
from kerasperf.distribute.engines.jax.calls import OpenCalls
from kerasperf.distribute.engines.jax.mesh import AXIS, Signature, WorkerMesh, sum_over_workers
from kerasperf.distribute.exchange.exchange import Exchange, Slot
from kerasperf.distribute.exchange.jax.exchange import MeshExchange
from kerasperf.distribute.job import describe_difference, require_one_kind_of_device

_SUMMABLE = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
_DRAIN_SECONDS = 0.01


class JaxEngine(JobEngine):
    """Joins the job with nothing but JAX, one device a worker.

    A call on JAX arrays is only dispatched, and the workers match such calls by their order. Any
    other value travels between the hosts as a NumPy array, whatever the devices are busy with.
    """

    name = "jax"
    scatters = True

    def __init__(self, placement: Placement, timeout: float, *, on_gpu: bool) -> None:
        self.rank, self.size = placement.rank, placement.size
        self.local_rank, self.local_size = placement.local_rank, placement.local_size
        self._calls = OpenCalls()
        # The pulse has links of its own, or it would queue behind a large array.
        self._host, self._pulse = Channel(placement, timeout), Channel(placement, timeout)
        # JAX would wait for ever for a GPU that one rank does not have.
        require_one_kind_of_device(self.gather_objects(on_gpu, "kerasperf devices"))
        runtime.start(placement, self._host.own_address(), timeout)
        device = jax.local_devices()[0]
        found = self.gather_objects([device.platform == "gpu", device.id], "kerasperf devices")
        require_one_kind_of_device([is_gpu for is_gpu, _ in found])
        by_id = {device.id: device for device in jax.devices()}
        self._mesh = WorkerMesh([by_id[number] for _, number in found], self._calls)
        self._sum = self._mesh.program(lambda arrays, _: sum_over_workers(arrays))
        self._stack = self._mesh.program(lambda array, _: jax.lax.all_gather(array, AXIS))
        self._swap = self._mesh.program(lambda matrix, _: jax.lax.all_to_all(matrix, AXIS, 0, 0))
        # The devices connect in their first collective, for which they wait only 30 s.
        with runtime.greeting_hidden():
            jax.block_until_ready(self.allreduce([jnp.zeros(1)], "kerasperf connect"))
        if not on_gpu:  # Gloo now has all its connections. NCCL may make more.
            runtime.leave_coordinator()

    def allreduce(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        arrays = [_as_array(tensor, name) for tensor in tensors]
        for array in arrays:
            if array.dtype.name not in _SUMMABLE:
                raise TypeError(f"allreduce cannot sum {array.dtype.name} ({name!r}).")
        return self._by_place(arrays, name, self._sum_on_device, self._host.add)

    def allgather(self, tensor: Tensor, name: str) -> Tensor:
        array = _as_array(tensor, name)
        if array.ndim == 0:
            raise ValueError(f"allgather needs an axis to join along ({name!r}).")
        if not isinstance(array, jax.Array):
            with self._calls.on_host(name):
                return self._host.join(name, array)
        lengths = tuple(self.poll(name, len(array)))
        padded = _padded_bytes(array, max(lengths))
        stacked = self._mesh.run(name, self._stack, padded).results
        return _joined_rows(stacked, lengths, array.shape[1:], array.dtype)

    def alltoall(self, matrix: Tensor, name: str) -> Tensor:
        return self._mesh.run(name, self._swap, jnp.asarray(_as_array(matrix, name))).results

    def broadcast(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        arrays = [_as_array(tensor, name) for tensor in tensors]
        return self._by_place(arrays, name, self._copy_on_device, self._host.copy_from_first)

    def exchange(
        self,
        name: str,
        slots: Sequence[Slot],
        route: str = "auto",
        compression: str | None = None,
        *,
        in_waves: bool = True,
    ) -> Exchange:
        return MeshExchange(self, self._mesh, name, slots, route, compression)

    def poll(self, question: str, own: int) -> list[int]:
        return self.gather_objects(int(own), question)

    def gather_objects(self, value: Any, name: str) -> list[Any]:
        with self._calls.on_host(name):
            return self._host.gather(name, value)

    def progress(self) -> tuple[int, list[str]]:
        return self._calls.progress()

    def pulse(self, row: Sequence[int]) -> list[list[int]]:
        rows = self._pulse.gather("pulse", [len(self._mesh.unchecked), *map(int, row)])
        if count := min(theirs[0] for theirs in rows):
            self._compare_calls([_describe(self._mesh.unchecked.popleft()) for _ in range(count)])
        return [theirs[1:] for theirs in rows]

    def sum_beside(self, words: np.ndarray) -> np.ndarray:
        return self._pulse.add("words", [words])[0]

    def has_caused(self, error: BaseException) -> bool:
        return self._calls.any_failed()

    def finish_calls(self) -> None:
        while self._calls.any_on_device():
            time.sleep(_DRAIN_SECONDS)

    def part(self) -> None:
        runtime.leave_coordinator()

    def _compare_calls(self, calls: list[str]) -> None:
        """The devices would sum whatever comes next on each, whether it belongs together or not."""
        if len(set(self._pulse.gather("checksum", zlib.crc32(repr(calls).encode())))) > 1:
            for same_turn in zip(*self._pulse.gather("calls", calls), strict=True):
                if difference := describe_difference([{"a call": call} for call in same_turn]):
                    raise DifferentCallsError(f"the ranks differ in {difference}")

    def _by_place(
        self,
        arrays: list[Tensor],
        name: str,
        on_device: Callable[[str, list[jax.Array]], list[jax.Array]],
        on_host: Callable[[str, list[np.ndarray]], list[np.ndarray]],
    ) -> list[Tensor]:
        ours = [array for array in arrays if isinstance(array, jax.Array)]
        others = [array for array in arrays if not isinstance(array, jax.Array)]
        ours = on_device(name, ours) if ours else []
        if others:
            with self._calls.on_host(name):
                others = on_host(name, others)
        return [(ours if isinstance(array, jax.Array) else others).pop(0) for array in arrays]

    def _sum_on_device(self, name: str, arrays: list[jax.Array]) -> list[jax.Array]:
        with_axis = [array if array.ndim else array.reshape(1) for array in arrays]
        sums = self._mesh.run(name, self._sum, with_axis).results
        return [s if a.ndim else s.reshape(()) for s, a in zip(sums, arrays, strict=True)]

    def _copy_on_device(self, name: str, arrays: list[jax.Array]) -> list[jax.Array]:
        # As a sum of rank 0's bytes and zeros, which keeps the bits of every type.
        (total,) = self._sum_on_device(name, [_masked_bytes(arrays, self.rank == 0)])
        return _split_bytes(total, tuple((array.dtype, array.shape) for array in arrays))


def _as_array(tensor: Tensor, name: str) -> Tensor:
    if isinstance(tensor, jax.core.Tracer):
        raise TypeError(
            f"A collective cannot be traced ({name!r}). Call it outside jax.jit, on the results."
        )
    return tensor if isinstance(tensor, jax.Array) else np.asarray(tensor)


def _describe(signature: Signature) -> str:
    name, shapes = signature
    return f"{name} of {', '.join(f'{dtype.name}{list(shape)}' for dtype, shape in shapes)}"


def _to_bytes(array: jax.Array) -> jax.Array:
    flat = array.reshape(-1)
    return flat.astype(jnp.uint8) if array.dtype.kind == "b" else flat.view(jnp.uint8)


def _from_bytes(flat: jax.Array, dtype: np.dtype, shape: tuple[int, ...]) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):  # `view` would compute, and change NaNs
        parts = flat.view(jnp.finfo(dtype).dtype)
        return jax.lax.complex(parts[::2], parts[1::2]).reshape(shape)
    return (flat.astype(bool) if dtype.kind == "b" else flat.view(dtype)).reshape(shape)


@jax.jit
def _masked_bytes(arrays: list[jax.Array], is_sent: bool) -> jax.Array:
    return jnp.where(is_sent, jnp.concatenate([_to_bytes(array) for array in arrays]), 0)


@functools.partial(jax.jit, static_argnums=1)
def _split_bytes(
    flat: jax.Array, kinds: tuple[tuple[np.dtype, tuple[int, ...]], ...]
) -> list[jax.Array]:
    parts = jax.lax.split(flat, [dtype.itemsize * math.prod(shape) for dtype, shape in kinds])
    return [_from_bytes(part, *kind) for part, kind in zip(parts, kinds, strict=True)]


@functools.partial(jax.jit, static_argnums=1)
def _padded_bytes(array: jax.Array, length: int) -> jax.Array:
    missing = (length - len(array)) * array.dtype.itemsize * math.prod(array.shape[1:])
    return jnp.pad(_to_bytes(array), (0, missing))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _joined_rows(
    stacked: jax.Array, lengths: tuple[int, ...], row: tuple[int, ...], dtype: np.dtype
) -> jax.Array:
    row_bytes = dtype.itemsize * math.prod(row)
    parts = [stacked[rank, : length * row_bytes] for rank, length in enumerate(lengths)]
    return _from_bytes(jnp.concatenate(parts), dtype, (sum(lengths), *row))
