"""Inception v3 (Szegedy et al., 2015), without the auxiliary classifier."""

from typing import Any

import keras

from kerasperf import layers
from kerasperf.models import image_parts, registry


def inception3(
    name: str, classes: int, image_size: int, data_format: str, pretrained: None
) -> keras.Model:
    """Inception v3. The comments give the size of the grid for 299-pixel images."""
    image_parts.refuse_pretrained(name, pretrained)
    images = image_parts.image_input(
        image_size, data_format, registry.entry("inception3").smallest_image
    )
    blocks = _Blocks(data_format)
    x = blocks.stem(images)
    for pooled in (32, 64, 64):  # 35 x 35
        x = blocks.square(x, pooled)
    x = blocks.first_reduction(x)
    for width in (128, 160, 160, 192):  # 17 x 17
        x = blocks.factorised(x, width)
    x = blocks.second_reduction(x)
    for _ in range(2):  # 8 x 8
        x = blocks.expanded(x)
    return keras.Model(images, image_parts.logits(x, classes, data_format), name=name)


class _Blocks:
    """Builds each kind of block in one data format, and numbers the convolutions."""

    def __init__(self, data_format: str) -> None:
        self._data_format = data_format
        self._axis = image_parts.channel_axis(data_format)
        self._units = 0

    def stem(self, x: Any) -> Any:
        x = self._unit(x, 32, 3, 2, "valid")
        x = self._unit(x, 32, 3, 1, "valid")
        x = self._halve(self._unit(x, 64, 3))
        return self._halve(self._unit(self._unit(x, 80, 1), 192, 3, 1, "valid"))

    def square(self, x: Any, pooled: int) -> Any:
        return self._join(
            self._unit(x, 64, 1),
            self._chain(x, (48, 1), (64, 5)),
            self._chain(x, (64, 1), (96, 3), (96, 3)),
            self._pooled(x, pooled),
        )

    def first_reduction(self, x: Any) -> Any:
        return self._join(
            self._unit(x, 384, 3, 2, "valid"),
            self._unit(self._chain(x, (64, 1), (96, 3)), 96, 3, 2, "valid"),
            self._halve(x),
        )

    def factorised(self, x: Any, width: int) -> Any:
        row, column = (1, 7), (7, 1)
        return self._join(
            self._unit(x, 192, 1),
            self._chain(x, (width, 1), (width, row), (192, column)),
            self._chain(x, (width, 1), (width, column), (width, row), (width, column), (192, row)),
            self._pooled(x, 192),
        )

    def second_reduction(self, x: Any) -> Any:
        return self._join(
            self._unit(self._unit(x, 192, 1), 320, 3, 2, "valid"),
            self._unit(self._chain(x, (192, 1), (192, (1, 7)), (192, (7, 1))), 192, 3, 2, "valid"),
            self._halve(x),
        )

    def expanded(self, x: Any) -> Any:
        return self._join(
            self._unit(x, 320, 1),
            *self._fork(self._unit(x, 384, 1)),
            *self._fork(self._chain(x, (448, 1), (384, 3))),
            self._pooled(x, 192),
        )

    def _fork(self, x: Any) -> tuple[Any, Any]:
        return self._unit(x, 384, (1, 3)), self._unit(x, 384, (3, 1))

    def _pooled(self, x: Any, filters: int) -> Any:
        average = layers.AveragePooling2D(3, 1, "same", data_format=self._data_format)
        return self._unit(average(x), filters, 1)

    def _halve(self, x: Any) -> Any:
        return layers.MaxPooling2D(3, 2, data_format=self._data_format)(x)

    def _join(self, *branches: Any) -> Any:
        return keras.layers.Concatenate(self._axis)(list(branches))

    def _chain(self, x: Any, *units: tuple[int, int | tuple[int, int]]) -> Any:
        for filters, size in units:
            x = self._unit(x, filters, size)
        return x

    def _unit(
        self,
        x: Any,
        filters: int,
        size: int | tuple[int, int],
        stride: int = 1,
        padding: str = "same",
    ) -> Any:
        self._units += 1
        x = layers.Conv2D(
            filters,
            size,
            stride,
            padding,
            data_format=self._data_format,
            use_bias=False,
            kernel_initializer="he_normal",
            name=f"unit{self._units}_conv",
        )(x)
        # No gamma: the ReLU passes a scale on to the next convolution, which can learn it.
        return layers.BatchNormalization(
            self._axis, 0.9, 1e-3, scale=False, relu=True, name=f"unit{self._units}_norm"
        )(x)
