"""The Transformer's token table and its pre-norm encoder and decoder blocks."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.attention import CrossAttention, KeysAndValues, SelfAttention
from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.matmul import project, score_rows
from kerasperf.layers.transformer_norm import LayerNorm


class BlockShape(NamedTuple):
    """What all the blocks of one model have in common."""

    width: int
    hidden_width: int
    heads: int
    dropout: float
    attention_dropout: float
    relu_dropout: float


class TokenTable(keras.layers.Layer):
    """A vector for each token: an embedding, an output projection, or both. Id 0 is padding."""

    def __init__(self, vocabulary_size: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.RandomNormal(stddev=width**-0.5)
        self.table = self.add_weight((vocabulary_size, width), start, autocast=False, name="table")
        self.built = True

    def call(self, ids: Any, first_position: Any = 0, positions: Any = None) -> Any:
        """Embeds (batch, length) ids, and adds the signal of `positions`, or else of their own."""
        width = self.table.shape[1]
        steps = ops.arange(ops.shape(ids)[1], dtype="int32") + first_position
        rates = (1e4 ** -np.linspace(0, 1, width // 2)).astype("float32")
        angles = ops.cast(steps, "float32")[:, None] * rates
        signal = ops.concatenate([ops.sin(angles), ops.cos(angles)], axis=1)
        if positions is not None:
            signal = ops.take(signal, positions, axis=0)
        return ops.cast(self._scaled_rows(ids) + signal, self.compute_dtype)

    def vectors(self, ids: Any) -> Any:
        """Embeds ids with no signal of their positions."""
        return ops.cast(self._scaled_rows(ids), self.compute_dtype)

    def _scaled_rows(self, ids: Any) -> Any:
        # Rows are taken before any cast, which would make the table's gradient dense.
        rows = routes.wide(ops.take(self.table, ids, axis=0))
        return rows * (
            ops.cast(ops.not_equal(ids, 0), "float32")[..., None] * rows.shape[-1] ** 0.5
        )

    def logits(self, states: Any) -> Any:
        if len(states.shape) == 2:  # one position of each hypothesis
            return score_rows(states, self.table)
        return project(states, self.table, transpose=True)


class FeedForward(keras.layers.Layer):
    """Two dense layers around a ReLU."""

    def __init__(self, width: int, hidden_width: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hidden_kernel = self.add_weight(
            (width, hidden_width), "glorot_uniform", autocast=False, name="hidden_kernel"
        )
        self.hidden_bias = self.add_weight((hidden_width,), "zeros", name="hidden_bias")
        self.output_kernel = self.add_weight(
            (hidden_width, width), "glorot_uniform", autocast=False, name="output_kernel"
        )
        self.output_bias = self.add_weight((width,), "zeros", name="output_bias")
        self.dropout = CheapDropout(dropout, dtype=self.dtype_policy, name="dropout")
        self.built = True

    def call(self, inputs: Any, training: bool | None = False) -> Any:
        rows = ops.reshape(inputs, (-1, inputs.shape[-1]))
        hidden = ops.relu(ops.add(project(rows, self.hidden_kernel), self.hidden_bias))
        hidden = self.dropout(hidden, training=training)
        outputs = ops.add(project(hidden, self.output_kernel), self.output_bias)
        return ops.reshape(outputs, ops.shape(inputs))


class _Block(keras.layers.Layer):
    def __init__(self, shape: BlockShape, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)  # an attention bias must stay float32
        width, policy = shape.width, self.dtype_policy
        self.attention_norm = LayerNorm(width, dtype=policy, name="attention_norm")
        self.attention = SelfAttention(
            width, shape.heads, shape.attention_dropout, dtype=policy, name="attention"
        )
        self.feed_forward_norm = LayerNorm(width, dtype=policy, name="feed_forward_norm")
        self.feed_forward = FeedForward(
            width, shape.hidden_width, shape.relu_dropout, dtype=policy, name="feed_forward"
        )
        self.dropout = CheapDropout(shape.dropout, dtype=policy, name="dropout")

    def _add_attention(self, states: Any, bias: Any, training: Any) -> Any:
        change = self.attention(self.attention_norm(states), bias, training=training)
        return states + self.dropout(change, training=training)

    def _add_feed_forward(self, states: Any, training: Any) -> Any:
        change = self.feed_forward(self.feed_forward_norm(states), training=training)
        return states + self.dropout(change, training=training)


class EncoderBlock(_Block):
    """Self-attention, then a feed-forward network."""

    def __init__(self, shape: BlockShape, **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        self.built = True

    def call(self, states: Any, bias: Any, training: bool | None = False) -> Any:
        return self._add_feed_forward(self._add_attention(states, bias, training), training)


class DecoderBlock(_Block):
    """Self-attention, attention to the source, then a feed-forward network."""

    def __init__(self, shape: BlockShape, **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        width, policy = shape.width, self.dtype_policy
        self.source_norm = LayerNorm(width, dtype=policy, name="source_norm")
        self.source_attention = CrossAttention(
            width, shape.heads, shape.attention_dropout, dtype=policy, name="source_attention"
        )
        self.built = True

    def call(
        self,
        states: Any,
        bias: Any,
        source: KeysAndValues,
        source_bias: Any,
        training: bool | None = False,
    ) -> Any:
        states = self._add_attention(states, bias, training)
        states = self._add_source(states, source, source_bias, training)
        return self._add_feed_forward(states, training)

    def extend(
        self, states: Any, past: KeysAndValues, bias: Any, source: KeysAndValues, source_bias: Any
    ) -> tuple[Any, KeysAndValues]:
        """Computes one more position of each hypothesis from the keys and values of its past.

        `states` is (sentences * beams, 1, width). `source` has one entry a sentence: its beams
        attend to it as the positions of one sequence would, so it is never copied for them.
        """
        change, past = self.attention.extend(self.attention_norm(states), past, bias)
        by_sentence = (ops.shape(source_bias)[0], -1, states.shape[-1])
        beams = ops.reshape(states + change, by_sentence)
        beams = self._add_feed_forward(self._add_source(beams, source, source_bias, False), False)
        return ops.reshape(beams, ops.shape(states)), past

    def _add_source(self, states: Any, source: KeysAndValues, bias: Any, training: Any) -> Any:
        change = self.source_attention(self.source_norm(states), source, bias, training=training)
        return states + self.dropout(change, training=training)
