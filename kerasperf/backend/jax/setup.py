"""Sets JAX up. Asking JAX for a device starts it, so nothing before `start` does."""

import dataclasses
import functools
import importlib.util
import os
import re

from kerasperf.backend import choice
from kerasperf.backend.jax.compilation_cache import keep_compiled as keep_compiled
from kerasperf.runtime import devices, gpu_paths, noise, settings
from kerasperf.runtime.cores import affinity
from kerasperf.runtime.devices import Device
from kerasperf.runtime.notices import notice
from kerasperf.runtime.threads import ThreadPlan, plan_threads, size_from_variable

NEEDS_XLA = True
_POOL_SIZE = "PJRT_NPROC"  # XLA reads it as it starts
_VISIBLE_GPUS = "jax_cuda_visible_devices"
_users_pool_size: dict[str, str | None] = {}  # kept here while the variable holds ours


def threads_from_environment() -> dict[str, int | None]:
    _restore_pool_size()
    return {"intra_op": size_from_variable(_POOL_SIZE)}


def choose_onednn(wanted: bool | None, too_late: list[str]) -> bool | None:
    if wanted:
        notice("`onednn` is a setting of TensorFlow's. It does nothing on JAX.")
    return False


def choose_gpu_paths(wanted: tuple[str, ...], *, are_named: bool) -> tuple[str, ...]:
    """JAX has deprecated Pallas's Triton backend. Once it is gone, the defaults do without."""
    if are_named or not wanted or importlib.util.find_spec("jax.experimental.pallas.triton"):
        return wanted
    return tuple(name for name in wanted if name not in gpu_paths.IN_TRITON)


def claim_device(local_rank: int, local_size: int, too_late: list[str]) -> Device:
    import jax

    if has_started():
        if local_size > 1 and current_device().is_gpu and jax.local_device_count() > 1:
            too_late.append("one GPU a worker")
        return current_device()
    if not choice.jax_may_have_gpu():
        return devices.describe_cpu()
    if jax.config.read(_VISIBLE_GPUS) == "all":  # else the user has chosen
        index = devices.own_gpu(local_rank, local_size, len(devices.visible_gpus()) or local_size)
        jax.config.update(_VISIBLE_GPUS, str(index))
    chosen = jax.config.read(_VISIBLE_GPUS)
    return devices.describe_gpu("NVIDIA", None, int(chosen) if chosen.isdecimal() else None)


def size_pools(
    cores: int, device: Device, given: dict[str, int | None], too_late: list[str]
) -> ThreadPlan:
    """XLA has one pool. Beside a GPU it does little but compile, so it keeps all the cores."""
    for pool in ("inter_op", "gpu"):
        if given.get(pool):
            notice(f"`{pool}_threads` is a setting of TensorFlow's. It does nothing on JAX.")
    data = plan_threads(cores, on_gpu=device.is_gpu, **given).data
    plan = ThreadPlan(intra_op=given.get("intra_op") or cores, inter_op=0, data=data, gpu=0)
    if not has_started():
        _users_pool_size.setdefault(_POOL_SIZE, os.environ.get(_POOL_SIZE))
        os.environ[_POOL_SIZE] = str(plan.intra_op)
        return plan
    earlier = settings.current()
    fixed = earlier.threads.intra_op if earlier else size_from_variable(_POOL_SIZE)
    fixed = fixed or len(affinity())
    if fixed != plan.intra_op:
        too_late.append("XLA's thread pool")
    return dataclasses.replace(plan, intra_op=fixed)


def start() -> Device:
    device = current_device()
    _restore_pool_size()  # so that child processes decide for themselves
    if device.is_gpu and choice.is_installed("tensorflow"):
        load_tensorflow()  # before the user's own tf.data pipeline can claim the GPU
    return device


def has_started() -> bool:
    """Whether JAX's devices and threads are fixed. JAX has no public way to ask."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def current_device() -> Device:
    import jax

    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return devices.describe_cpu()
    found = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    capability = (int(found[1]), int(found[2])) if found else None
    return devices.describe_gpu(device.device_kind, capability, device.local_hardware_id)


def prefers_xla(device: Device) -> bool:
    return True


def gpu_count() -> int:
    """JAX itself lists only this worker's."""
    return max(1, len(devices.visible_gpus())) if current_device().is_gpu else 0


def peak_gpu_bytes() -> int | None:
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def is_out_of_memory(error: Exception) -> bool:
    """XLA's status comes as one of several classes of error."""
    return "RESOURCE_EXHAUSTED" in str(error)


def hide_fallback_line(dtype: str) -> None:
    """JAX prints none."""


@functools.cache
def load_tensorflow() -> None:
    chosen = settings.current()
    with noise.routine_lines_hidden(verbose=chosen is None or chosen.verbose):
        import tensorflow as tf

        try:
            tf.config.set_visible_devices([], "GPU")
        except RuntimeError:
            notice("TensorFlow has claimed the GPU beside JAX. Call kp.init() before using it.")


def version() -> str:
    import jax

    return jax.__version__


def _restore_pool_size() -> None:
    if _POOL_SIZE in _users_pool_size:
        os.environ.pop(_POOL_SIZE, None)
        if (own := _users_pool_size.pop(_POOL_SIZE)) is not None:
            os.environ[_POOL_SIZE] = own
