"""Pooling layers that stay quick on a CPU in float16."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import margins, routes


@keras.saving.register_keras_serializable(package="kerasperf")
class MaxPooling2D(margins.WithMargin, keras.layers.MaxPooling2D):
    """`keras.layers.MaxPooling2D`, quick on a CPU in every precision.

    Args:
        *args: As for the Keras layer.
        margin: Rows and columns of padding on each side, which never win the maximum. It goes
            with `padding="valid"`.
        **kwargs: As for the Keras layer.
    """

    def call(self, inputs: Any) -> Any:
        return pool(self, margins.pad(inputs, self.margin, self.data_format, float("-inf")))


@keras.saving.register_keras_serializable(package="kerasperf")
class AveragePooling2D(keras.layers.AveragePooling2D):
    """`keras.layers.AveragePooling2D`, which on a CPU sums float16 in float32, as a GPU does."""

    def call(self, inputs: Any) -> Any:
        return pool(self, inputs)


def pool(layer: Any, inputs: Any) -> Any:
    """The `call` of either."""
    is_max = isinstance(layer, keras.layers.MaxPooling2D)
    if not (routes.on_cpu() and routes.takes(inputs)):
        stock = keras.layers.MaxPooling2D if is_max else keras.layers.AveragePooling2D
        return stock.call(layer, inputs)
    reduce = ops.max_pool if is_max else ops.average_pool
    channels_first = layer.data_format == "channels_first"
    images = routes.to_cpu_form(inputs, channels_first)
    pooled = reduce(images, layer.pool_size, layer.strides, layer.padding, "channels_last")
    return routes.from_cpu_form(pooled, channels_first, inputs.dtype.name)
