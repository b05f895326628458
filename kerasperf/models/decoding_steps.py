"""The model's side of a search: the likeliest next tokens of each hypothesis."""

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.layers import tracing
from kerasperf.models.translator import TranslationModel
from kerasperf.runtime.errors import NonFiniteOutputsError


class Decoder:
    """A model's encoder and its decoding step, as graphs.

    Args:
        model: The model.
        beams: The most hypotheses that a sentence has.
        candidates: How many next tokens a step proposes for each hypothesis. Never padding.
        cache: Whether a step reuses what the model kept of the positions before it.
    """

    def __init__(
        self, model: TranslationModel, beams: int, candidates: int, *, cache: bool
    ) -> None:
        self._model = model
        self._candidates = min(candidates, model.vocabulary_size - 1)
        self._pads = tracing.compiles_each_shape()
        self.beams, self.cache, self.past_grows = beams, cache, model.past_grows
        ids = keras.KerasTensor((None, None), "int32")
        rows, position = keras.KerasTensor((None,), "int32"), keras.KerasTensor((), "int32")
        memory, past = model.search_specs()
        source = (memory, keras.KerasTensor((None, 1, 1, None), "float32"))
        with_weights = functools.partial(tracing.traced, reads=model.weights)
        self.encode = with_weights(self._encode, ids)
        self.select = tracing.traced(_take_rows, source, rows)
        self.step = with_weights(self._step, ids, position, rows, past if cache else [], source)

    def start(self, source_ids: np.ndarray) -> "Hypotheses":
        """Encodes the sources, and gives each one empty hypothesis."""
        return (PaddedHypotheses if self._pads else Hypotheses)(self, source_ids)

    def _encode(self, ids: Any) -> tuple[Any, Any]:
        no_past = self._model.first_past(ops.shape(ids)[0]) if self.cache else []
        return self._model.encode(ids), no_past

    def _step(self, ids: Any, position: Any, parents: Any, past: Any, source: Any) -> Any:
        """`ids` are the tokens at `position`, or with no cache all of them."""
        model = self._model
        if self.cache:
            known, (memory, bias) = position if self._pads else None, source
            states, past = model.extend(ids, _take_rows(past, parents), memory, bias, known)
            last = states[:, 0]
            if (
                self._pads and self.past_grows
            ):  # the oldest place is empty, and gives way to the new one
                past = keras.tree.map_structure(lambda tensor: tensor[:, :, 1:], past)
        else:
            count = ops.shape(ids)[0]
            owners = ops.arange(count, dtype="int32") // (count // ops.shape(source[1])[0])
            last = ops.take(model.decode(ids, *_take_rows(source, owners)), position, axis=1)
        logits = ops.cast(model.logits(last), "float32")
        log_probabilities, tokens = ops.top_k(ops.log_softmax(logits)[:, 1:], self._candidates)
        return log_probabilities, tokens + 1, past


class Hypotheses:
    """The live hypotheses of a batch: the same number for each sentence, all of one length."""

    def __init__(self, decoder: Decoder, source_ids: np.ndarray) -> None:
        self._decoder = decoder
        self._prefixes = np.zeros((len(source_ids), 1, 1), "int32")  # the decoder starts from id 0
        # Each hypothesis's row of the past, by sentence and beam.
        self._parents = np.arange(len(source_ids), dtype="int32")[:, None]
        self._source, self._past = decoder.encode(self._as_encoded(source_ids))

    @property
    def length(self) -> int:
        """The tokens that each hypothesis has so far."""
        return self._prefixes.shape[2] - 1

    def ids(self, sentence: int, beam: int) -> list[int]:
        return self._prefixes[sentence, beam, 1:].tolist()

    def next_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """Log probabilities and ids, each (sentences, beams, candidates), likeliest first."""
        sentences, beams, _ = self._prefixes.shape
        ids, parents = self._as_stepped(
            self._prefixes[..., -1:] if self._decoder.cache else self._prefixes
        )
        self._stride = parents.shape[1]
        *found, self._past = self._decoder.step(
            ids.reshape(parents.size, -1),
            np.int32(self.length),
            parents.ravel(),
            self._past,
            self._source,
        )
        scores, tokens = (ops.convert_to_numpy(x).reshape(*parents.shape, -1) for x in found)
        if np.isnan(scores[:sentences, :beams]).any():
            raise NonFiniteOutputsError("The model's outputs are not finite.")
        return scores[:sentences, :beams], tokens[:sentences, :beams]

    def advance(self, going: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> None:
        """Follows `next_tokens`: each new hypothesis is the beam `parents` and then `tokens`.

        Both are (sentences, new beams). The sentences where `going` is false are dropped.
        """
        kept = np.flatnonzero(going).astype("int32")
        self._parents = (kept[:, None] * self._stride + parents[kept]).astype("int32")
        prefixes = self._prefixes[kept[:, None], parents[kept]]
        self._prefixes = np.concatenate([prefixes, tokens[kept, :, None]], axis=2, dtype="int32")
        if 0 < len(kept) < len(going):
            self._source = self._decoder.select(self._source, self._as_selected(kept))

    def _as_encoded(self, source_ids: np.ndarray) -> np.ndarray:
        return source_ids

    def _as_stepped(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return ids, self._parents

    def _as_selected(self, sentences: np.ndarray) -> np.ndarray:
        return sentences


class PaddedHypotheses(Hypotheses):
    """Gives the decoder few shapes, for a backend that compiles each.

    Spare rows are filled with what nobody reads. A past that grows has room to spare before its
    first position, and gets more only when that runs out.
    """

    def _as_encoded(self, source_ids: np.ndarray) -> np.ndarray:
        sentences, length = source_ids.shape
        return _padded(source_ids, _rows_for(sentences), _room_for(length))

    def _as_stepped(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        grid = _rows_for(len(ids)), self._decoder.beams
        parents, room = _padded(self._parents, *grid), _room_for(self.length + 1)
        if not self._decoder.cache:
            return _padded(ids, *grid, room), parents
        shape = self._past[0][0].shape
        more = room - shape[2] if self._decoder.past_grows else 0

        def laid_out(tensor: Any) -> np.ndarray:
            widths = [(more if axis == 2 else 0, 0) for axis in range(len(tensor.shape))]
            return np.pad(np.asarray(tensor)[parents.ravel()], widths)

        if more or shape[0] != parents.size:  # seldom, so the host does it and nothing compiles
            self._past = keras.tree.map_structure(laid_out, self._past)
            parents = np.arange(parents.size, dtype="int32").reshape(grid)
        return _padded(ids, *grid, 1), parents

    def _as_selected(self, sentences: np.ndarray) -> np.ndarray:
        return _padded(sentences, _rows_for(len(sentences)))


def _take_rows(tensors: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda tensor: ops.take(tensor, rows, axis=0), tensors)


def _padded(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def _rows_for(sentences: int) -> int:
    """The next of 8, 32, 128, 256, 512 and so on."""
    return next((n for n in (8, 32) if n >= sentences), max(128, 1 << (sentences - 1).bit_length()))


def _room_for(tokens: int) -> int:
    """The next of 32, 64, 128 and so on."""
    return max(32, 1 << (tokens - 1).bit_length())
