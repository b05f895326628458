"""What `kp.init` chose for this process."""

import dataclasses
from typing import TYPE_CHECKING

from kerasperf.runtime.devices import Device
from kerasperf.runtime.threads import ThreadPlan

if TYPE_CHECKING:
    import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Settings:
    """The runtime settings in force. A run record holds all of them.

    Attributes:
        precision: The global Keras dtype policy.
        device: Where this worker computes.
        usable_cores: Cores allowed by this process's affinity and cgroup quota.
        worker_cores: This worker's share of its host's cores.
        threads: The size of each thread pool.
        onednn: Whether TensorFlow uses oneDNN's kernels; None if its own default stands.
        xla: Whether `jit_compile="auto"` compiles with XLA.
        allocator: The glibc `mallopt` values that were applied.
        variables: The environment variables that steer the backend, ours and the user's.
        too_late: The settings that the backend had fixed before `kp.init` ran.
        verbose: Whether the backend's routine lines are shown.
        gpu_paths: The paths for a GPU that are in use.
        gpu_paths_are_auto: Whether they are the defaults, which only Keras's `train_step` takes.
        compilation_cache: The folder in which compiled steps are kept for later runs.
    """

    precision: str
    device: Device
    usable_cores: int
    worker_cores: int
    threads: ThreadPlan
    onednn: bool | None
    xla: bool
    allocator: dict[str, int]
    variables: dict[str, str]
    too_late: tuple[str, ...]
    verbose: bool = False
    gpu_paths: tuple[str, ...] = ()
    gpu_paths_are_auto: bool = False
    compilation_cache: str | None = None


_current: Settings | None = None


def current() -> Settings | None:
    """The settings in force, or None before `kp.init`."""
    return _current


def set_current(settings: Settings | None) -> None:
    global _current
    _current = settings


def as_own_pipeline(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """`with_data_threads`, and stops tf.data from tuning `dataset` or adding a `prefetch`."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False  # nothing is left to tune, and it times every element
    options.experimental_optimization.inject_prefetch = False
    return with_data_threads(dataset.with_options(options))


def with_data_threads(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """Runs a `tf.data.Dataset` on the private pool, unless it has a pool of its own already."""
    import tensorflow as tf

    if _current is None or dataset.options().threading.private_threadpool_size is not None:
        return dataset
    options = tf.data.Options()
    options.threading.private_threadpool_size = _current.threads.data
    options.threading.max_intra_op_parallelism = 1
    return dataset.with_options(options)
