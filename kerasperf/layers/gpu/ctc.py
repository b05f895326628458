"""CTC's recursion over time in one Pallas kernel. As a loop, each frame launches several."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas
from jax.experimental.pallas import triton

Ref = Any
MOST_STATES = 4096  # a program holds one row's in its registers
_BEFORE = 32  # impossible states ahead of the first. Two are read, and more keep rows aligned.


def forward(emitted: Array, skip: Array, start: Array, never: float) -> Array:
    """As the loop in `models.ctc`. `emitted` is (time, rows, states); the others have no time."""
    time, rows, count = emitted.shape
    width = max(_BEFORE, pallas.next_power_of_2(count))
    emitted = jnp.pad(emitted, ((0, 0), (0, 0), (0, width - count)))
    skip, start = (jnp.pad(t, ((0, 0), (0, width - count))) for t in (skip, start))
    is_simulated = jax.default_backend() != "gpu"
    paths = pallas.pallas_call(
        functools.partial(_kernel, never, is_simulated),
        out_shape=jax.ShapeDtypeStruct((time + 1, rows, _BEFORE + width), jnp.float32),
        grid=(rows,),
        compiler_params=triton.CompilerParams(num_warps=min(16, width // 32), num_stages=1),
        interpret=is_simulated,
    )(emitted, skip, start)
    return paths[1:, :, _BEFORE : _BEFORE + count]


def _kernel(
    never: float, is_simulated: bool, emitted: Ref, skip: Ref, start: Ref, paths: Ref
) -> None:
    row, width = pallas.program_id(0), skip.shape[1]
    skips = skip[row, :]

    def store(frame: Array | int, values: Array) -> None:
        paths[frame, row, pallas.ds(0, _BEFORE)] = jnp.full(_BEFORE, never, jnp.float32)
        paths[frame, row, pallas.ds(_BEFORE, width)] = values
        if not is_simulated:  # each thread then reads what its neighbours wrote
            triton.debug_barrier()

    def step(frame: Array, same: Array) -> Array:
        now = emitted[frame, row, :]
        one_back = paths[frame, row, pallas.ds(_BEFORE - 1, width)]
        two_back = paths[frame, row, pallas.ds(_BEFORE - 2, width)] + skips
        top = jnp.maximum(same, jnp.maximum(one_back, two_back))
        total = jnp.exp(same - top) + jnp.exp(one_back - top) + jnp.exp(two_back - top)
        after = top + jnp.log(total) + now
        store(frame + 1, after)
        return after

    store(0, start[row, :])
    jax.lax.fori_loop(0, emitted.shape[0], step, start[row, :])
