"""What a translation model provides, so that it can be trained, searched and exported."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from kerasperf.models.serving import SequenceModel

# For each value of `sharing`: the source's table first, and the output projection's last.
TABLES = {
    "all": ("embedding",),
    "embeddings": ("embedding", "projection"),
    "none": ("source_embedding", "target_embedding", "projection"),
}


class TranslationModel(SequenceModel):
    """An encoder-decoder that gives, for each target token, logits from the tokens before it.

    Its input is `(source_ids, target_ids)`, each (batch, length) and padded on the right with 0.
    The model shifts the target itself, so the same ids are the labels. A subclass sets
    `vocabulary_size` and implements `encode`, `decode`, `logits`, `extend` and `search_specs`.

    The *memory* is what the decoder reads of the source, and the *past* is what it keeps of the
    tokens so far. Each is a list of tuples of tensors, whose first axis is the batch.

    Attributes:
        takes_packed_rows: Whether its `call` takes rows of several sentences.
        past_grows: Whether axis 2 of the past gains an entry with each token. Otherwise the past
            has one size, and starts as zeros.
    """

    vocabulary_size: int
    takes_packed_rows: ClassVar[bool] = False
    past_grows: ClassVar[bool] = False

    def call(self, inputs: Sequence[Any], training: bool | None = False) -> Any:
        source_ids, target_ids = (ops.cast(ids, "int32") for ids in inputs)
        source = self.encode(source_ids, training)
        return self.logits(self.decode(shifted(target_ids), *source, training))

    def encode(self, ids: Any, training: bool | None = False) -> tuple[Any, Any]:
        """Returns the memory, and a float32 bias (batch, 1, 1, length) that hides its padding."""
        raise NotImplementedError

    def decode(
        self, previous_ids: Any, source: Any, source_bias: Any, training: bool | None = False
    ) -> Any:
        """Returns the decoder's state at every position. `previous_ids` begin with a 0."""
        raise NotImplementedError

    def logits(self, states: Any) -> Any:
        """Scores every token of the vocabulary from the decoder's states."""
        raise NotImplementedError

    def extend(
        self, last_ids: Any, past: Any, source: Any, source_bias: Any, known: Any = None
    ) -> tuple[Any, Any]:
        """`decode` for one more position. Returns its state, and the past after it.

        `last_ids` is (sentences * beams, 1), and the memory has one entry a sentence. If `known`
        is given, only that many of a growing past's last entries are real.
        """
        raise NotImplementedError

    def search_specs(self) -> tuple[Any, Any]:
        """The memory and the past as `keras.KerasTensor`s, with None for the sizes that vary."""
        raise NotImplementedError

    def first_past(self, sentences: Any) -> Any:
        """The past of so many sentences before their first token."""

        def empty(spec: keras.KerasTensor) -> Any:
            return ops.zeros((sentences, *(size or 0 for size in spec.shape[1:])), spec.dtype)

        return keras.tree.map_structure(empty, self.search_specs()[1])

    def _serving_inputs(self) -> tuple[Any, ...]:
        names = ("source_ids", "target_ids")
        return tuple(keras.InputSpec("int32", (None, None), name=name) for name in names)

    def compute_output_spec(self, inputs: Sequence[Any], training: Any = False) -> Any:
        return keras.KerasTensor((*inputs[1].shape, self.vocabulary_size), self.compute_dtype)

    def _config_of(self, *arguments: str) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            **{argument: getattr(self, argument) for argument in arguments},
        }


def shifted(ids: Any) -> Any:
    """Each position's token before it, with a 0 first."""
    return ops.pad(ids[:, :-1], ((0, 0), (1, 0)))
