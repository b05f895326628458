import collections
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasperf as kp
from kerasperf.models.ctc import clip_losses, mark_padding


def padded(rows):
    longest = max(map(len, rows))
    return np.array([[*row, *[-1] * (longest - len(row))] for row in rows], "int32")


def random_logits(lengths, classes, scale=2.0, seed=0):
    shape = (len(lengths), max(lengths), classes)
    logits = np.random.default_rng(seed).normal(0, scale, shape).astype("float32")
    return tf.constant(logits), np.arange(max(lengths)) < np.array(lengths)[:, None]


def losses_and_gradient(labels, logits, real, loss=clip_losses):
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = loss(labels, mark_padding(logits, real))
    return losses, tape.gradient(losses, logits)


def chances(logits):
    """Each transcript's probability, from a list of all alignments."""
    found = collections.Counter()
    each, blank = tf.nn.softmax(logits).numpy().astype(float), logits.shape[-1] - 1
    for path in itertools.product(range(blank + 1), repeat=len(each)):
        text = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        found[text] += each[range(len(each)), path].prod()
    return found


def test_the_loss_sums_over_all_alignments():
    logits, _ = random_logits([5], classes=3)
    expected = chances(logits[0])
    losses = clip_losses(padded(expected), tf.repeat(logits, len(expected), axis=0))
    np.testing.assert_allclose(losses, -np.log([*expected.values()]), rtol=1e-5)


@pytest.mark.parametrize("xla", [False, True])
def test_loss_and_gradient_are_those_of_tensorflows_own_op(xla):
    chance = np.random.default_rng(1)
    rows = [chance.integers(0, 28, 250), chance.integers(0, 2, 40), [3, 3, 3], [0]]
    lengths = [835, 200, 5, 1]
    labels, (logits, real) = padded(rows), random_logits(lengths, classes=29)
    losses, gradient = tf.function(losses_and_gradient, jit_compile=xla, autograph=False)(
        labels, logits, real
    )
    wide = tf.cast(tf.transpose(logits, (1, 0, 2)), "float64")
    places = np.argwhere(labels >= 0)
    expected, expected_gradient = tf.raw_ops.CTCLoss(
        inputs=wide,
        labels_indices=places,
        labels_values=labels[labels >= 0],
        sequence_length=lengths,
    )
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    expected_gradient = np.transpose(expected_gradient, (1, 0, 2))
    np.testing.assert_allclose(gradient[0], expected_gradient[0], atol=3e-3)  # float32 over 16.7 s
    np.testing.assert_allclose(gradient[1:], expected_gradient[1:], atol=2e-4)


def test_filler_rows_count_for_nothing():
    labels, (logits, real) = padded([[1, 2], [0], []]), random_logits([6, 4, 0], classes=4)
    loss = kp.models.CTCLoss()
    value, gradient = losses_and_gradient(labels, logits, real, loss)
    each, summed = losses_and_gradient(labels[:2], logits[:2], real[:2])
    assert float(value) == pytest.approx(np.mean(each))
    np.testing.assert_allclose(gradient[:2], summed / 2, atol=1e-6)
    assert not np.any(gradient[2])
    assert float(loss.batch_weight(labels)) == 2
    value, gradient = losses_and_gradient(labels[2:], logits[2:], real[2:], loss)
    assert float(value) == 0
    assert not np.any(gradient)


@pytest.mark.parametrize(
    ("row", "frames"), [([0, 1, 2], 2), ([1, 1], 2), ([1], 0), ([3], 4), ([0, 9], 4)]
)
def test_an_impossible_alignment_is_infinite_and_spoils_no_gradient(row, frames):
    labels, (logits, real) = padded([row, [1, 1]]), random_logits([frames, 3], classes=4)
    losses, gradient = losses_and_gradient(labels, logits, real)
    assert np.isposinf(losses[0])
    assert np.isfinite(losses[1])
    assert not np.any(gradient[0])
    assert np.isfinite(gradient).all()
    assert np.any(gradient[1])


def test_an_overflow_reaches_the_gradient_so_that_the_update_is_skipped():
    logits, real = random_logits([4], classes=4)
    logits = tf.tensor_scatter_nd_update(logits, [[0, 2, 1]], [np.inf])
    losses, gradient = losses_and_gradient(padded([[1]]), logits, real)
    assert not np.isfinite(losses).any()
    assert not np.isfinite(gradient).all()


def test_greedy_decoding_merges_repeats_and_stops_at_the_clips_end():
    paths = np.array([[0, 0, 2, 0, 1, 1], [2, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1]])
    real = np.arange(6) < np.array([[6], [3], [0]])
    logits = mark_padding(9 * keras.ops.one_hot(paths, 3), real)
    for beam_size in (1, 3):
        assert kp.models.ctc_decode(logits, beam_size) == [[0, 0, 1], [1], []]
    with pytest.raises(kp.InputError, match="`beam_size` must be"):
        kp.models.ctc_decode(logits, 0)


def test_a_wide_beam_finds_the_likeliest_transcript():
    lengths = [5, 4, 3] * 4
    logits, real = random_logits(lengths, classes=3, scale=0.7)
    best = [[*chances(x[:n]).most_common(1)[0][0]] for x, n in zip(logits, lengths, strict=True)]
    assert kp.models.ctc_decode(mark_padding(logits, real), 100) == best
    assert kp.models.ctc_decode(mark_padding(logits, real)) != best
