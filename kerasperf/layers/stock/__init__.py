"""Faster `call` functions for instances of Keras's own classes. `kp.accelerate` installs them."""

import types
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.backend import internals
from kerasperf.layers import convolution, normalization, pooling
from kerasperf.layers.stock import attention, dense, depthwise, elementwise

_CALLS: dict[type, Callable[..., Any]] = {
    keras.layers.AveragePooling2D: pooling.pool,
    keras.layers.BatchNormalization: normalization.batch_normalize,
    keras.layers.Conv1D: convolution.convolve,
    keras.layers.Conv2D: convolution.convolve,
    keras.layers.Dense: dense.dense,
    keras.layers.DepthwiseConv1D: depthwise.convolve,
    keras.layers.DepthwiseConv2D: depthwise.convolve,
    keras.layers.Dropout: elementwise.dropout,
    keras.layers.EinsumDense: dense.einsum_dense,
    keras.layers.LayerNormalization: elementwise.layer_normalize,
    keras.layers.MaxPooling2D: pooling.pool,
}
KINDS = (*_CALLS, keras.layers.MultiHeadAttention)
_ACTIVATIONS = (keras.layers.Activation, keras.layers.ReLU)  # whose function may have no config


def speed_up(layer: keras.Layer) -> None:
    """The layer keeps its class, and so what it saves. A method that the user has set stays."""
    if type(layer) is keras.layers.MultiHeadAttention:
        vars(layer).setdefault(internals.ATTENDS, types.MethodType(attention.attend, layer))
    elif type(layer) in _ACTIVATIONS:
        vars(layer).setdefault("call", types.MethodType(elementwise.activate, layer))
    elif type(layer) in _CALLS:
        vars(layer).setdefault("call", types.MethodType(_CALLS[type(layer)], layer))
