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
        inputs = margins.pad(inputs, self.margin, self.data_format, float("-inf"))
        if routes.on_cpu() and routes.takes(inputs):
            return _pool_on_cpu(self, ops.max_pool, inputs)
        return super().call(inputs)


@keras.saving.register_keras_serializable(package="kerasperf")
class AveragePooling2D(keras.layers.AveragePooling2D):
    """`keras.layers.AveragePooling2D`, which on a CPU sums float16 in float32, as a GPU does."""

    def call(self, inputs: Any) -> Any:
        if routes.on_cpu() and routes.takes(inputs):
            return _pool_on_cpu(self, ops.average_pool, inputs)
        return super().call(inputs)


def _pool_on_cpu(layer: Any, pool: Any, inputs: Any) -> Any:
    channels_first = layer.data_format == "channels_first"
    images = routes.to_cpu_form(inputs, channels_first)
    pooled = pool(images, layer.pool_size, layer.strides, layer.padding, "channels_last")
    return routes.from_cpu_form(pooled, channels_first, inputs.dtype.name)
