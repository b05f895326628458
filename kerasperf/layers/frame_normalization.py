"""Batch normalization whose statistics leave out a batch's padding."""

from typing import Any

from keras import ops

from kerasperf.layers.normalization import BatchNormalization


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
        rank = len(inputs.shape)
        axes = [axis for axis in range(rank) if axis != self.axis % rank]
        real = ops.cast(real, "float32")
        has_frames = ops.max(real) > 0
        share = ops.where(has_frames, ops.mean(real), 1.0)
        wide = ops.cast(inputs, "float32")
        mean = ops.mean(wide * real, axes, keepdims=True) / share
        # Over all of its frames, this has a mean of 0 and the variance of the real ones.
        stretched = (wide - mean) * (real * ops.rsqrt(share))
        gamma = self.gamma * ops.sqrt(share)
        if self._can_fuse(inputs):
            from kerasperf.layers.fused_normalization import normalize

            narrow, first = ops.cast(stretched, inputs.dtype), 1 not in axes
            outputs, _, variance = normalize(narrow, gamma, self.beta, None, self.epsilon, first)
        else:
            variance = ops.mean(ops.square(stretched), axes)
            scale = gamma * ops.rsqrt(variance + self.epsilon)
            shape = [1 if axis in axes else -1 for axis in range(rank)]
            outputs = stretched * ops.reshape(scale, shape) + ops.reshape(self.beta, shape)
        rate = ops.where(has_frames, 1 - self.momentum, 0.0)
        for moving, seen in ((self.moving_mean, mean), (self.moving_variance, variance)):
            seen = ops.reshape(seen, moving.shape)
            moving.assign(moving.value + (seen - moving.value) * rate)
        return ops.cast(outputs, self.compute_dtype)
