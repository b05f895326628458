"""Batch normalization in one fused op, where Keras makes a dozen passes over the tensor."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes


@keras.saving.register_keras_serializable(package="kerasperf")
class BatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`, fused, with the sum and the ReLU that may follow it.

    Inputs of rank 3 or 4, with the channels last or first, take the fused op on TensorFlow.
    Masks, `renorm` and `synchronized` run Keras's own code.

    Args:
        *args: As for the Keras layer.
        relu: Whether to end with a ReLU.
        **kwargs: As for the Keras layer.

    Call arguments:
        residual: A tensor that is added after normalizing and before the ReLU.

    Example:
        outputs = BatchNormalization(relu=True)(x, residual=shortcut)
    """

    def __init__(self, *args: Any, relu: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.relu = relu

    def call(
        self,
        inputs: Any,
        training: bool | None = None,
        mask: Any = None,
        residual: Any = None,
        inputs_mask: Any = None,
    ) -> Any:
        if mask is None:
            mask = inputs_mask  # its name in Keras once `residual` makes a second tensor
        if mask is None and self._can_fuse(inputs):
            outputs = self._fused(inputs, bool(training and self.trainable))
        else:
            outputs = super().call(inputs, training=training, mask=mask)
        if residual is not None:
            outputs = outputs + residual
        return ops.relu(outputs) if self.relu else outputs

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"relu": True} if self.relu else {})

    def _can_fuse(self, inputs: Any) -> bool:
        rank = len(inputs.shape)
        return (
            routes.on_tensorflow()
            and not (self.renorm or self.synchronized)
            and rank in (3, 4)
            and self.axis % rank in (1, rank - 1)
            and routes.takes(inputs)
            and self.variable_dtype == "float32"
        )

    def _fused(self, inputs: Any, training: bool) -> Any:
        from kerasperf.layers.fused_normalization import normalize

        statistics = (self.moving_mean, self.moving_variance)
        outputs, *seen = normalize(
            inputs,
            self.gamma if self.scale else ops.ones(self.moving_mean.shape, "float32"),
            self.beta if self.center else ops.zeros(self.moving_mean.shape, "float32"),
            None if training else statistics,
            self.epsilon,
            first=self.axis % len(inputs.shape) == 1,
        )
        if training:
            for moving, batch in zip(statistics, seen, strict=True):
                moving.assign(moving.value * self.momentum + batch * (1 - self.momentum))
        return ops.cast(outputs, self.compute_dtype)
