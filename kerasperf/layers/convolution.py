"""Convolution layers."""

from typing import Any

import keras

from kerasperf.layers import margins


@keras.saving.register_keras_serializable(package="kerasperf")
class Conv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, with zero padding of a given size."""

    def __init__(self, *args: Any, margin: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        margins.check_margin(margin, self.padding)
        self.margin = margin

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        return super().convolution_op(margins.pad(inputs, self.margin, self.data_format), kernel)

    def compute_output_shape(self, input_shape: margins.Shape) -> margins.Shape:
        padded = margins.padded_shape(input_shape, self.margin, self.data_format)
        return super().compute_output_shape(padded)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"margin": self.margin} if self.margin else {})
