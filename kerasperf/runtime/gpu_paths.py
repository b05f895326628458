"""The names of the paths in `layers/gpu`. None is a default; see docs/gpu-check.md."""

from collections.abc import Iterable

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


def parse(given: str | Iterable[str]) -> tuple[str, ...]:
    """Takes names, or one string with commas between them, or "all" or "none"."""
    names = [name.strip() for name in given.split(",")] if isinstance(given, str) else list(given)
    for name in names:
        check_choice("gpu_paths", name, [*PATHS, "all", "none"])
    return tuple(name for name in PATHS if name in names or "all" in names)


def of_task(task: str) -> list[str]:
    return [name for name, tasks in PATHS.items() if task in tasks]
