"""Batch normalization whose statistics leave out a batch's padding."""

from typing import Any

from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.normalization import BatchNormalization, can_fuse, wide_weights


class FrameNormalization(BatchNormalization):
    """Normalizes by the real frames alone, so that padding changes neither loss nor gradient.

    Keras's layer takes a mask too, but then keeps several float32 copies of its input for the
    backward pass. This one stays on the fused op. Its outputs at padded frames mean nothing.

    Call arguments:
        real: True or 1 at real frames. It has the rank of the inputs, and broadcasts to them.
    """

    def call(  # type: ignore[override]
        self, inputs: Any, real: Any, training: bool | None = None
    ) -> Any:
        if not (training and self.trainable):
            return super().call(inputs, training=False)
        real = ops.cast(real, "float32")
        if routes.tries("batch_norm"):
            from kerasperf.layers.gpu.normalization import batch_norm

            weights = wide_weights(self)
            outputs, *seen = batch_norm(inputs, *weights, self.axis, self.epsilon, real=real)
        else:
            outputs, *seen = self._stretched(inputs, real)
        rate = ops.where(ops.max(real) > 0, 1 - self.momentum, 0.0)
        for moving, batch in zip((self.moving_mean, self.moving_variance), seen, strict=True):
            moving.assign(moving.value + (ops.reshape(batch, moving.shape) - moving.value) * rate)
        return ops.cast(outputs, self.compute_dtype)

    def _stretched(self, inputs: Any, real: Any) -> tuple[Any, Any, Any]:
        """The outputs, the mean and the variance."""
        rank = len(inputs.shape)
        axes = [axis for axis in range(rank) if axis != self.axis % rank]
        share = ops.where(ops.max(real) > 0, ops.mean(real), 1.0)
        wide = ops.cast(inputs, "float32")
        mean = ops.mean(wide * real, axes, keepdims=True) / share
        # Over all of its frames, this has a mean of 0 and the variance of the real ones.
        stretched = (wide - mean) * (real * ops.rsqrt(share))
        gamma, beta = wide_weights(self)
        gamma = gamma * ops.sqrt(share)
        if can_fuse(self, inputs):
            from kerasperf.layers.fused_normalization import normalize

            narrow, first = ops.cast(stretched, inputs.dtype), 1 not in axes
            outputs, _, variance = normalize(narrow, gamma, beta, None, self.epsilon, first)
            return outputs, mean, variance
        variance = ops.mean(ops.square(stretched), axes)
        scale = gamma * ops.rsqrt(variance + self.epsilon)
        shape = [1 if axis in axes else -1 for axis in range(rank)]
        return stretched * ops.reshape(scale, shape) + ops.reshape(beta, shape), mean, variance
