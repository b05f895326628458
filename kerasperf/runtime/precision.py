"""The precisions that kerasperf trains in."""

from kerasperf.runtime.devices import Device
from kerasperf.runtime.errors import InputError, check_choice
from kerasperf.runtime.notices import notice

PRECISIONS = ("mixed_float16", "mixed_bfloat16", "float32")


def low_precision_weights_reason(dtype: str) -> str:
    """Why weights must not be kept in `dtype`, and what to do instead."""
    return (
        f"An update is often too small a fraction of its weight for {dtype} to hold, and rounds "
        f'away. Use "mixed_{dtype}", which computes in {dtype} and keeps the weights in float32.'
    )


def check_precision(precision: str) -> None:
    """Raises `InputError` unless `precision` is one that trains safely."""
    if precision in ("float16", "bfloat16"):
        raise InputError(
            f'precision="{precision}" would keep the weights in {precision}. '
            + low_precision_weights_reason(precision)
        )
    check_choice("precision", precision, PRECISIONS)


def notice_if_emulated(precision: str, device: Device) -> None:
    """Says once that float32 is faster, where `device` has no units for `precision`."""
    dtype = precision.removeprefix("mixed_")
    if dtype != "float32" and dtype not in device.fast_dtypes:
        notice(
            f"this {device.kind} ({device.name}) has no {dtype} units, so float32 would be "
            f"faster here than {precision}."
        )
