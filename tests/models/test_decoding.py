import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from kerasperf import InputError
from kerasperf.layers import tracing
from kerasperf.models import decoding_steps
from kerasperf.models.decoding import BeamSearch
from kerasperf.models.transformer import Transformer

pytestmark = pytest.mark.integration

EOS = 1
LIMIT = 7
SOURCES = [[2, 7, 6, 4, 5, 1], [2, 5, 1], [2, 3, 3, 1], [2, 1], [2, 6, 4, 1], [2, 4, 7, 7, 1], []]


def build(**arguments):
    keras.utils.set_random_seed(3)
    model = Transformer(8, 16, 16, 2, 2, sharing="none", **arguments)
    model.tables[-1].table.assign(model.tables[-1].table * 2)
    return model


@pytest.fixture(scope="module")
def model():
    return build()


@pytest.fixture(scope="module")
def next_token(model):
    """Log probabilities from the training pass, for one sentence alone."""
    ids = tf.TensorSpec((1, None), "int32")
    forward = tf.function(lambda s, t: model((s, t)), input_signature=[ids, ids], autograph=False)

    @functools.cache
    def compute(source, prefix):
        logits = forward([list(source) or [0]], [[*prefix, 0]]).numpy()[0, -1].astype("float64")
        return logits - np.log(np.exp(logits).sum())

    return compute


def plain_greedy(next_token, source):
    ids = ()
    while len(ids) < LIMIT and EOS not in ids:
        ids += (1 + int(next_token(tuple(source), ids)[1:].argmax()),)
    return list(ids)


def plain_beam(next_token, source, beams, alpha):
    """Runs to the limit, with no early stop."""
    alive, finished = [(0.0, ())], []
    for length in range(1, LIMIT + 1):
        grown = [
            (total + next_token(tuple(source), ids)[token], (*ids, token))
            for total, ids in alive
            for token in range(1, 8)
        ]
        if max(grown)[1] != (EOS,):
            grown = [(total, ids) for total, ids in grown if ids != (EOS,)]
        grown = sorted(grown, reverse=True)[: 2 * beams]
        penalty = ((5 + length) / 6) ** alpha
        finished += [(total / penalty, ids) for total, ids in grown if ids[-1] == EOS]
        alive = [(total, ids) for total, ids in grown if ids[-1] != EOS][:beams]
    return list(max(finished or alive)[1])


@pytest.mark.parametrize("cache", [True, False])
def test_greedy_matches_a_plain_loop(model, next_token, cache):
    expected = [plain_greedy(next_token, source) for source in SOURCES]
    assert len(set(map(len, expected))) > 1  # so sentences leave the batch at different steps
    assert BeamSearch(model, 1, cache=cache)(SOURCES, LIMIT) == expected


@pytest.mark.parametrize("beams, cache", [(2, True), (3, False), (3, True), (9, True)])
def test_beam_search_matches_a_plain_one(model, next_token, beams, cache):
    search = BeamSearch(model, beams, cache=cache)
    results = []
    for alpha in (0.0, 0.6, 3.0):
        search.length_penalty = alpha
        results.append(search(SOURCES, LIMIT))
        assert results[-1] == [plain_beam(next_token, s, beams, alpha) for s in SOURCES]
    assert sum(map(len, results[0])) < sum(map(len, results[2]))


@pytest.mark.parametrize("beams, cache", [(1, True), (3, True), (3, False), (9, True)])
def test_padding_to_few_shapes_changes_no_result(model, monkeypatch, beams, cache):
    expected = BeamSearch(model, beams, 3.0, cache)(SOURCES, LIMIT)
    monkeypatch.setattr(tracing, "compiles_each_shape", lambda: True)
    search = BeamSearch(model, beams, 3.0, cache)
    assert search(SOURCES, LIMIT) == expected
    for name in ("_rows_for", "_room_for"):  # so that the rows shrink and the room runs out
        monkeypatch.setattr(decoding_steps, name, lambda size: -(-size // 3) * 3)
    assert search(SOURCES, LIMIT) == expected


def test_each_sentence_has_its_own_limit_whatever_its_padding():
    model = build(dtype="mixed_float16")
    # Every state becomes one vector, which scores 5 highest and EOS lowest.
    model.decoder_norm.set_weights([np.zeros(16), np.ones(16)])
    model.tables[-1].table.assign(np.outer([9, -9, 1, 2, 3, 4, 0, 0], np.ones(16)) / 16)
    for beams in (1, 2):
        search = BeamSearch(model, beams)
        assert search([[2, 1, 0, 0], [2, 4, 4, 1]]) == [[5] * 52, [5] * 54]
        assert search([]) == []


@pytest.mark.parametrize(("of_eos", "is_empty"), [(1.5, False), (2.5, True)])
def test_a_translation_is_empty_only_if_the_end_is_the_likeliest_start(of_eos, is_empty):
    model = build()
    # Every step has these logits, so each further token only costs.
    model.decoder_norm.set_weights([np.zeros(16), np.ones(16)])
    model.tables[-1].table.assign(np.outer([-9, of_eos, 0, 0, 0, 2, 0, 0], np.ones(16)) / 16)
    assert BeamSearch(model, 4)([[2, 4, 1]]) == [[EOS] if is_empty else [5, EOS]]


def test_bad_arguments_are_named(model):
    with pytest.raises(InputError, match="beam_size"):
        BeamSearch(model, 0)
    with pytest.raises(InputError, match="length_penalty"):
        BeamSearch(model, length_penalty=-1)
    with pytest.raises(InputError, match="ids from 0 to 7"):
        BeamSearch(model)([[2, 8]])
