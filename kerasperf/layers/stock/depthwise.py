"""Depthwise convolutions, which a CPU runs quickly only in its own layout and arithmetic."""

from typing import Any

from keras import ops

from kerasperf.layers import routes


def convolve(layer: Any, inputs: Any) -> Any:
    if not (routes.on_cpu() and routes.takes(inputs)):
        return type(layer).call(layer, inputs)
    first = layer.data_format == "channels_first"
    images = routes.to_cpu_form(inputs, first)
    kernel = ops.cast(layer.kernel, images.dtype)
    outputs = ops.depthwise_conv(
        images, kernel, layer.strides, layer.padding, "channels_last", layer.dilation_rate
    )
    if layer.use_bias:
        outputs = routes.add_bias(outputs, ops.convert_to_tensor(layer.bias))
    outputs = routes.from_cpu_form(outputs, first, inputs.dtype.name)
    return outputs if layer.activation is None else layer.activation(outputs)
