"""Convolution layers that take the quickest route on a CPU, and Keras's own elsewhere."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import margins, routes


@keras.saving.register_keras_serializable(package="kerasperf")
class Conv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, quicker on a CPU in every precision and either data format.

    Grouped convolutions and extra batch axes run Keras's own code.

    Args:
        *args: As for the Keras layer.
        margin: Rows and columns of zeros on each side, as PyTorch pads. It goes with
            `padding="valid"`.
        **kwargs: As for the Keras layer.

    Example:
        outputs = Conv2D(64, 7, strides=2, margin=3)(images)
    """

    def __init__(self, *args: Any, margin: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        margins.check_margin(margin, self.padding)
        self.margin = margin

    def call(self, inputs: Any) -> Any:
        inputs = margins.pad(inputs, self.margin, self.data_format)
        if not _has_cpu_route(self, inputs):
            return super().call(inputs)
        return self.activation(_convolve_on_cpu(self, inputs, self.kernel))

    def compute_output_shape(self, input_shape: margins.Shape) -> margins.Shape:
        padded = margins.padded_shape(input_shape, self.margin, self.data_format)
        return super().compute_output_shape(padded)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"margin": self.margin} if self.margin else {})


@keras.saving.register_keras_serializable(package="kerasperf")
class Conv1D(keras.layers.Conv1D):
    """`keras.layers.Conv1D`, quick on a CPU in every precision, however wide its kernel.

    Grouped convolutions and extra batch axes run Keras's own code.
    """

    def call(self, inputs: Any) -> Any:
        if not _has_cpu_route(self, inputs):
            return super().call(inputs)
        time_axis = 1 if self.data_format == "channels_last" else 2
        if self.padding == "causal":
            past = self.dilation_rate[0] * (self.kernel_size[0] - 1)
            inputs = ops.pad(inputs, [(past * (axis == time_axis), 0) for axis in range(3)])
        # A sequence is an image of one row.
        row, kernel = ops.expand_dims(inputs, time_axis), ops.expand_dims(self.kernel, 0)
        return self.activation(ops.squeeze(_convolve_on_cpu(self, row, kernel), time_axis))


def _has_cpu_route(layer: Any, inputs: Any) -> bool:
    return (
        routes.on_cpu()
        and routes.takes(inputs)
        and layer.groups == 1
        and len(inputs.shape) == layer.rank + 2
    )


def _convolve_on_cpu(layer: Any, images: Any, kernel: Any) -> Any:
    from kerasperf.layers import cpu_convolution

    return cpu_convolution.convolve(
        images,
        ops.convert_to_tensor(kernel),
        ops.convert_to_tensor(layer.bias) if layer.use_bias else None,
        strides=(1, *layer.strides)[-2:],
        dilation=(1, *layer.dilation_rate)[-2:],
        same=layer.padding == "same",
        channels_first=layer.data_format == "channels_first",
    )
