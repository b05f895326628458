import keras
import numpy as np
import pytest

import kerasperf as kp
from kerasperf.layers import tracing
from kerasperf.models import decoding_steps
from kerasperf.models.gnmt import GNMT

pytestmark = [pytest.mark.backends, pytest.mark.integration]

SOURCES = [[2, 7, 6, 4, 5, 1], [2, 5, 1], [2, 3, 3, 1], [2, 1], []]


@pytest.fixture(scope="module")
def model():
    model = GNMT(8, width=6, depth=3, dropout=0.5, sharing="none", dtype="float32")
    chance = np.random.default_rng(5)
    for weight in model.trainable_weights:
        weight.assign(chance.normal(0, 0.9, weight.shape))
    return model


def in_numpy(model, source, target):
    """One sentence's logits, a position at a time."""

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def lstm(layer, rows):
        kernel, recurrent, bias = layer.get_weights()
        outputs, cell = [np.zeros(6)], 0
        for row in rows:
            i, f, g, o = np.split(row @ kernel + outputs[-1] @ recurrent + bias, 4)
            cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
            outputs.append(sigmoid(o) * np.tanh(cell))
        return np.array(outputs[1:])

    of_source, of_target, projection = (table.get_weights()[0] for table in model.tables)
    words = of_source[source] * 6**0.5
    both = np.hstack([lstm(model.encoder[0], words), lstm(model.backward, words[::-1])[::-1]])
    memory = lstm(model.encoder[1], both)
    memory = memory + lstm(model.encoder[2], memory)
    asking = lstm(model.decoder[0], np.vstack([np.zeros(6), of_target[target[:-1]] * 6**0.5]))
    query, key, bias, scorer = model.attention.get_weights()
    shares = np.exp([np.tanh(row @ query + memory @ key + bias) @ scorer for row in asking])
    context = shares / shares.sum(axis=1, keepdims=True) @ memory
    states = lstm(model.decoder[1], np.hstack([asking, context]))
    return (states + lstm(model.decoder[2], np.hstack([states, context]))) @ projection.T


def test_each_padded_row_gets_what_numpy_gives_it_alone(model):
    pairs = [([2, 7, 6, 4, 1], [2, 3, 1]), ([2, 5, 1], [2, 6, 6, 4, 1])]
    padded = [
        np.array([ids + [0] * (6 - len(ids)) for ids in side]) for side in zip(*pairs, strict=True)
    ]
    for logits, (source, target) in zip(model.predict_on_batch(padded), pairs, strict=True):
        wanted = in_numpy(model, source, target)
        np.testing.assert_allclose(logits[: len(target)], wanted, atol=1e-4)


def test_greedy_search_follows_the_training_pass(model):
    found = kp.models.BeamSearch(model, 1)(SOURCES[:-1], 6)
    assert len(set(map(tuple, found))) > 1
    for source, ids in zip(SOURCES, found, strict=False):
        assert ids == (1 + in_numpy(model, source, ids)[:, 1:].argmax(axis=1)).tolist()


def test_the_cache_and_the_padding_change_no_beam(model, monkeypatch):
    wanted = kp.models.BeamSearch(model, 3, cache=False)(SOURCES, 6)
    assert kp.models.BeamSearch(model, 3)(SOURCES, 6) == wanted
    monkeypatch.setattr(tracing, "compiles_each_shape", lambda: True)
    monkeypatch.setattr(decoding_steps, "_rows_for", lambda size: -(-size // 3) * 3)
    assert kp.models.BeamSearch(model, 3)(SOURCES, 6) == wanted


def test_it_learns_in_float16_beside_an_empty_row():
    keras.utils.set_random_seed(0)
    ids = np.array([[4, 5, 6], [7, 8, 0], [0, 0, 0]])
    model = GNMT(12, width=16, depth=2, dropout=0, dtype="mixed_float16")
    kp.compile(model, keras.optimizers.Adam(0.05), kp.models.TokenCrossentropy())
    first = model.train_on_batch((ids, ids), ids)
    for _ in range(60):
        model.reset_metrics()
        last = model.train_on_batch((ids, ids), ids)
    assert last < first / 10
