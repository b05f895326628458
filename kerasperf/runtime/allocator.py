"""Keeps freed memory in the process, so that a step does not fault its tensors in afresh.

By default glibc maps each large tensor and unmaps it when it is freed, and the kernel zeroes
those pages again on every step.
"""

import ctypes
import gc
import os
import platform

# Name: (mallopt parameter, the environment variable and the glibc tunable that also set it).
_PARAMETERS = {
    "mmap_max": (-4, "MALLOC_MMAP_MAX_", "glibc.malloc.mmap_max"),
    "trim_threshold": (-1, "MALLOC_TRIM_THRESHOLD_", "glibc.malloc.trim_threshold"),
    "arena_max": (-8, "MALLOC_ARENA_MAX", "glibc.malloc.arena_max"),
}
_NEVER = -1  # glibc reads it as the largest size
# One arena reuses memory best, but its lock is shared by every thread that allocates.
_CORES_PER_ARENA = 8


def give_back() -> None:
    """Returns freed memory to the system, so that the resident size is what is in use."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_allocator(cores: int, *, has_pool: bool = False) -> dict[str, int]:
    """Applies the settings that the user has not made, and returns those applied.

    With oneDNN, TensorFlow `has_pool` of its own for large tensors. Sharing an arena then saves
    no memory, and makes a step of many small ops a fifth slower.
    """
    preloaded = os.environ.get("LD_PRELOAD", "")
    if platform.libc_ver()[0] != "glibc" or "malloc" in preloaded:
        return {}
    wanted = {"mmap_max": 0, "trim_threshold": _NEVER}
    if not has_pool:
        wanted["arena_max"] = max(1, cores // _CORES_PER_ARENA)
    mallopt = ctypes.CDLL(None).mallopt
    applied = {}
    for name, (parameter, variable, tunable) in _PARAMETERS.items():
        set_by_user = variable in os.environ or tunable in os.environ.get("GLIBC_TUNABLES", "")
        if name in wanted and not set_by_user and mallopt(parameter, wanted[name]):
            applied[name] = wanted[name]
    return applied
