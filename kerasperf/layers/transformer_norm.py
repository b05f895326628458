"""Layer normalization in float32, with a short backward pass."""

from typing import Any

import keras
from keras import ops

EPSILON = 1e-6


class LayerNorm(keras.layers.Layer):
    """Normalizes the last axis. Squares are taken in float32, so any float16 input is safe."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gamma = self.add_weight((width,), "ones", autocast=False, name="gamma")
        self.beta = self.add_weight((width,), "zeros", autocast=False, name="beta")
        self.built = True

    def call(self, inputs: Any) -> Any:
        rows = ops.cast(ops.reshape(inputs, (-1, inputs.shape[-1])), "float32")
        gamma, beta = ops.reshape(self.gamma, (1, -1)), ops.reshape(self.beta, (1, -1))
        outputs = ops.custom_gradient(_normalize)(rows, gamma, beta)
        return ops.reshape(ops.cast(outputs, inputs.dtype), ops.shape(inputs))


def _normalize(rows: Any, gamma: Any, beta: Any) -> tuple[Any, Any]:
    centered = rows - _row_mean(rows)
    inverse = ops.rsqrt(_row_mean(centered * centered) + EPSILON)
    unit = centered * inverse

    def gradient(upstream: Any) -> tuple[Any, Any, Any]:
        scaled = upstream * gamma
        of_rows = (scaled - _row_mean(scaled) - unit * _row_mean(scaled * unit)) * inverse
        return of_rows, ops.sum(upstream * unit, axis=0)[None], ops.sum(upstream, axis=0)[None]

    return unit * gamma + beta, gradient


def _row_mean(rows: Any) -> Any:
    return ops.mean(rows, axis=1, keepdims=True)
