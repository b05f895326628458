"""Connectionist temporal classification (Graves et al., 2006) on padded batches.

A model gives one tensor, as `fit` and `predict` like it. Its frames past a clip's end are a
certain blank: they change no transcript's probability, and tell the clip's length.
"""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.layers import routes
from kerasperf.models import ctc_search
from kerasperf.runtime.errors import check_count

_NEVER = -1e9  # log(0). It is finite, so that a difference of two is no NaN.


def mark_padding(logits: Any, real: Any) -> Any:
    """`logits`, with a certain blank at the frames where `real` is False."""
    blank = ops.convert_to_tensor([_NEVER] * (logits.shape[-1] - 1) + [0.0], logits.dtype)
    return ops.where(real[..., None], logits, blank)


def ctc_decode(logits: Any, beam_size: int = 1) -> list[list[int]]:
    """The labels of each clip, from a speech model's logits.

    Args:
        logits: (batch, time, classes), with the blank last.
        beam_size: 1 takes the likeliest class of each frame. More searches for the transcript
            that is likeliest over all of its alignments.
    """
    check_count("beam_size", beam_size)
    clips = np.asarray(ops.convert_to_numpy(logits), "float32")
    real = (scores[scores[:, 0] != _NEVER] for scores in clips)
    if beam_size == 1:
        return [ctc_search.greedy(scores) for scores in real]
    with np.errstate(invalid="ignore"):  # a diverged model's scores are NaN
        return [ctc_search.prefix_search(scores, beam_size) for scores in real]


@keras.saving.register_keras_serializable(package="kerasperf")
class CTCLoss(keras.losses.Loss):
    """The negative log-probability of the transcripts, in float32, as a mean over the clips.

    It takes a speech model's logits, and labels that are padded at the end with -1. The mean is
    over the rows that have labels, so a filler row with no frames counts for nothing.

    A transcript that its clip is too short for, or with a label that is no character, makes the
    loss infinite. That clip adds nothing to the gradient.
    """

    def __init__(self, name: str = "ctc") -> None:
        super().__init__(name=name, reduction="sum", dtype="float32")

    def batch_weight(self, y_true: Any) -> Any:
        """The number of rows with labels, as a float32 scalar."""
        return ops.sum(ops.cast(ops.any(ops.greater_equal(y_true, 0), axis=1), "float32"))

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return clip_losses(y_true, y_pred) / ops.maximum(self.batch_weight(y_true), 1.0)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


def clip_losses(labels: Any, logits: Any) -> Any:
    """Each row's loss.

    `keras.ops.ctc_loss` on TensorFlow takes time by the square of the transcript's length, and
    TensorFlow's quick op cannot be compiled by XLA.
    """
    labels = ops.cast(labels, "int32")
    classes = logits.shape[-1]
    blank = classes - 1
    is_label = labels >= 0
    is_character = ops.logical_and(is_label, labels < blank)
    # An alignment's states: a blank, then each label and the blank after it.
    characters = ops.where(is_character, labels, blank)
    pairs = ops.stack([characters, ops.full_like(characters, blank)], axis=2)
    states = ops.reshape(pairs, (ops.shape(labels)[0], 2 * ops.shape(labels)[1]))
    states = ops.pad(states, ((0, 0), (1, 0)), constant_values=blank)
    last = 2 * ops.sum(ops.cast(is_label, "int32"), axis=1)

    log_probabilities = ops.log_softmax(logits)
    through = _paths_through(ops.stop_gradient(log_probabilities), states, last)
    total = ops.logsumexp(through[:, 0], axis=1)
    # The gradient is minus each class's share of the paths, so the recursion needs none itself.
    shares = ops.matmul(ops.softmax(through), ops.one_hot(states, classes, dtype="float32"))
    slope = -ops.sum(shares * log_probabilities, axis=(1, 2))
    is_impossible = ops.logical_or(
        total < _NEVER / 2, ops.any(ops.not_equal(is_label, is_character), axis=1)
    )
    return ops.where(is_impossible, math.inf, (slope - ops.stop_gradient(slope)) - total)


def _paths_through(log_probabilities: Any, states: Any, last: Any) -> Any:
    """(batch, time, states): the log-probability of all alignments that pass through each."""
    batch, time, classes = ops.shape(log_probabilities)
    count = ops.shape(states)[1]
    by_time = ops.reshape(ops.transpose(log_probabilities, (1, 0, 2)), (time, batch * classes))
    rows = ops.arange(batch, dtype="int32")[:, None]
    emitted = ops.take(by_time, rows * classes + states, axis=1)
    # The backward recursion is the forward one with time and states reversed: one loop does both.
    both = _forward(
        ops.concatenate([emitted, emitted[::-1, :, ::-1]], axis=1),
        ops.concatenate([states, states[:, ::-1]], axis=0),
        first=ops.concatenate([ops.zeros_like(last), count - 1 - last]),
    )
    forward, backward = ops.split(both, 2, axis=1)
    return ops.transpose(forward + backward[::-1, :, ::-1] - emitted, (1, 0, 2))


def _forward(emitted: Any, states: Any, first: Any) -> Any:
    """(time, rows, states): the log-probability of the paths from state `first` to each."""
    two_back = ops.pad(states, ((0, 0), (2, 0)))[:, :-2]
    skip = ops.where(ops.equal(states, two_back), _NEVER, 0.0)  # over a blank, to another label
    places = ops.arange(ops.shape(states)[1], dtype="int32")[None]
    start = ops.where(ops.equal(places, first[:, None]), 0.0, _NEVER)
    if routes.tries("ctc") and routes.is_dense(emitted):
        from kerasperf.layers.gpu import ctc

        if emitted.shape[2] <= ctc.MOST_STATES:
            return ctc.forward(emitted, skip, start, _NEVER)

    def step(before: Any, emitted_now: Any) -> tuple[Any, Any]:
        padded = ops.pad(before, ((0, 0), (2, 0)), constant_values=_NEVER)
        ways = ops.stack([before, padded[:, 1:-1], padded[:, :-2] + skip])
        after = ops.logsumexp(ways, axis=0) + emitted_now
        return after, after

    return ops.scan(step, start, emitted)[1]
