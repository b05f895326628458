"""The names of the paths in `layers/gpu`, and which are defaults. See docs/gpu-check.md."""

from collections.abc import Iterable

from kerasperf.runtime.devices import Device
from kerasperf.runtime.errors import check_choice

# Each with the tasks whose models it changes.
PATHS = {
    "batch_norm": ("classification", "speech"),
    "folding": ("classification",),
    "max_pool": ("classification",),
    "stem": ("classification",),
    "dilation": ("speech",),
    "ctc": ("speech",),
    "cross_entropy": ("translation",),
    "dropout": ("translation", "speech"),
    "pallas_attention": ("translation",),
    "cudnn_attention": ("translation",),
    "layer_norm": ("translation",),
}
# The others have not been both timed and found right on a GPU.
_UNPROVEN = ("folding", "stem", "cudnn_attention")
IN_TRITON = ("ctc", "pallas_attention")


def defaults(precision: str, device: Device) -> tuple[str, ...]:
    """They are for 16 bits, and for NVIDIA's Ampere or later, which has bfloat16 units."""
    is_recent = device.is_gpu and "NVIDIA" in device.name and "bfloat16" in device.fast_dtypes
    is_suited = is_recent and precision != "float32"
    return tuple(name for name in PATHS if is_suited and name not in _UNPROVEN)


def parse(given: str | Iterable[str]) -> tuple[str, ...] | None:
    """Takes names, or one string with commas between them, or "all" or "none". None is "auto"."""
    if given == "auto":
        return None
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given)
    for name in names:
        check_choice("gpu_paths", name, [*PATHS, "all", "none"])
    return tuple(name for name in PATHS if name in names or "all" in names)


def of_task(task: str) -> list[str]:
    return [name for name, tasks in PATHS.items() if task in tasks]
