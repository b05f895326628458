"""GNMT (Wu et al., 2016): stacked LSTMs with attention."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers import routes
from kerasperf.layers.attention import padding_bias
from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.matmul import matmul, project
from kerasperf.layers.recurrent import LSTM, reverse
from kerasperf.layers.transformer import TokenTable
from kerasperf.models.translator import TABLES, TranslationModel
from kerasperf.runtime.errors import InputError, check_choice, check_count

_FIRST_RESIDUAL = 2  # from the third layer on, a layer's input is added to its output


class AdditiveAttention(keras.layers.Layer):
    """Scores a source position as `v . tanh(query + key)`, in float32."""

    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)  # a bias must stay float32

        def weight(name: str, shape: tuple[int, ...], start: str) -> keras.Variable:
            return self.add_weight(shape, start, autocast=False, name=name)

        self.query_kernel = weight("query_kernel", (width, width), "glorot_uniform")
        self.key_kernel = weight("key_kernel", (width, width), "glorot_uniform")
        self.key_bias = weight("key_bias", (width,), "zeros")
        self.scorer = weight("scorer", (width,), "glorot_uniform")
        self.built = True

    def keys(self, values: Any) -> Any:
        return ops.cast(project(values, self.key_kernel), "float32") + routes.wide(self.key_bias)

    def call(self, states: Any, keys: Any, values: Any, bias: Any) -> Any:
        queries = ops.cast(project(states, self.query_kernel), "float32")
        hidden = ops.tanh(queries[:, :, None] + keys[:, None])
        scores = project(hidden, ops.expand_dims(self.scorer, 1))[..., 0]
        return matmul(ops.cast(ops.softmax(scores + bias[:, 0]), values.dtype), values)


@keras.saving.register_keras_serializable(package="kerasperf")
class GNMT(TranslationModel):
    """An encoder and a decoder of LSTMs, joined by additive attention.

    The encoder's first layer reads both ways. The decoder's first layer asks the attention, and
    the answer is an input of each layer above it at the same position. No layer thus waits for
    one above, and each runs over a whole sentence at once.

        model = kp.models.create("gnmt_tiny", vocabulary_size=4000)
        model.compile("adam", kp.models.TokenCrossentropy())
        model.fit((source_ids, target_ids), target_ids)

    Args:
        vocabulary_size: Tokens in the joint vocabulary.
        width: The size of each token's vector, and of each LSTM.
        depth: Layers in the encoder, and in the decoder. At least 2.
        dropout: The rate on each LSTM's input.
        sharing: As for `Transformer`.
    """

    def __init__(
        self,
        vocabulary_size: int = 32768,
        width: int = 1024,
        depth: int = 4,
        dropout: float = 0.2,
        sharing: str = "all",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_count("vocabulary_size", vocabulary_size, 4)
        check_count("width", width)
        check_count("depth", depth, 2)
        check_choice("sharing", sharing, TABLES)
        if not 0 <= dropout < 1:
            raise InputError(f"`dropout` must be at least 0 and under 1. Received: {dropout!r}.")
        self.vocabulary_size = vocabulary_size
        self.width = width
        self.depth = depth
        self.dropout = dropout
        self.sharing = sharing

        policy = self.dtype_policy

        def lstm(name: str, inputs: int) -> LSTM:
            return LSTM(inputs * width, width, dtype=policy, name=name)

        self.tables = [
            TokenTable(vocabulary_size, width, dtype=policy, name=name) for name in TABLES[sharing]
        ]
        self.input_dropout = CheapDropout(dropout, dtype=policy, name="dropout")
        self.backward = lstm("encoder0_backward", 1)
        self.encoder = [lstm(f"encoder{i}", 2 if i == 1 else 1) for i in range(depth)]
        self.attention = AdditiveAttention(width, dtype=policy, name="attention")
        self.decoder = [lstm(f"decoder{i}", 2 if i else 1) for i in range(depth)]
        self.built = True

    def encode(self, ids: Any, training: bool | None = False) -> tuple[Any, Any]:
        is_real = ops.not_equal(ids, 0)
        lengths = ops.sum(ops.cast(is_real, "int32"), axis=1)
        words = self.input_dropout(self.tables[0].vectors(ids), training=training)
        backward = reverse(self.backward(reverse(words, lengths)), lengths)
        states = ops.concatenate([self.encoder[0](words), backward], axis=-1)
        for number, layer in enumerate(self.encoder[1:], 1):
            outputs = layer(self.input_dropout(states, training=training))
            states = states + outputs if number >= _FIRST_RESIDUAL else outputs
        # With zeros at the padding, an empty source gives the same however far it is padded.
        values = states * ops.cast(is_real, states.dtype)[..., None]
        return [(self.attention.keys(values), values)], padding_bias(is_real)

    def decode(
        self, previous_ids: Any, source: Any, source_bias: Any, training: bool | None = False
    ) -> Any:
        def run(number: int, inputs: Any) -> Any:
            return self.decoder[number](self.input_dropout(inputs, training=training))

        return self._through_decoder(run, previous_ids, source, source_bias)

    def extend(
        self, last_ids: Any, past: Any, source: Any, source_bias: Any, known: Any = None
    ) -> tuple[Any, Any]:
        after = list(past)

        def run(number: int, inputs: Any) -> Any:
            after[number] = self.decoder[number].step(inputs[:, 0], past[number])
            return ops.cast(after[number][0], inputs.dtype)[:, None]

        return self._through_decoder(run, last_ids, source, source_bias), after

    def _through_decoder(self, run: Any, ids: Any, source: Any, source_bias: Any) -> Any:
        """`run(number, inputs)` gives the outputs of the decoder's layer of that number."""
        states = run(0, self.tables[1 if self.sharing == "none" else 0].vectors(ids))
        # A sentence's beams ask as the positions of one sequence would.
        queries = ops.reshape(states, (ops.shape(source_bias)[0], -1, self.width))
        context = self.attention(queries, *source[0], source_bias)
        context = ops.reshape(context, (*ops.shape(ids), self.width))
        for number in range(1, self.depth):
            outputs = run(number, ops.concatenate([states, context], axis=-1))
            states = states + outputs if number >= _FIRST_RESIDUAL else outputs
        return states

    def logits(self, states: Any) -> Any:
        return self.tables[-1].logits(states)

    def search_specs(self) -> tuple[Any, Any]:
        keys, values = (
            keras.KerasTensor((None, None, self.width), dtype)
            for dtype in ("float32", self.compute_dtype)
        )
        state = keras.KerasTensor((None, self.width), "float32")
        return [(keys, values)], [(state, state)] * self.depth

    def get_config(self) -> dict[str, Any]:
        return self._config_of("vocabulary_size", "width", "depth", "dropout", "sharing")
