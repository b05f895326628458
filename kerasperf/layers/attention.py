"""Multi-head attention without biases, whose scores and softmax are float32.

Keys and values are laid out as (batch, heads, length, width / heads). A `bias` is float32, is
added to the scores, and broadcasts to (batch, heads, queries, keys).
"""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.matmul import matmul, project

# Below any score of float16 vectors, yet finite: a row with every key hidden stays finite.
_HIDDEN = -1e30

KeysAndValues = tuple[Any, Any]


def hiding(is_hidden: Any) -> Any:
    """The bias that hides these keys."""
    return ops.cast(is_hidden, "float32") * _HIDDEN


def padding_bias(is_real: Any) -> Any:
    """Hides the keys where `is_real`, of shape (batch, keys), is false."""
    return hiding(ops.logical_not(is_real))[:, None, None, :]


def causal_bias(queries: Any, keys: Any = None) -> Any:
    """Hides from each of so many positions those after it."""
    of_keys = ops.arange(queries if keys is None else keys, dtype="int32")
    return hiding(of_keys[None, :] > ops.arange(queries, dtype="int32")[:, None])


def sentence_bias(of_queries: Any, of_keys: Any) -> Any:
    """Hides other sentences' keys. Both are (batch, length) numbers of sentences."""
    return hiding(ops.not_equal(of_queries[:, None, :, None], of_keys[:, None, None, :]))


class _Attention(keras.layers.Layer):
    def __init__(self, width: int, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)  # a bias must stay float32
        self.width = width
        self.heads = heads
        self.dropout = CheapDropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.output_kernel = self._add_kernel("output_kernel", 1)

    def _add_kernel(self, name: str, parts: int) -> keras.Variable:
        """`parts` square projections side by side, each as Glorot would start it alone."""
        start = keras.initializers.VarianceScaling(1.0, "fan_in", "uniform")
        return self.add_weight((self.width, parts * self.width), start, autocast=False, name=name)

    def _project_heads(self, inputs: Any, kernel: keras.Variable) -> list[Any]:
        batch, length, _ = ops.shape(inputs)
        parts = kernel.shape[1] // self.width
        shape = (batch, length, parts, self.heads, self.width // self.heads)
        projected = ops.reshape(project(inputs, kernel), shape)
        return ops.unstack(ops.transpose(projected, (2, 0, 3, 1, 4)), parts)

    def _attend(self, queries: Any, keys: Any, values: Any, bias: Any, training: Any) -> Any:
        batch, _, length, depth = ops.shape(queries)
        mixed = self._fused(queries, keys, values, bias, training)
        if mixed is None:
            wide = ops.cast(queries, "float32"), ops.cast(keys, "float32")
            scores = matmul(*wide, transpose_b=True) * depth**-0.5
            weights = ops.softmax(scores if bias is None else scores + bias)
            weights = ops.cast(self.dropout(weights, training=training), values.dtype)
            mixed = ops.transpose(matmul(weights, values), (0, 2, 1, 3))
        return project(ops.reshape(mixed, (batch, length, self.width)), self.output_kernel)

    def _fused(self, queries: Any, keys: Any, values: Any, bias: Any, training: Any) -> Any:
        if not routes.tries_attention():
            return None
        from kerasperf.layers.gpu.attention import attend

        rate = self.dropout.rate if training else 0
        queries, keys, values = (ops.swapaxes(tensor, 1, 2) for tensor in (queries, keys, values))
        seed = self.dropout.seed_generator if rate else None
        return attend(queries, keys, values, bias, rate, seed)


class SelfAttention(_Attention):
    """Attention of a sequence to itself. One product gives the queries, keys and values."""

    def __init__(self, width: int, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(width, heads, dropout, **kwargs)
        self.kernel = self._add_kernel("kernel", 3)
        self.built = True

    def call(self, inputs: Any, bias: Any, training: bool | None = False) -> Any:
        queries, keys, values = self._project_heads(inputs, self.kernel)
        return self._attend(queries, keys, values, bias, training)

    def extend(self, inputs: Any, past: KeysAndValues, bias: Any) -> tuple[Any, KeysAndValues]:
        """Attends from one more position, (batch, 1, width), and adds it to `past`."""
        queries, keys, values = self._project_heads(inputs, self.kernel)
        keys = ops.concatenate([past[0], keys], axis=2)
        values = ops.concatenate([past[1], values], axis=2)
        return self._attend(queries, keys, values, bias, False), (keys, values)


class CrossAttention(_Attention):
    """Attention to another sequence, whose keys and values can be computed once and reused."""

    def __init__(self, width: int, heads: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(width, heads, dropout, **kwargs)
        self.query_kernel = self._add_kernel("query_kernel", 1)
        self.memory_kernel = self._add_kernel("memory_kernel", 2)
        self.built = True

    def keys_and_values(self, memory: Any) -> KeysAndValues:
        keys, values = self._project_heads(memory, self.memory_kernel)
        return keys, values

    def call(
        self, inputs: Any, memory: KeysAndValues, bias: Any, training: bool | None = False
    ) -> Any:
        (queries,) = self._project_heads(inputs, self.query_kernel)
        return self._attend(queries, memory[0], memory[1], bias, training)
