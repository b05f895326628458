"""Convolution layers that take the quickest route on a CPU, and Keras's own elsewhere."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import margins, routes


@keras.saving.register_keras_serializable(package="kerasperf")
class Conv2D(margins.WithMargin, keras.layers.Conv2D):
    """`keras.layers.Conv2D`, quicker on a CPU in every precision and either data format.

    Grouped convolutions run Keras's own code.

    Args:
        *args: As for the Keras layer.
        margin: Rows and columns of zeros on each side, as PyTorch pads. It goes with
            `padding="valid"`.
        **kwargs: As for the Keras layer.

    Example:
        outputs = Conv2D(64, 7, strides=2, margin=3)(images)
    """

    def call(self, inputs: Any) -> Any:
        return convolve(self, margins.pad(inputs, self.margin, self.data_format))


@keras.saving.register_keras_serializable(package="kerasperf")
class Conv1D(keras.layers.Conv1D):
    """`keras.layers.Conv1D`, quick on a CPU in every precision, however wide its kernel.

    Grouped convolutions run Keras's own code.
    """

    def call(self, inputs: Any) -> Any:
        return convolve(self, inputs)


def convolve(layer: Any, inputs: Any) -> Any:
    """The `call` of a 1-D or 2-D convolution."""
    is_plain = routes.takes(inputs) and layer.groups == 1 and len(inputs.shape) == layer.rank + 2
    if is_plain and routes.on_cpu():
        outputs = _on_cpu(layer, inputs)
    elif is_plain and _has_gpu_path(layer, inputs):
        outputs = _on_gpu(layer, inputs)
    else:
        return (keras.layers.Conv1D if layer.rank == 1 else keras.layers.Conv2D).call(layer, inputs)
    return outputs if layer.activation is None else layer.activation(outputs)


def _has_gpu_path(layer: Any, inputs: Any) -> bool:
    is_usual = layer.data_format == "channels_last" and layer.padding != "causal"
    is_tried = any(map(routes.tries, ("stem", "dilation", "folding")))
    return is_tried and is_usual and routes.is_dense(inputs)


def _on_gpu(layer: Any, inputs: Any) -> Any:
    from kerasperf.layers.gpu import dilation, folding, stem

    kernel, strides = ops.convert_to_tensor(layer.kernel), tuple(layer.strides)
    if routes.tries("stem") and stem.takes(inputs, strides):
        product = stem.convolve(inputs, kernel, layer.padding)
    elif routes.tries("dilation") and layer.rank == 1 and layer.dilation_rate[0] > 1:
        product = dilation.convolve(inputs, kernel, layer.dilation_rate[0], layer.padding)
    else:
        product = layer.convolution_op(inputs, kernel)
    bias = ops.convert_to_tensor(layer.bias) if layer.use_bias else None
    outputs = product if bias is None else product + bias
    if routes.tries("folding"):
        parts = () if bias is None else (bias, product)
        folding.note(outputs, folding.Convolution(inputs, kernel, strides, *parts))
    return outputs


def _on_cpu(layer: Any, inputs: Any) -> Any:
    from kerasperf.layers.cpu import convolution

    if layer.padding == "causal":
        time_axis = 1 if layer.data_format == "channels_last" else 2
        past = layer.dilation_rate[0] * (layer.kernel_size[0] - 1)
        inputs = ops.pad(inputs, [(past * (axis == time_axis), 0) for axis in range(3)])
    return convolution.convolve(
        inputs,
        ops.convert_to_tensor(layer.kernel),
        ops.convert_to_tensor(layer.bias) if layer.use_bias else None,
        strides=tuple(layer.strides),
        dilation=tuple(layer.dilation_rate),
        same=layer.padding == "same",
        channels_first=layer.data_format == "channels_first",
        is_frozen=not (layer.trainable and getattr(layer.kernel, "trainable", True)),
    )
