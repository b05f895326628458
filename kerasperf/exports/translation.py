"""From a sentence's pieces to those of its translation, with the whole search in the graph."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from kerasperf.data.text import cutting
from kerasperf.data.text.vocabulary import BOS, EOS, PAD, UNK, Vocabulary
from kerasperf.exports.pipeline import Pipeline
from kerasperf.models.decoding import EXTRA_LENGTH, BeamSearch

NO_PIECE = -1
_NEVER = -1e30  # the score of no hypothesis; finite, since runtimes differ on infinities


def pipeline(
    model: keras.Model, search: BeamSearch, vocabulary: Vocabulary, max_length: int
) -> Pipeline:
    """Takes and gives SentencePiece's own ids, padded with -1. No format holds SentencePiece."""
    theirs = vocabulary.piece_ids().astype(np.int32)
    ours = np.full(theirs.max() + 2, PAD, np.int32)  # by SentencePiece's id, plus 1
    ours[theirs[UNK:] + 1] = np.arange(UNK, len(theirs))
    theirs[:UNK] = NO_PIECE

    def translate(pieces: tf.Tensor) -> dict[str, tf.Tensor]:
        counts = tf.reduce_sum(tf.cast(pieces != NO_PIECE, tf.int32), axis=1, keepdims=True)
        ids = tf.pad(tf.gather(ours, pieces + 1), [[0, 0], [1, 1]])
        places = tf.range(tf.shape(ids)[1])[None]
        ids += BOS * tf.cast(places == 0, tf.int32) + EOS * tf.cast(places == counts + 1, tf.int32)
        found, scores = _search(search, ids, counts[:, 0] + 2 + EXTRA_LENGTH)
        found *= tf.cast(counts > 0, tf.int32)  # nothing is translated as nothing
        return {"translations": tf.gather(theirs, found), "scores": scores}

    chance = np.random.default_rng(0)
    probes = [chance.choice(theirs[UNK:], shape) for shape in [(1, 3), (2, 6)]]
    probes[1][0, 4:] = NO_PIECE
    return Pipeline(
        model,
        tuple(keras.InputSpec("int32", (None, None), name=n) for n in ("source_ids", "target_ids")),
        translate,
        (tf.TensorSpec([None, None], tf.int32, "pieces"),),
        tuple({"pieces": probe} for probe in probes),
        "translate",
        requirements=("sentencepiece",),
        settings={"most_pieces": max_length - 2},
        modules=(cutting,),
    )


class _State(NamedTuple):
    """A row is a hypothesis: each sentence has as many as there are beams."""

    length: tf.Tensor  # of every live hypothesis
    going: tf.Tensor  # (sentences,)
    best: tf.Tensor  # (sentences,), the score of the best ended hypothesis
    results: tf.Tensor  # (sentences, room)
    totals: tf.Tensor  # (rows,), log P
    prefixes: tf.Tensor  # (rows, room)
    tokens: tf.Tensor  # (rows,), the last of each prefix
    parents: tf.Tensor  # (rows,), where in `past` each hypothesis comes from
    past: Any


def _search(search: BeamSearch, ids: tf.Tensor, limits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """What `search(ids)` finds, padded with 0, and its scores.

    A sentence that is done stays in the batch, and its result stands still.
    """
    decoder, beams = search.decoder, search.beam_size
    sentences, room = keras.ops.shape(ids)[0], tf.reduce_max(limits)
    source, past = decoder.encode(ids)
    rows, first_rows = tf.range(sentences * beams), tf.range(sentences) * beams

    def penalty(length: tf.Tensor) -> tf.Tensor:
        return ((5 + tf.cast(length, tf.float32)) / 6) ** search.length_penalty

    def step(old: _State) -> list[_State]:
        length = old.length + 1
        log_probabilities, tokens, past = decoder.step(
            old.tokens[:, None], old.length, old.parents, old.past, source
        )
        each = tokens.shape[1]
        is_too_soon = (length == 1) & (tokens == EOS) & (tf.range(each) > 0)[None]
        totals = tf.where(is_too_soon, _NEVER, old.totals[:, None] + log_probabilities)
        tokens, totals = tf.reshape(tokens, [-1]), tf.reshape(totals, [-1, beams * each])
        here = tf.cast(tf.range(room) == old.length, tf.int32)[None]

        def extended(choices: tf.Tensor) -> tf.Tensor:
            return (
                tf.gather(old.prefixes, choices // each)
                + tf.gather(tokens, choices)[:, None] * here
            )

        totals, choices = tf.math.top_k(totals, min(2 * beams, beams * each))
        choices += first_rows[:, None] * each
        ends = tf.gather(tokens, choices) == EOS
        ending, ended = _top(1, tf.where(ends, totals, _NEVER), choices)
        totals, live = _top(beams, tf.where(ends, _NEVER, totals), choices)
        prefixes, leading = extended(live), tf.gather(totals, first_rows)

        is_better = old.going & (ending > _NEVER / 2) & (ending / penalty(length) > old.best)
        best = tf.where(is_better, ending / penalty(length), old.best)
        results = tf.where(is_better[:, None], extended(ended), old.results)
        going = old.going & (length < limits) & (leading / penalty(limits) > best)
        never_ended = old.going & ~going & (best < _NEVER / 2)
        best = tf.where(never_ended, leading / penalty(length), best)
        results = tf.where(never_ended[:, None], tf.gather(prefixes, first_rows), results)
        last = tf.gather(tokens, live)
        return [_State(length, going, best, results, totals, prefixes, last, live // each, past)]

    first = _State(
        length=tf.constant(0),
        going=limits > 0,
        best=tf.fill([sentences], _NEVER),
        results=tf.zeros([sentences, room], tf.int32),
        totals=tf.where(rows % beams == 0, 0.0, _NEVER),
        prefixes=tf.zeros([sentences * beams, room], tf.int32),
        tokens=tf.zeros_like(rows),
        parents=rows // beams,
        past=past,
    )
    shapes = keras.tree.map_structure(lambda x: tf.TensorShape([None] * x.shape.rank), first)
    (last,) = tf.while_loop(lambda state: tf.reduce_any(state.going), step, [first], [shapes])
    return last.results, last.best


def _top(count: int, scores: tf.Tensor, others: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each row's `count` best scores, and the entries of `others` beside them, both flat."""
    best, places = tf.math.top_k(scores, count)
    places += tf.range(tf.shape(scores)[0])[:, None] * tf.shape(scores)[1]
    return tf.reshape(best, [-1]), tf.gather(tf.reshape(others, [-1]), tf.reshape(places, [-1]))
