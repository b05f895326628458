"""Tells whether this host's GPUs still answer."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence

_ANSWER_SECONDS = 20.0
_GPU = re.compile(r"^GPU (\d+): (.*) \(UUID: ([^)\s]+)\)", re.M)


def lasting_names(names: Sequence[str]) -> list[str]:
    """UUIDs in the place of numbers, which move up when a GPU before them is lost."""
    found = _GPU.findall(_listing())
    # CUDA numbers unlike cards from the fastest, and nvidia-smi by their place on the bus.
    is_one_order = len({kind for _, kind, _ in found}) == 1
    if is_one_order or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        uuids = {number: uuid for number, _, uuid in found}
        return [uuids.get(name, name) for name in names]
    return list(names)


def lost(names: Sequence[str]) -> set[str]:
    """Those that nvidia-smi no longer lists. None, if it is missing or hangs."""
    if not any(names) or not (listing := _listing()):
        return set()
    numbers = {number for number, _, _ in _GPU.findall(listing)}
    return {
        name
        for name in filter(None, names)
        if (name not in numbers if name.isdecimal() else f"UUID: {name}" not in listing)
    }


def _listing() -> str:
    """A broken driver can hold nvidia-smi so that no signal ends it, so it is not waited for."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(["nvidia-smi", "-L"], stdout=output, stderr=output)
        except OSError:
            return ""
        try:
            process.wait(_ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            return ""
        output.seek(0)
        return output.read()
