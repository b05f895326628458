"""This host's devices and the arithmetic that they have, told without loading a backend."""

import dataclasses
import functools
import os
import platform
import re
import socket
import subprocess
from pathlib import Path

from kerasperf.runtime.errors import JobError

# CPU flags (x86, Arm) and the first NVIDIA compute capability that bring each type's units.
_CPU_FLAGS = {
    "float16": {"avx512_fp16", "amx_fp16"},
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
}
_COMPUTE_CAPABILITY = {"float16": (7, 0), "bfloat16": (8, 0)}
_CPUINFO = Path("/proc/cpuinfo")


@dataclasses.dataclass(frozen=True)
class Device:
    """The device that a worker computes on.

    Attributes:
        kind: "CPU" or "GPU".
        name: The maker's name for it.
        fast_dtypes: Those of "float16" and "bfloat16" that it has arithmetic units for.
        index: Which of the host's GPUs it is.
    """

    kind: str
    name: str
    fast_dtypes: tuple[str, ...]
    index: int | None = None

    @property
    def is_gpu(self) -> bool:
        return self.kind == "GPU"


def has_nvidia_driver() -> bool:
    """Whether this host could have an NVIDIA GPU."""
    return Path("/proc/driver/nvidia").exists() or Path("/dev/dxg").exists()  # the second is WSL's


def describe_cpu(cpuinfo: Path = _CPUINFO) -> Device:
    """Describes this host's CPU."""
    name, flags = _read_cpu(cpuinfo)
    fast = tuple(dtype for dtype, needed in _CPU_FLAGS.items() if flags & needed)
    return Device("CPU", name, fast)


def has_avx512(cpuinfo: Path = _CPUINFO) -> bool:
    return "avx512f" in _read_cpu(cpuinfo)[1]


@functools.cache
def _read_cpu(cpuinfo: Path) -> tuple[str, set[str]]:
    """Its name and its flags."""
    fields = {}
    if cpuinfo.exists():
        for line in cpuinfo.read_text().split("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    flags = set(fields.get("flags", fields.get("Features", "")).split())
    return fields.get("model name") or platform.machine(), flags


def describe_gpu(name: str, capability: tuple[int, int] | None, index: int | None) -> Device:
    """Only NVIDIA's GPUs have a compute capability. Others are assumed to have all units."""
    fast = tuple(
        dtype
        for dtype, first in _COMPUTE_CAPABILITY.items()
        if capability is None or tuple(capability) >= first
    )
    return Device("GPU", name, fast, index)


def own_gpu(local_rank: int, local_size: int, gpus: int) -> int:
    """Which of the `gpus` that a worker sees is its own.

    A launcher may show each worker its own one or few, so few need not be too few. The workers
    therefore also compare their `gpu_identity`.
    """
    if 1 < gpus < local_size and not _slurm_binds_gpus():
        raise JobError(
            f"{local_size} workers run on this host, which has {gpus} GPUs. Each worker "
            f"needs its own: start at most {gpus} a host."
        )
    return local_rank % gpus


def gpu_identity(index: int | None) -> str | None:
    """What tells the visible GPU of that number from any other in a job, if that can be known."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    if index is None:
        return None
    name = (names[index] if index < len(names) else "") or str(index)
    if not name.isdecimal():
        return name
    lines = _listed_gpus()
    if int(name) < len(lines) and (found := re.search(r"UUID: ([^)\s]+)", lines[int(name)])):
        return found[1]
    # Slurm may hide the others so well that each task calls its own GPU 0.
    return None if _slurm_binds_gpus() else f"{socket.gethostname()} {name}"


def gpu_memory(index: int | None) -> int | None:
    """The bytes of the visible GPU of that number, if nvidia-smi tells."""
    name = (gpu_identity(index) or str(index)).split()[-1]
    found = _ask_nvidia(f"--id={name}", "--query-gpu=memory.total", "--format=csv,noheader,nounits")
    return int(found) * 2**20 if found.strip().isdecimal() else None


def _slurm_binds_gpus() -> bool:
    names = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")
    settings = (f"{name} {os.environ[name]}".lower() for name in names if os.environ.get(name))
    return any("gpu" in setting and not setting.endswith("none") for setting in settings)


def may_have_gpu() -> bool:
    return has_nvidia_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if not has_nvidia_driver():
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
        valid = [name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names]
        return names[: [*valid, False].index(False)]  # CUDA stops at the first that is not
    # With no nvidia-smi there are none, and kp.init picks each worker's GPU by its rank.
    return [str(i) for i in range(len(_listed_gpus()))]


def _listed_gpus() -> list[str]:
    """nvidia-smi's line for each GPU."""
    return [line for line in _ask_nvidia("-L").splitlines() if line.startswith("GPU ")]


def _ask_nvidia(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True).stdout
    except OSError:
        return ""
