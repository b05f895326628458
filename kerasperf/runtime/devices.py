"""Finds this worker's device, and knows what arithmetic it has."""

import dataclasses
import functools
import platform
import re
from pathlib import Path
from typing import Any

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
    """Whether this host could have an NVIDIA GPU, told without loading TensorFlow."""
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


def current_device() -> Device:
    """The device that Keras's backend places ops on, with or without `kp.init`."""
    import keras

    if keras.config.backend() == "jax":
        return _describe_jax_device()
    if keras.config.backend() != "tensorflow":
        return describe_cpu()
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    return _describe_gpu(gpus[0]) if gpus else describe_cpu()


def claim_device(local_rank: int, local_size: int) -> Device:
    """Gives this worker one GPU, with memory growth, or the CPU where there is no GPU.

    Raises:
        JobError: The host has several GPUs, but fewer than workers.
        RuntimeError: TensorFlow has initialised its devices already.
    """
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return describe_cpu()
    # A single visible GPU is this worker's own: Slurm and our launcher hide the others.
    if 1 < len(gpus) < local_size:
        raise JobError(
            f"{local_size} workers run on this host, which has {len(gpus)} GPUs. Each worker "
            f"needs its own: start at most {len(gpus)} a host."
        )
    gpu = gpus[local_rank % len(gpus)]
    tf.config.set_visible_devices(gpu, "GPU")
    if not tf.config.get_logical_device_configuration(gpu):  # else the user set a memory limit
        tf.config.experimental.set_memory_growth(gpu, True)
    return _describe_gpu(gpu)


def _describe_gpu(gpu: Any) -> Device:
    import tensorflow as tf

    details = tf.config.experimental.get_device_details(gpu)
    fast = _fast_dtypes(details.get("compute_capability"))
    return Device("GPU", details.get("device_name", gpu.name), fast, int(gpu.name.split(":")[-1]))


def _describe_jax_device() -> Device:
    import jax

    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return describe_cpu()
    version = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    fast = _fast_dtypes(version and tuple(map(int, version.groups())))
    return Device("GPU", device.device_kind, fast, device.id)


def _fast_dtypes(capability: Any) -> tuple[str, ...]:
    """Only NVIDIA's GPUs have a compute capability. Others are assumed able."""
    return tuple(
        dtype
        for dtype, first in _COMPUTE_CAPABILITY.items()
        if capability is None or tuple(capability) >= first
    )
