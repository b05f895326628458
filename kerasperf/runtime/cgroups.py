"""Finds the files in which Linux limits a container or a batch job."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def folders(controller: str, root: Path) -> Iterator[Path]:
    """Each that can limit this process: its cgroups of that controller, up to their mounts."""
    groups = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        if line.count(":") < 2:
            continue
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        if len(mount.split()) < 5 or len(system.split()) < 2:
            continue
        kind, *_, options = system.split()
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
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


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
