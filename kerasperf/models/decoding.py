"""Greedy and beam search. The search runs on the host; the model's steps run on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasperf.models.decoding_steps import Decoder, Hypotheses
from kerasperf.models.translator import TranslationModel
from kerasperf.runtime.errors import InputError, check_count

EOS = 1
EXTRA_LENGTH = 50


class BeamSearch:
    """Finds the likeliest translations of a batch of sentences.

    A hypothesis of n tokens scores `log P / ((5 + n) / 6) ** length_penalty`. It may be empty only
    if EOS is the likeliest first token. A sentence leaves the batch once nothing can beat its
    best, and its result never depends on its batch mates.

        search = kp.models.BeamSearch(model, beam_size=4)
        target_ids = search([[2, 17, 230, 1], [2, 9, 1]])

    Args:
        model: A `TranslationModel`. The search reads its weights as they are at each call.
        beam_size: Hypotheses kept for each sentence. 1 is greedy search.
        length_penalty: 0 ranks by probability alone; more favours longer hypotheses.
        cache: Whether to keep the decoder's work on earlier positions. Without, every step
            runs the decoder over the whole prefix, for the same result.
    """

    def __init__(
        self,
        model: TranslationModel,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        cache: bool = True,
    ) -> None:
        check_count("beam_size", beam_size)
        if not 0 <= length_penalty < 10:
            raise InputError(
                f"`length_penalty` must be at least 0 and below 10. Received: {length_penalty!r}."
            )
        self.beam_size = beam_size
        self.length_penalty = length_penalty
        self._vocabulary_size = model.vocabulary_size
        # Twice the beams: each may be about to end, and as many must go on.
        candidates = 1 if beam_size == 1 else 2 * beam_size
        self.decoder = Decoder(model, beam_size, candidates, cache=cache)

    def __call__(
        self, sources: Sequence[Sequence[int]] | np.ndarray, max_length: int | None = None
    ) -> list[list[int]]:
        """Returns each source's target ids, which end with EOS (1) unless they hit the limit.

        Args:
            sources: Each sentence's ids, with or without 0s as padding on the right.
            max_length: The most tokens in a result; by default its source's length plus 50.
        """
        if len(sources) == 0:
            return []
        ids = np.zeros((len(sources), max(1, *map(len, sources))), "int32")
        for row, source in zip(ids, sources, strict=True):
            row[: len(source)] = source
        if ids.min() < 0 or ids.max() >= self._vocabulary_size:
            raise InputError(
                f"`sources` must hold ids from 0 to {self._vocabulary_size - 1}. "
                f"Received: ids from {ids.min()} to {ids.max()}."
            )
        limits = np.count_nonzero(ids, axis=1) + EXTRA_LENGTH
        if max_length is not None:
            check_count("max_length", max_length)
            limits[:] = max_length
        search = self._greedy if self.beam_size == 1 else self._beam
        return search(self.decoder.start(ids), limits)

    def _greedy(self, hypotheses: Hypotheses, limits: np.ndarray) -> list[list[int]]:
        results: list[list[int]] = [[] for _ in limits]
        active = np.arange(len(limits))
        while active.size:
            tokens = hypotheses.next_tokens()[1][:, 0]
            for sentence, token in zip(active, tokens[:, 0].tolist(), strict=True):
                results[sentence].append(token)
            going = (tokens[:, 0] != EOS) & (hypotheses.length + 1 < limits[active])
            hypotheses.advance(going, np.zeros_like(tokens), tokens)
            active = active[going]
        return results

    def _beam(self, hypotheses: Hypotheses, limits: np.ndarray) -> list[list[int]]:
        results: list[list[int]] = [[] for _ in limits]
        best = np.full(len(limits), -np.inf)
        active = np.arange(len(limits))
        totals = np.zeros((len(limits), 1))  # each beam's log P; there is one beam at first
        while active.size:
            length = hypotheses.length + 1
            log_probabilities, tokens = hypotheses.next_tokens()
            if length == 1:
                # Smoothed labels leave EOS a chance, which beats that of any long translation.
                is_too_soon = (tokens == EOS) & (np.arange(tokens.shape[2]) > 0)
                log_probabilities = np.where(is_too_soon, -np.inf, log_probabilities)
            parents = np.broadcast_to(np.arange(tokens.shape[1])[:, None], tokens.shape)
            totals = totals[..., None] + log_probabilities
            totals, parents, tokens = _top(2 * self.beam_size, totals, parents, tokens)

            ending = np.where(tokens == EOS, totals, -np.inf) / self._penalty(length)
            for row in np.flatnonzero(ending.max(axis=1) > best[active]).tolist():
                choice = ending[row].argmax()
                best[active[row]] = ending[row, choice]
                results[active[row]] = [*hypotheses.ids(row, parents[row, choice]), EOS]

            totals = np.where(tokens == EOS, -np.inf, totals)
            totals, parents, tokens = _top(self.beam_size, totals, parents, tokens)
            # Log P only falls, so this is the most that a live hypothesis can still score.
            hope = totals[:, 0] / self._penalty(limits[active])
            going = (length < limits[active]) & (hope > best[active])
            for row in np.flatnonzero(~going & np.isneginf(best[active])).tolist():
                results[active[row]] = [*hypotheses.ids(row, parents[row, 0]), int(tokens[row, 0])]
            hypotheses.advance(going, parents, tokens)
            active, totals = active[going], totals[going]
        return results

    def _penalty(self, length: Any) -> Any:
        return ((5 + length) / 6) ** self.length_penalty


def _top(count: int, scores: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Each sentence's `count` best scores, best first, and the entries of `others` beside them."""
    flat = [array.reshape(len(scores), -1) for array in (scores, *others)]
    order = np.argsort(-flat[0], axis=1, kind="stable")[:, :count]
    return [np.take_along_axis(array, order, axis=1) for array in flat]
