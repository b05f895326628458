"""How many cores this process may really use: its affinity, capped by any cgroup quota."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def affinity(pid: int = 0) -> set[int]:
    """The CPUs that process `pid` (0: this one) may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def cgroup_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota, in cores, on this process's cgroups and their ancestors."""
    quotas = [_quota_in(folder) for folder in _cgroup_folders(root)]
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


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Each folder that can limit this process: its CPU cgroups, up to their mount points."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if len(mount.split()) < 5 or len(system.split()) < 2:
            continue
        kind, *_, options = system.split()
        if kind not in groups or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        mounted, mount_point = map(_unescaped, mount.split()[3:5])
        group = groups[kind]
        # A container sees its own cgroup mounted as the root, under the host's path or none.
        is_below = group.is_relative_to(mounted) and ".." not in group.parts
        inside = group.relative_to(mounted) if is_below else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield root / mount_point.lstrip("/") / folder


def _unescaped(path: str) -> str:
    """The kernel writes a space in a mount's path as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _quota_in(folder: Path) -> float | None:
    version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
    try:
        quota, period = map(int, _read(folder / "cpu.max").split() or version_1)
    except ValueError:  # "max", or no such files
        return None
    return quota / period if quota > 0 and period > 0 else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
