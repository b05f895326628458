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
        return pool(self, inputs)


@keras.saving.register_keras_serializable(package="kerasperf")
class AveragePooling2D(keras.layers.AveragePooling2D):
    """`keras.layers.AveragePooling2D`, which on a CPU sums float16 in float32, as a GPU does."""

    def call(self, inputs: Any) -> Any:
        return pool(self, inputs)


def pool(layer: Any, inputs: Any) -> Any:
    """The `call` of either."""
    is_max = isinstance(layer, keras.layers.MaxPooling2D)
    margin, is_last = getattr(layer, "margin", 0), layer.data_format == "channels_last"
    if is_max and is_last and routes.tries("max_pool") and routes.takes(inputs):
        from kerasperf.layers.gpu import pooling

        window, strides = tuple(layer.pool_size), tuple(layer.strides)
        if routes.is_dense(inputs) and pooling.takes(inputs, window):
            return pooling.max_pool(inputs, window, strides, layer.padding, margin)
    inputs = margins.pad(inputs, margin, layer.data_format, float("-inf"))
    if not (routes.on_cpu() and routes.takes(inputs)):
        stock = keras.layers.MaxPooling2D if is_max else keras.layers.AveragePooling2D
        return stock.call(layer, inputs)
    reduce = ops.max_pool if is_max else ops.average_pool
    images = routes.to_cpu_form(inputs, not is_last)
    pooled = reduce(images, layer.pool_size, layer.strides, layer.padding, "channels_last")
    return routes.from_cpu_form(pooled, not is_last, inputs.dtype.name)
