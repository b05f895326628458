"""The precisions that kerasperf trains in."""

from kerasperf.runtime.devices import Device
from kerasperf.runtime.errors import check_choice
from kerasperf.runtime.notices import notice

PRECISIONS = ("mixed_float16", "mixed_bfloat16", "float32")  # with float32 weights
NARROW = ("float16", "bfloat16")  # with 16-bit weights, and float32 masters in the optimizer


def check_precision(precision: str) -> None:
    """Raises `InputError` unless `precision` is one that trains safely."""
    check_choice("precision", precision, (*PRECISIONS, *NARROW))


def notice_if_emulated(precision: str, device: Device) -> None:
    """Says once that float32 is faster, where `device` has no units for `precision`."""
    dtype = precision.removeprefix("mixed_")
    if dtype != "float32" and dtype not in device.fast_dtypes:
        notice(
            f"this {device.kind} ({device.name}) has no {dtype} units, so float32 would be "
            f"faster here than {precision}."
        )
