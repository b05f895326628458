"""Padding given as a number of rows and columns, the same on both sides."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasperf.runtime.errors import InputError, check_count

Shape = Sequence[int | None]


class WithMargin(keras.layers.Layer):
    """Adds the argument `margin` to a Keras layer with 2-D windows. Its `call` does the padding."""

    def __init__(self, *args: Any, margin: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_margin(margin, self.padding)
        self.margin = margin

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return super().compute_output_shape(
            padded_shape(input_shape, self.margin, self.data_format)
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"margin": self.margin} if self.margin else {})


def check_margin(margin: int, padding: str) -> None:
    """Raises `InputError` unless `margin` can go with Keras's `padding`."""
    check_count("margin", margin, minimum=0)
    if margin and padding != "valid":
        raise InputError(f'`margin` needs padding="valid". Received: padding={padding!r}.')


def image_axes(data_format: str) -> tuple[int, int]:
    """The axes of the height and the width, counted from the end."""
    return (-3, -2) if data_format == "channels_last" else (-2, -1)


def padded_shape(shape: Shape, margin: int, data_format: str) -> Shape:
    """The shape of images with their margin."""
    axes = image_axes(data_format)
    return tuple(
        size + 2 * margin if size is not None and axis in axes else size
        for axis, size in enumerate(shape, -len(shape))
    )


def pad(images: Any, margin: int, data_format: str, value: float = 0.0) -> Any:
    """Surrounds `images` with `margin` rows and columns of `value`."""
    if not margin:
        return images
    axes = image_axes(data_format)
    widths = [(margin * (axis in axes),) * 2 for axis in range(-len(images.shape), 0)]
    return ops.pad(images, widths, constant_values=value)
