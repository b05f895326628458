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
        import tensorflow as tf

        is_sequence = len(inputs.shape) == 3
        channels_first = self.axis % len(inputs.shape) == 1
        x = tf.expand_dims(inputs, 2) if is_sequence else inputs
        on_cpu = routes.on_cpu()
        if on_cpu:
            x = routes.to_cpu_form(x, channels_first)
        channels = self.moving_mean.shape[0]
        y, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=x,
            scale=self.gamma if self.scale else tf.ones(channels),
            offset=self.beta if self.center else tf.zeros(channels),
            mean=[] if training else self.moving_mean,
            variance=[] if training else self.moving_variance,
            epsilon=self.epsilon,
            data_format="NCHW" if channels_first and not on_cpu else "NHWC",
            is_training=training,
        )
        if training:
            # The op divides the variance by one less than the count, and Keras by the count.
            count = tf.cast(tf.size(x, tf.int64) // channels, "float32")
            self._track(mean, variance * ((count - 1) / count))
        if on_cpu:
            y = routes.from_cpu_form(y, channels_first, self.compute_dtype)
        return tf.cast(tf.squeeze(y, 2) if is_sequence else y, self.compute_dtype)

    def _track(self, mean: Any, variance: Any) -> None:
        for moving, seen in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(moving.value * self.momentum + seen * (1 - self.momentum))
