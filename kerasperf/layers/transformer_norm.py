"""Layer normalization in float32, with a short backward pass."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes

EPSILON = 1e-6


class LayerNorm(keras.layers.Layer):
    """Normalizes the last axis. Squares are taken in float32, so any float16 input is safe."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gamma = self.add_weight((width,), "ones", autocast=False, name="gamma")
        self.beta = self.add_weight((width,), "zeros", autocast=False, name="beta")
        self.built = True

    def call(self, inputs: Any) -> Any:
        return normalize_last_axis(inputs, self.gamma, self.beta, EPSILON)


def normalize_last_axis(inputs: Any, gamma: Any, beta: Any, epsilon: float) -> Any:
    gamma, beta = (ops.reshape(routes.wide(weight), (1, -1)) for weight in (gamma, beta))
    if routes.tries("layer_norm"):
        from kerasperf.layers.gpu.normalization import layer_norm

        return layer_norm(inputs, gamma[0], beta[0], epsilon)

    def standardized(rows: Any) -> tuple[Any, Any]:
        centered = rows - _row_mean(rows)
        inverse = ops.rsqrt(_row_mean(centered * centered) + epsilon)
        return centered * inverse, inverse

    @ops.custom_gradient
    def normalize(rows: Any, gamma: Any, beta: Any) -> tuple[Any, Any]:
        def gradient(upstream: Any) -> tuple[Any, Any, Any]:
            # From the inputs, so that it has a gradient itself. The compiler merges the repeat.
            unit, inverse = standardized(rows)
            upstream = ops.convert_to_tensor(upstream)
            scaled = upstream * gamma
            of_rows = (scaled - _row_mean(scaled) - unit * _row_mean(scaled * unit)) * inverse
            return of_rows, ops.sum(upstream * unit, axis=0)[None], ops.sum(upstream, axis=0)[None]

        return standardized(rows)[0] * gamma + beta, gradient

    rows = ops.cast(ops.reshape(inputs, (-1, inputs.shape[-1])), "float32")
    return ops.reshape(ops.cast(normalize(rows, gamma, beta), inputs.dtype), ops.shape(inputs))


def _row_mean(rows: Any) -> Any:
    return ops.mean(rows, axis=1, keepdims=True)
