"""Sets TensorFlow up. It reads some settings as it loads, so each function imports it itself."""

import dataclasses
import functools
import importlib
import os
import sys
from typing import TYPE_CHECKING

from kerasperf.runtime import devices, noise, settings
from kerasperf.runtime.devices import Device
from kerasperf.runtime.notices import notice
from kerasperf.runtime.threads import ThreadPlan, plan_threads, size_from_variable

if TYPE_CHECKING:
    import tensorflow as tf

NEEDS_XLA = False
_THREAD_VARIABLES = {
    "intra_op": "TF_NUM_INTRAOP_THREADS",
    "inter_op": "TF_NUM_INTEROP_THREADS",
    "gpu": "TF_GPU_THREAD_COUNT",
}


def threads_from_environment() -> dict[str, int | None]:
    return {pool: size_from_variable(variable) for pool, variable in _THREAD_VARIABLES.items()}


def choose_onednn(wanted: bool | None, too_late: list[str]) -> bool | None:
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


def choose_gpu_paths(wanted: tuple[str, ...], *, are_named: bool) -> tuple[str, ...]:
    if wanted and are_named:
        notice("`gpu_paths` are written for JAX. They do nothing on TensorFlow.")
    return ()


def keep_compiled(is_wanted: bool) -> None:
    return None


def claim_device(local_rank: int, local_size: int, too_late: list[str]) -> Device:
    import tensorflow as tf

    if gpus := tf.config.get_visible_devices("GPU"):
        gpu = gpus[devices.own_gpu(local_rank, local_size, len(gpus))]
        try:
            tf.config.set_visible_devices(gpu, "GPU")
            if not tf.config.get_logical_device_configuration(gpu):  # else the user set a limit
                tf.config.experimental.set_memory_growth(gpu, True)
        except RuntimeError as error:
            if "initialized" not in str(error):
                raise
            too_late.append("one GPU a worker, memory growth and private GPU threads")
    return current_device()


def size_pools(
    cores: int, device: Device, given: dict[str, int | None], too_late: list[str]
) -> ThreadPlan:
    import tensorflow as tf

    threading = tf.config.threading
    preset = {
        "intra_op": threading.get_intra_op_parallelism_threads(),
        "inter_op": threading.get_inter_op_parallelism_threads(),
    }
    given = {**given, **{pool: n for pool, n in preset.items() if n and not given.get(pool)}}
    plan = plan_threads(cores, on_gpu=device.is_gpu, **given)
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


def start() -> Device:
    """TensorFlow starts its devices at its first op, so the user can still configure them."""
    return current_device()


def current_device() -> Device:
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    return _describe_gpu(gpus[0]) if gpus else devices.describe_cpu()


def prefers_xla(device: Device) -> bool:
    """On a CPU, XLA slows convolutions down."""
    return device.is_gpu


def gpu_count() -> int:
    import tensorflow as tf

    return len(tf.config.list_physical_devices("GPU"))


def peak_gpu_bytes() -> int | None:
    import tensorflow as tf

    if not tf.config.get_visible_devices("GPU"):
        return None
    return tf.config.experimental.get_memory_info("GPU:0")["peak"]


def is_out_of_memory(error: Exception) -> bool:
    import tensorflow as tf

    return isinstance(error, tf.errors.ResourceExhaustedError)


@functools.cache
def hide_fallback_line(dtype: str) -> None:
    """Draws out the error that oneDNN logs, once, for a 16-bit type that the CPU has no units for.

    `kp.init` cannot do this itself, since running an op would fix TensorFlow's devices.
    """
    import tensorflow as tf

    chosen = settings.current()
    if chosen is None or chosen.verbose or dtype not in ("float16", "bfloat16"):
        return
    with noise.quiet_start(), tf.init_scope(), tf.device("CPU"):
        square = tf.function(lambda x: tf.matmul(x, x), autograph=False)
        square(tf.ones((2, 2), dtype))


def load_tensorflow() -> None:
    importlib.import_module("tensorflow")


def version() -> str:
    import tensorflow as tf

    return tf.__version__


def _describe_gpu(gpu: "tf.config.PhysicalDevice") -> Device:
    import tensorflow as tf

    details = tf.config.experimental.get_device_details(gpu)
    name, index = details.get("device_name", gpu.name), int(gpu.name.split(":")[-1])
    return devices.describe_gpu(name, details.get("compute_capability"), index)
