"""How an image becomes a model's input. Imports without TensorFlow."""

import dataclasses
import math
from collections.abc import Iterable
from numbers import Real

from kerasperf.runtime.errors import InputError, check_choice, check_count

AUGMENTATIONS = ("resized_crop", "pad_crop", "none")
DATA_FORMATS = ("channels_last", "channels_first")
DTYPES = ("float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class ImageTransform:
    """The crop, size, normalisation and layout of a model's input. The defaults are ImageNet's.

    `ImageTransform(**json.loads(json.dumps(dataclasses.asdict(transform))))` equals `transform`.

    Attributes:
        size: The side of the square output.
        augmentation: What training does. "resized_crop": a crop of random area and aspect, and a
            flip. "pad_crop": the evaluation view, shifted by up to 4 pixels, and a flip. "none":
            the evaluation view.
        eval_crop_fraction: The evaluation view is the central square with this fraction of the
            short side.
        mean: Subtracted from red, green and blue, on a scale of 0 to 255.
        std: What they are then divided by.
        data_format: "channels_last" or "channels_first".
    """

    size: int = 224
    augmentation: str = "resized_crop"
    eval_crop_fraction: float = 0.875
    mean: tuple[float, ...] = (123.68, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.385)
    data_format: str = "channels_last"

    def __post_init__(self) -> None:
        check_count("size", self.size)
        check_choice("augmentation", self.augmentation, AUGMENTATIONS)
        check_choice("data_format", self.data_format, DATA_FORMATS)
        fraction = self.eval_crop_fraction
        if not (isinstance(fraction, Real) and 0 < float(fraction) <= 1):
            raise InputError(
                f"`eval_crop_fraction` must be above 0 and at most 1. Received: {fraction!r}."
            )
        object.__setattr__(self, "size", int(self.size))
        object.__setattr__(self, "eval_crop_fraction", float(fraction))
        object.__setattr__(self, "mean", _per_channel("mean", self.mean))
        object.__setattr__(self, "std", _per_channel("std", self.std))
        if min(self.std) <= 0:
            raise InputError(f"`std` must be above 0. Received: {self.std!r}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one transformed image."""
        if self.data_format == "channels_first":
            return (3, self.size, self.size)
        return (self.size, self.size, 3)


def _per_channel(argument: str, value: object) -> tuple[float, ...]:
    values = list(value) if isinstance(value, Iterable) else []
    if len(values) != 3 or not all(isinstance(v, Real) and math.isfinite(v) for v in values):
        raise InputError(
            f"`{argument}` must be three numbers, for red, green and blue. Received: {value!r}."
        )
    return tuple(map(float, values))
