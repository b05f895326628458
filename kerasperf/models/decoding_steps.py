"""The model's side of a search: the likeliest next tokens of each hypothesis."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.layers.tracing import trace_once
from kerasperf.models.transformer import Transformer


class Decoder:
    """A model's encoder and its decoding step, each traced once for every batch and length.

    Args:
        model: The model.
        candidates: How many next tokens a step proposes for each hypothesis. Never padding.
        cache: Whether a step reuses the keys and values of the positions before it.
    """

    def __init__(self, model: Transformer, candidates: int, *, cache: bool) -> None:
        self._model = model
        self._candidates = min(candidates, model.vocabulary_size - 1)
        self._cache = cache
        ids = keras.KerasTensor((None, None), "int32")
        rows = keras.KerasTensor((None,), "int32")
        shape = (None, model.heads, None, model.width // model.heads)
        blocks = [(keras.KerasTensor(shape, model.compute_dtype),) * 2] * model.depth
        source = (blocks, keras.KerasTensor((None, 1, 1, None), "float32"))
        self._encode = trace_once(self._encode_sources, ids)
        self.select = trace_once(_take_rows, source, rows)
        self.step = trace_once(self._step, ids, rows, blocks if cache else [], source)

    def start(self, source_ids: np.ndarray) -> "Hypotheses":
        """Encodes the sources, and gives each one empty hypothesis."""
        return Hypotheses(self, len(source_ids), *self._encode(source_ids))

    def _encode_sources(self, ids: Any) -> tuple[Any, Any]:
        blocks, bias = self._model.encode(ids)
        no_past = [(keys[:, :, :0], values[:, :, :0]) for keys, values in blocks]
        return (blocks, bias), no_past if self._cache else []

    def _step(self, prefixes: Any, parents: Any, past: Any, source: Any) -> tuple[Any, Any, Any]:
        model = self._model
        if self._cache:
            states, past = model.extend(prefixes[:, -1:], _take_rows(past, parents), *source)
        else:
            count = ops.shape(prefixes)[0]
            owners = ops.arange(count, dtype="int32") // (count // ops.shape(source[1])[0])
            states = model.decode(prefixes, *_take_rows(source, owners))
        logits = ops.cast(model.logits(states[:, -1]), "float32")
        log_probabilities, tokens = ops.top_k(ops.log_softmax(logits)[:, 1:], self._candidates)
        return log_probabilities, tokens + 1, past


class Hypotheses:
    """The live hypotheses of a batch: the same number for each sentence, all of one length."""

    def __init__(self, decoder: Decoder, sentences: int, source: Any, past: Any) -> None:
        self._decoder = decoder
        self._source = source
        self._past = past
        self._prefixes = np.zeros((sentences, 1, 1), "int32")  # the decoder starts from id 0
        self._parents = np.arange(sentences, dtype="int32")  # each hypothesis's row of the past

    @property
    def length(self) -> int:
        """The tokens that each hypothesis has so far."""
        return self._prefixes.shape[2] - 1

    def ids(self, sentence: int, beam: int) -> list[int]:
        return self._prefixes[sentence, beam, 1:].tolist()

    def next_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Log probabilities and ids, each (sentences, beams, candidates), likeliest first."""
        sentences, beams, length = self._prefixes.shape
        log_probabilities, tokens, self._past = self._decoder.step(
            self._prefixes.reshape(-1, length), self._parents, self._past, self._source
        )
        return (
            ops.convert_to_numpy(log_probabilities).reshape(sentences, beams, -1),
            ops.convert_to_numpy(tokens).reshape(sentences, beams, -1),
        )

    def advance(self, going: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        """Follows `next_tokens`: each new hypothesis is the beam `parents` and then `tokens`.

        Both are (sentences, new beams). The sentences where `going` is false are dropped.
        """
        kept = np.flatnonzero(going).astype("int32")
        self._parents = (kept[:, None] * self._prefixes.shape[1] + parents[kept]).ravel()
        self._parents = self._parents.astype("int32")
        prefixes = self._prefixes[kept[:, None], parents[kept]]
        self._prefixes = np.concatenate([prefixes, tokens[kept, :, None]], axis=2, dtype="int32")
        if 0 < len(kept) < len(going):
            self._source = self._decoder.select(self._source, kept)


def _take_rows(tensors: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda tensor: ops.take(tensor, rows, axis=0), tensors)
