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
        return batch_normalize(self, inputs, training, mask, residual, self.relu)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | ({"relu": True} if self.relu else {})


def batch_normalize(
    layer: keras.layers.BatchNormalization,
    inputs: Any,
    training: bool | None = None,
    mask: Any = None,
    residual: Any = None,
    relu: bool = False,
) -> Any:
    """The layer's `call`."""
    learns = bool(training and layer.trainable)
    is_tried = learns and routes.tries("batch_norm") and routes.is_dense(inputs)
    if mask is None and is_tried and _is_plain(layer, inputs):
        from kerasperf.layers.gpu.normalization import batch_norm

        ends = {"residual": residual, "relu": relu}
        outputs, *seen = batch_norm(inputs, *wide_weights(layer), layer.axis, layer.epsilon, **ends)
        _remember(layer, seen)
        return ops.cast(outputs, layer.compute_dtype)
    if mask is None and can_fuse(layer, inputs):
        outputs = _fused(layer, inputs, learns)
    else:
        outputs = keras.layers.BatchNormalization.call(layer, inputs, training=training, mask=mask)
    if residual is not None:
        outputs = outputs + residual
    return ops.relu(outputs) if relu else outputs


def can_fuse(layer: keras.layers.BatchNormalization, inputs: Any) -> bool:
    """Whether TensorFlow's fused op takes these inputs."""
    rank = len(inputs.shape)
    has_layout = rank in (3, 4) and layer.axis % rank in (1, rank - 1)
    return routes.on_tensorflow() and has_layout and _is_plain(layer, inputs)


def _is_plain(layer: keras.layers.BatchNormalization, inputs: Any) -> bool:
    is_special = layer.renorm or layer.synchronized
    return not is_special and routes.takes(inputs) and layer.moving_mean.dtype == "float32"


def _fused(layer: keras.layers.BatchNormalization, inputs: Any, learns: bool) -> Any:
    from kerasperf.layers.fused_normalization import normalize

    moving = None if learns else (layer.moving_mean, layer.moving_variance)
    first = layer.axis % len(inputs.shape) == 1
    outputs, *seen = normalize(inputs, *wide_weights(layer), moving, layer.epsilon, first)
    if learns:
        _remember(layer, seen)
    return ops.cast(outputs, layer.compute_dtype)


def wide_weights(layer: keras.layers.BatchNormalization) -> tuple[Any, Any]:
    """Gamma and beta, in float32."""
    shape = layer.moving_mean.shape
    gamma = layer.gamma.value if layer.scale else ops.ones(shape, "float32")
    beta = layer.beta.value if layer.center else ops.zeros(shape, "float32")
    return routes.wide(gamma), routes.wide(beta)


def _remember(layer: keras.layers.BatchNormalization, seen: list[Any]) -> None:
    for moving, batch in zip((layer.moving_mean, layer.moving_variance), seen, strict=True):
        moving.assign(moving.value * layer.momentum + batch * (1 - layer.momentum))
