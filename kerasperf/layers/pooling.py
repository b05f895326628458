"""Pooling layers."""

from typing import Any

import keras

from kerasperf.layers import margins


@keras.saving.register_keras_serializable(package="kerasperf")
class MaxPooling2D(keras.layers.MaxPooling2D):
    """`keras.layers.MaxPooling2D`, with padding of a given size."""

    def __init__(self, *args: Any, margin: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        margins.check_margin(margin, self.padding)
        self.margin = margin

    def call(self, inputs: Any) -> Any:
        return super().call(margins.pad(inputs, self.margin, self.data_format, float("-inf")))

    def compute_output_shape(self, input_shape: margins.Shape) -> margins.Shape:
        padded = margins.padded_shape(input_shape, self.margin, self.data_format)
        return super().compute_output_shape(padded)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"margin": self.margin} if self.margin else {})


@keras.saving.register_keras_serializable(package="kerasperf")
class AveragePooling2D(keras.layers.AveragePooling2D):
    """`keras.layers.AveragePooling2D`."""
