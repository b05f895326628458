"""Sizes of memory: what this process holds, what it may hold, and what a user allows it."""

import numbers
import re
import resource
import sys
from pathlib import Path
from typing import Literal, TypeAlias

import psutil

from kerasperf.runtime import cgroups
from kerasperf.runtime.errors import InputError

Budget: TypeAlias = int | Literal["auto"] | None
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)
_SMALLEST_BUDGET = 2**10  # below it, the unit has surely been forgotten


def parse_budget(given: object) -> Budget:
    """Takes bytes, a size such as "2GiB" or "1.5 GB", "auto", or None."""
    if given is None or (isinstance(given, str) and given.lower() in ("auto", "none")):
        return "auto" if str(given).lower() == "auto" else None
    size = float(given) if isinstance(given, numbers.Real) else 0
    if isinstance(given, str) and (found := _SIZE.fullmatch(given)):
        power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
        size = float(found[1]) * (1000 if found[3] == "" else 1024) ** power
    if not _SMALLEST_BUDGET <= size < 2**63:
        raise InputError(
            '`memory_budget` must be "auto", None, a size with its unit such as "2GiB", or a '
            f"number of bytes. Received: {given!r}."
        )
    return int(size)


def describe_bytes(count: float) -> str:
    power = next((power for power in (3, 2, 1) if count >= 999.5 * 1024 ** (power - 1)), 0)
    return f"{count / 1024**power:.3g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


def host_limit(workers: int, root: Path = Path("/")) -> int:
    """The most that this process may hold, when so many workers share the host or its container."""
    names = ("memory.max", "memory.limit_in_bytes")
    texts = [cgroups.read(f / name) for f in cgroups.folders("memory", root) for name in names]
    limits = [int(text) for text in texts if text.strip().isdecimal()]
    limit, process = min([psutil.virtual_memory().total, *limits]) // workers, psutil.Process()
    found = process.memory_info()
    mapped = {resource.RLIMIT_AS: found.vms, resource.RLIMIT_DATA: getattr(found, "data", 0)}
    for kind, used in mapped.items():
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limit = min(limit, found.rss + most - used)
    return limit


def host_bytes(*, with_files: bool = True) -> int:
    """The resident size. The system drops the pages of mapped files when memory is short."""
    found = psutil.Process().memory_info()
    return found.rss - (0 if with_files else getattr(found, "shared", 0))


def peak_host_bytes() -> int:
    """The peak resident size."""
    # On Linux, getrusage starts from the size of the parent that forked this process.
    status = Path("/proc/self/status")
    found = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes()) if status.exists() else None
    if found:
        return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
