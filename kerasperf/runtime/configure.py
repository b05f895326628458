"""Starts TensorFlow with the settings that suit this worker's device and cores."""

import contextlib
import dataclasses
import gc
import importlib
import os
import sys

from kerasperf.runtime import cores, devices, noise
from kerasperf.runtime.allocator import tune_allocator
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.settings import Settings
from kerasperf.runtime.threads import ThreadPlan, plan_threads

_THREAD_VARIABLES = {
    "intra_op": "TF_NUM_INTRAOP_THREADS",
    "inter_op": "TF_NUM_INTEROP_THREADS",
    "gpu": "TF_GPU_THREAD_COUNT",
}
_RECORDED_PREFIXES = ("TF_", "XLA_", "ONEDNN_", "OMP_", "MALLOC_", "NCCL_", "CUDA_VISIBLE")
_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "KEY", "CONFIG")


def configure(
    precision: str,
    *,
    local_rank: int,
    local_size: int,
    maybe_pinned: bool,
    threads: dict[str, int | None],
    onednn: bool | None,
    allocator: bool,
    verbose: bool,
) -> Settings:
    """Applies the runtime settings without initialising TensorFlow's devices.

    An explicit argument wins over an environment variable, which wins over our default.
    """
    worker_cores = cores.cores_per_worker(local_size, maybe_pinned=maybe_pinned)
    threads = {**_threads_from_environment(), **{k: v for k, v in threads.items() if v is not None}}
    plan_threads(worker_cores, on_gpu=False, **threads)  # refuses bad sizes before the slow import
    too_late: list[str] = []

    # TensorFlow reads this as it loads, and only that import tells which backend Keras uses.
    onednn = _choose_onednn(onednn, too_late)
    # Before the import, which starts threads: each would get an arena of its own.
    tuned = tune_allocator(worker_cores) if allocator and not _may_have_gpu() else {}
    hide = not verbose and "TF_CPP_MIN_LOG_LEVEL" not in os.environ
    if hide:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"  # drops INFO and keeps warnings
    with noise.quiet_start() if hide else contextlib.nullcontext():
        _import_keras()
        import keras

        on_tensorflow = keras.config.backend() == "tensorflow"
        device = (
            _claim_device(local_rank, local_size, too_late)
            if on_tensorflow
            else devices.current_device()
        )
    if hide:
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]  # so that child processes decide for themselves
    if allocator and not device.is_gpu and not tuned:
        tuned = tune_allocator(worker_cores)

    if on_tensorflow:
        plan = _apply_threads(worker_cores, device, threads, too_late)
    else:  # these settings are TensorFlow's
        plan, onednn, too_late = ThreadPlan(0, 0, worker_cores, 0), False, []
    keras.config.set_dtype_policy(precision)
    if too_late:
        notice(
            f"kp.init() came too late for: {'; '.join(too_late)}. "
            "Call it before importing keras or tensorflow."
        )
    return Settings(
        precision=precision,
        device=device,
        usable_cores=cores.usable_cores(),
        worker_cores=worker_cores,
        threads=plan,
        onednn=onednn,
        xla=device.is_gpu or keras.config.backend() == "jax",
        allocator=tuned,
        variables=_steering_variables(),
        too_late=tuple(too_late),
        verbose=not hide,
    )


def _import_keras() -> None:
    """The import makes only lasting objects, so the collector need not search them."""
    if "keras" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("keras")
    finally:
        gc.enable()


def _claim_device(local_rank: int, local_size: int, too_late: list[str]) -> devices.Device:
    try:
        return devices.claim_device(local_rank, local_size)
    except RuntimeError as error:
        if "initialized" not in str(error):
            raise
        too_late.append("one GPU a worker, memory growth and private GPU threads")
        return devices.current_device()


def _may_have_gpu() -> bool:
    return devices.has_nvidia_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _threads_from_environment() -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    for pool, variable in _THREAD_VARIABLES.items():
        value = os.environ.get(variable, "").strip()
        if value and not value.isdecimal():
            raise InputError(f"{variable} must be a whole number. Received: {value!r}.")
        found[pool] = int(value or 0) or None  # to TensorFlow, too, 0 means "choose"
    return found


def _choose_onednn(wanted: bool | None, too_late: list[str]) -> bool | None:
    variable = "TF_ENABLE_ONEDNN_OPTS"
    from_user = os.environ[variable].lower() in ("1", "true") if variable in os.environ else None
    if from_user is not None and wanted in (None, from_user):
        return from_user
    if "tensorflow" in sys.modules:  # it reads the variable once, as it loads
        too_late.append("oneDNN")
        return from_user
    enabled = wanted is not False
    os.environ[variable] = str(int(enabled))
    return enabled


def _apply_threads(
    worker_cores: int, device: devices.Device, given: dict[str, int | None], too_late: list[str]
) -> ThreadPlan:
    import tensorflow as tf

    threading = tf.config.threading
    preset = {
        "intra_op": threading.get_intra_op_parallelism_threads(),
        "inter_op": threading.get_inter_op_parallelism_threads(),
    }
    given = {**given, **{pool: n for pool, n in preset.items() if n and not given.get(pool)}}
    plan = plan_threads(worker_cores, on_gpu=device.is_gpu, **given)
    if device.is_gpu:
        os.environ.setdefault("TF_GPU_THREAD_MODE", "gpu_private")
        os.environ["TF_GPU_THREAD_COUNT"] = str(plan.gpu)
    try:
        threading.set_intra_op_parallelism_threads(plan.intra_op)
        threading.set_inter_op_parallelism_threads(plan.inter_op)
    except RuntimeError:
        too_late.append("the intra-op and inter-op thread pools")
        return dataclasses.replace(plan, **preset)  # 0: TensorFlow chose
    return plan


def _steering_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_RECORDED_PREFIXES) and not any(word in name for word in _SECRET_WORDS)
    }
