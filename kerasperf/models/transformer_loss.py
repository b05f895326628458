"""The label-smoothed loss over a batch's real tokens."""

import math
from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes
from kerasperf.runtime.errors import InputError


@keras.saving.register_keras_serializable(package="kerasperf")
class TokenCrossentropy(keras.losses.Loss):
    """Cross-entropy from logits, in float32, averaged over the tokens whose label is not 0.

    The target distribution has `1 - label_smoothing` on the label, and the rest spread evenly
    over the other tokens. Its entropy is subtracted, so a perfect model scores 0. A batch of
    nothing but padding also scores 0.

    `kp.compile` weights each micro-batch and worker by `batch_weight`, so that an update is the
    mean over all of its tokens.
    """

    def __init__(self, label_smoothing: float = 0.1, name: str = "token_crossentropy") -> None:
        if not 0 <= label_smoothing < 1:
            raise InputError(
                f"`label_smoothing` must be at least 0 and under 1. Received: {label_smoothing!r}."
            )
        super().__init__(name=name, reduction="sum", dtype="float32")
        self.label_smoothing = label_smoothing

    def batch_weight(self, y_true: Any) -> Any:
        """The number of real tokens, as a float32 scalar."""
        return ops.sum(ops.cast(ops.not_equal(y_true, 0), "float32"))

    def call(self, y_true: Any, y_pred: Any) -> Any:
        labels = ops.reshape(ops.cast(y_true, "int32"), (-1,))
        logits = ops.reshape(y_pred, (-1, y_pred.shape[-1]))
        losses = ops.reshape(_divergence(labels, logits, self.label_smoothing), ops.shape(y_true))
        losses = ops.where(ops.not_equal(y_true, 0), losses, 0.0)
        return losses / ops.maximum(self.batch_weight(y_true), 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "label_smoothing": self.label_smoothing}


def _divergence(labels: Any, logits: Any, smoothing: float) -> Any:
    """Each row's loss. The target distribution, as large as the logits, is never built."""
    on_others = smoothing / (logits.shape[-1] - 1)
    extra = 1 - smoothing - on_others  # what the label has above the others
    entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(on_others or 1)
    if routes.tries("cross_entropy"):
        from kerasperf.layers.gpu.cross_entropy import cross_entropy

        return cross_entropy(logits, labels, extra, on_others) - entropy
    places = ops.stack([ops.arange(ops.shape(labels)[0], dtype="int32"), labels], axis=1)

    @ops.custom_gradient
    def divergence(logits: Any) -> tuple[Any, Any]:
        top = ops.max(logits, axis=1)
        shifted = logits - top[:, None]
        on_label = ops.take_along_axis(logits, labels[:, None], axis=1)[:, 0] - top
        expected = extra * on_label + on_others * ops.sum(shifted, axis=1)
        powers = ops.exp(shifted)
        total = ops.sum(powers, axis=1)

        def gradient(upstream: Any) -> Any:
            spread = powers * (upstream / total)[:, None] - (upstream * on_others)[:, None]
            return ops.scatter_update(spread, places, -extra * upstream, reduction="add")

        return ops.log(total) - expected - entropy, gradient

    return divergence(logits)
