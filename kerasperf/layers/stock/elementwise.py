"""`LayerNormalization` and `Dropout`, whose time goes to passes over memory."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.dropout import hashed_dropout
from kerasperf.layers.transformer_norm import normalize_last_axis


def layer_normalize(layer: keras.layers.LayerNormalization, inputs: Any) -> Any:
    rank = len(inputs.shape)
    is_last = [axis % rank for axis in keras.tree.flatten(layer.axis)] == [rank - 1]
    is_plain = is_last and not layer.rms_scaling and layer.variable_dtype != "float64"
    has_route = inputs.shape[-1] is not None and (routes.on_cpu() or routes.tries("layer_norm"))
    if not (is_plain and has_route and routes.is_dense(inputs) and routes.takes(inputs)):
        return keras.layers.LayerNormalization.call(layer, inputs)
    gamma = layer.gamma if layer.scale else ops.ones(inputs.shape[-1:], "float32")
    beta = layer.beta if layer.center else ops.zeros(inputs.shape[-1:], "float32")
    return ops.cast(normalize_last_axis(inputs, gamma, beta, layer.epsilon), layer.compute_dtype)


def dropout(layer: keras.layers.Dropout, inputs: Any, training: bool | None = False) -> Any:
    if training and 0 < layer.rate < 1 and layer.noise_shape is None:
        dropped = hashed_dropout(inputs, layer.rate, layer.seed_generator)
        if dropped is not None:
            return dropped
    return keras.layers.Dropout.call(layer, inputs, training=training)


def activate(layer: keras.layers.Activation | keras.layers.ReLU, inputs: Any) -> Any:
    if isinstance(layer, keras.layers.ReLU):
        is_plain = layer.max_value is None and not (layer.negative_slope or layer.threshold)
    else:
        is_plain = layer.activation is keras.activations.relu
    if not (is_plain and routes.tries("batch_norm") and routes.is_dense(inputs)):
        return type(layer).call(layer, inputs)
    from kerasperf.layers.gpu.relu import relu

    return relu(inputs)
