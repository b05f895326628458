"""How many cores this process may really use: its affinity, capped by any cgroup quota."""

import contextlib
import math
import os
from pathlib import Path

from kerasperf.runtime import cgroups


def affinity(pid: int = 0) -> set[int]:
    """The CPUs that process `pid` (0: this one) may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def cgroup_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota, in cores, on this process's cgroups and their ancestors."""
    quotas = [_quota_in(folder) for folder in cgroups.folders("cpu", root)]
    return min((quota for quota in quotas if quota), default=None)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process can keep busy."""
    return _capped(len(affinity()), root)


def cores_per_worker(workers: int, *, maybe_pinned: bool = False, root: Path = Path("/")) -> int:
    """One worker's share of the cores when `workers` run on this host.

    MPI and Slurm may have pinned each worker to its share already. With `maybe_pinned`, the
    pool to divide is therefore that of the launcher, this process's parent.
    """
    own = pool = affinity()
    if maybe_pinned:
        with contextlib.suppress(OSError):
            pool = own | affinity(os.getppid())
    return max(1, min(len(own), _capped(len(pool), root) // workers))


def _capped(cores: int, root: Path) -> int:
    quota = cgroup_quota(root)
    # Rounded down: one thread more than the quota pays for gets all of them throttled.
    return cores if quota is None else max(1, min(cores, math.floor(quota)))


def _quota_in(folder: Path) -> float | None:
    version_1 = [
        cgroups.read(folder / "cpu.cfs_quota_us"),
        cgroups.read(folder / "cpu.cfs_period_us"),
    ]
    try:
        quota, period = map(int, cgroups.read(folder / "cpu.max").split() or version_1)
    except ValueError:  # "max", or no such files
        return None
    return quota / period if quota > 0 and period > 0 else None
