"""Batch normalization."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable(package="kerasperf")
class BatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`, with the residual sum and the ReLU that follow it."""

    def __init__(self, *args: Any, relu: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.relu = relu

    def call(
        self, inputs: Any, training: bool | None = None, mask: Any = None, residual: Any = None
    ) -> Any:
        outputs = super().call(inputs, training=training, mask=mask)
        if residual is not None:
            outputs = outputs + residual
        return ops.relu(outputs) if self.relu else outputs

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"relu": True} if self.relu else {})
