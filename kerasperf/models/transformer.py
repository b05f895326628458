"""The Transformer of Vaswani et al. (2017), with layer norm before each sublayer."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasperf.layers.attention import KeysAndValues, causal_bias, padding_bias, sentence_bias
from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.transformer import BlockShape, DecoderBlock, EncoderBlock, TokenTable
from kerasperf.layers.transformer_norm import LayerNorm
from kerasperf.models.translator import TABLES, TranslationModel, shifted
from kerasperf.runtime.errors import InputError, check_choice, check_count


@keras.saving.register_keras_serializable(package="kerasperf")
class Transformer(TranslationModel):
    """An encoder-decoder that gives, for each target token, logits from the tokens before it.

    Its input is `(source_ids, target_ids)`, each (batch, length) and padded on the right with 0.
    The model shifts the target itself, so the same ids are the labels:

        model = kp.models.create("transformer_tiny", vocabulary_size=4000)
        model.compile("adam", kp.models.TokenCrossentropy())
        model.fit((source_ids, target_ids), target_ids)

    A row may hold several sentences. Two more inputs then give, for each source and each target
    token, the number of its sentence in the row: 1, 2, ..., and 0 for padding. Each sentence gets
    the logits that it would get alone.

    The logits, (batch, target length, vocabulary_size), have the compute dtype.

    Args:
        vocabulary_size: Tokens in the joint vocabulary.
        width: The size of each token's vector.
        hidden_width: The size of the feed-forward networks' hidden layer.
        heads: Attention heads.
        depth: Blocks in the encoder, and in the decoder.
        dropout: The rate on the embeddings and on each sublayer's output.
        attention_dropout: The rate on the attention weights.
        relu_dropout: The rate in the feed-forward networks.
        sharing: "all" makes one matrix both embeddings and the output projection. "embeddings"
            gives the projection its own, and "none" makes three. A matrix that is only looked
            up has a sparse gradient.
    """

    takes_packed_rows = True
    past_grows = True

    def __init__(
        self,
        vocabulary_size: int = 32768,
        width: int = 512,
        hidden_width: int = 2048,
        heads: int = 8,
        depth: int = 6,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        relu_dropout: float = 0.1,
        sharing: str = "all",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        shape = BlockShape(width, hidden_width, heads, dropout, attention_dropout, relu_dropout)
        _check(shape)
        check_count("vocabulary_size", vocabulary_size, 4)
        check_count("depth", depth)
        check_choice("sharing", sharing, TABLES)
        self.vocabulary_size = vocabulary_size
        self.width = width
        self.hidden_width = hidden_width
        self.heads = heads
        self.depth = depth
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.relu_dropout = relu_dropout
        self.sharing = sharing

        policy = self.dtype_policy
        names = TABLES[sharing]
        self.tables = [TokenTable(vocabulary_size, width, dtype=policy, name=n) for n in names]
        self.embedding_dropout = CheapDropout(dropout, dtype=policy, name="embedding_dropout")
        self.encoder = [EncoderBlock(shape, dtype=policy, name=f"encoder{i}") for i in range(depth)]
        self.encoder_norm = LayerNorm(width, dtype=policy, name="encoder_norm")
        self.decoder = [DecoderBlock(shape, dtype=policy, name=f"decoder{i}") for i in range(depth)]
        self.decoder_norm = LayerNorm(width, dtype=policy, name="decoder_norm")
        self.built = True

    def call(self, inputs: Sequence[Any], training: bool | None = False) -> Any:
        source_ids, target_ids, *numbers = (ops.cast(ids, "int32") for ids in inputs)
        in_source, in_target = numbers or (None, None)
        source, source_bias = self.encode(source_ids, training, in_source)
        previous_ids = shifted(target_ids)
        if numbers:
            previous_ids = ops.where(ops.equal(shifted(in_target), in_target), previous_ids, 0)
            source_bias = sentence_bias(in_target, in_source)
        return self.logits(self.decode(previous_ids, source, source_bias, training, in_target))

    def encode(
        self, ids: Any, training: bool | None = False, sentences: Any = None
    ) -> tuple[list[KeysAndValues], Any]:
        """Returns the source's keys and values for each decoder block, and its padding bias."""
        is_real = ops.not_equal(ids, 0)
        bias = padding_bias(is_real)
        within = bias if sentences is None else sentence_bias(sentences, sentences)
        states = self.tables[0](ids, positions=_positions(sentences))
        states = self.embedding_dropout(states, training=training)
        for block in self.encoder:
            states = block(states, within, training=training)
        # With zeros at the padding, an empty source gives the same however far it is padded.
        memory = self.encoder_norm(states) * ops.cast(is_real, states.dtype)[..., None]
        return [block.source_attention.keys_and_values(memory) for block in self.decoder], bias

    def decode(
        self,
        previous_ids: Any,
        source: Sequence[KeysAndValues],
        source_bias: Any,
        training: bool | None = False,
        sentences: Any = None,
    ) -> Any:
        """Returns the decoder's state at every position. `previous_ids` begin with a 0."""
        # Padding follows every real token, so hiding the future hides it too.
        bias = causal_bias(ops.shape(previous_ids)[1])
        if sentences is not None:
            bias = bias + sentence_bias(sentences, sentences)
        states = self._target_table(previous_ids, positions=_positions(sentences))
        states = self.embedding_dropout(states, training=training)
        for block, memory in zip(self.decoder, source, strict=True):
            states = block(states, bias, memory, source_bias, training=training)
        return states

    def extend(
        self,
        last_ids: Any,
        past: Sequence[KeysAndValues],
        source: Sequence[KeysAndValues],
        source_bias: Any,
        known: Any = None,
    ) -> tuple[Any, list[KeysAndValues]]:
        """`decode` for one more position. Returns its state, and each block's longer past.

        `last_ids` is (sentences * beams, 1), and `source` has one entry a sentence. If `known` is
        given, only that many of the past's last positions are real.
        """
        room, bias = ops.shape(past[0][0])[2], None
        if known is not None:
            bias = padding_bias(ops.arange(room + 1, dtype="int32")[None] >= room - known)
        states = self._target_table(last_ids, first_position=room if known is None else known)
        longer = []
        for block, own, memory in zip(self.decoder, past, source, strict=True):
            states, own = block.extend(states, own, bias, memory, source_bias)
            longer.append(own)
        return states, longer

    def logits(self, states: Any) -> Any:
        """Scores every token of the vocabulary from the decoder's states."""
        return self.tables[-1].logits(self.decoder_norm(states))

    @property
    def _target_table(self) -> TokenTable:
        return self.tables[1 if self.sharing == "none" else 0]

    def search_specs(self) -> tuple[Any, Any]:
        shape = (None, self.heads, None, self.width // self.heads)
        blocks = [(keras.KerasTensor(shape, self.compute_dtype),) * 2] * self.depth
        return blocks, blocks

    def get_config(self) -> dict[str, Any]:
        return self._config_of("vocabulary_size", "depth", "sharing", *BlockShape._fields)


def _positions(sentences: Any) -> Any:
    """Each token's place in its own sentence."""
    if sentences is None:
        return None
    steps = ops.arange(ops.shape(sentences)[1], dtype="int32")
    is_same = ops.equal(sentences[:, :, None], sentences[:, None, :])
    return ops.sum(ops.cast(ops.logical_and(is_same, steps < steps[:, None]), "int32"), axis=2)


def _check(shape: BlockShape) -> None:
    check_count("width", shape.width, 4)
    check_count("hidden_width", shape.hidden_width)
    check_count("heads", shape.heads)
    if shape.width % 2 or shape.width % shape.heads:
        raise InputError(
            "`width` must be even and a multiple of `heads`. "
            f"Received: width={shape.width}, heads={shape.heads}."
        )
    for argument in ("dropout", "attention_dropout", "relu_dropout"):
        rate = getattr(shape, argument)
        if not 0 <= rate < 1:
            raise InputError(f"`{argument}` must be at least 0 and under 1. Received: {rate!r}.")
