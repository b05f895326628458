"""The most memory that this process has held."""

import re
import resource
import sys
from pathlib import Path


def peak_host_bytes() -> int:
    """The peak resident size."""
    # On Linux, getrusage starts from the size of the parent that forked this process.
    status = Path("/proc/self/status")
    found = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes()) if status.exists() else None
    if found:
        return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peak_gpu_bytes() -> int | None:
    """The peak that Keras's backend has allocated on this worker's GPU, if it has one."""
    tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
    if keras and keras.config.backend() == "jax":
        return (sys.modules["jax"].local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    if tf is None or not tf.config.get_visible_devices("GPU"):
        return None
    return tf.config.experimental.get_memory_info("GPU:0")["peak"]
