"""From a waveform to its transcript."""

import keras
import numpy as np
import tensorflow as tf

from kerasperf.data.speech.alphabet import Alphabet
from kerasperf.data.speech.audio import MAX_SECONDS
from kerasperf.data.speech.features import Features, white_noise
from kerasperf.exports.pipeline import Pipeline
from kerasperf.models import ctc_search


def pipeline(
    model: keras.Model, features: Features, alphabet: Alphabet, beam_size: int, *, portable: bool
) -> Pipeline:
    """Takes one channel at the features' rate.

    If `portable`, the transcript is its UTF-8 bytes as numbers, since only TensorFlow joins
    strings. Only it has a beam search for CTC, too, so the example then runs ours on the logits.
    """
    searches_outside = portable and beam_size > 1

    def transcribe(waveform: tf.Tensor) -> dict[str, tf.Tensor]:
        values = features_of(waveform, features)
        logits = model((values[None], tf.shape(values)[:1]), training=False)[0]
        if searches_outside:
            return {"logits": logits}
        path = _greedy(logits, alphabet.blank) if beam_size == 1 else _searched(logits, beam_size)
        text = _spelled(path, alphabet)
        if not portable:
            text = tf.strings.reduce_join(tf.gather([bytes([n]) for n in range(256)], text))
        return {"logits": logits, "transcript": tf.cast(text, tf.uint8) if portable else text}

    chance = np.random.default_rng(0)
    lengths = (features.rate // 3, features.rate // 2 + 7)
    return Pipeline(
        model,
        (
            keras.InputSpec("float32", (None, None, features.size), name="features"),
            keras.InputSpec("int32", (None,), name="frames"),
        ),
        transcribe,
        (tf.TensorSpec([None], tf.float32, "waveform"),),
        tuple({"waveform": white_noise(length, 0.1, chance)} for length in lengths),
        "transcribe",
        requirements=("av", "soxr"),
        settings={"rate": features.rate, "beam_size": beam_size},
        modules=(ctc_search,) if searches_outside else (),
    )


def features_of(waveform: tf.Tensor, features: Features) -> tf.Tensor:
    """`features(waveform)`, with the Fourier transform as a product, which every format has."""
    samples = tf.maximum(tf.size(waveform), 1)
    signal = tf.concat([waveform, [0.0]], 0)[:samples]
    signal /= tf.reduce_max(tf.abs(signal)) + 1e-5
    if features.dither:
        noise = white_noise(MAX_SECONDS * features.rate, features.dither, np.random.default_rng(0))
        signal += tf.gather(noise, tf.range(samples) % len(noise))
    if features.preemphasis:
        signal -= features.preemphasis * tf.concat([[0.0], signal], 0)[:-1]

    taper = np.hanning(features.window) if features.hann else np.ones(features.window)
    bins = features.size if features.scale == "linear" else features.fft // 2 + 1
    waves = np.fft.rfft(np.diag(taper), features.fft)[:, :bins]
    frames = _frames(signal, samples, features)
    real, imaginary = (tf.matmul(frames, np.float32(part)) for part in (waves.real, waves.imag))
    powers = real * real + imaginary * imaginary
    if features.scale != "linear":
        powers = tf.matmul(powers, np.float32(features.mel_filters().T))

    values = tf.math.log(powers + features.floor)
    axes = [0] if features.per_feature else [0, 1]
    values -= tf.reduce_max(values, axes, keepdims=True)  # so that what is constant becomes 0
    values -= tf.reduce_mean(values, axes, keepdims=True)
    return values / tf.maximum(tf.sqrt(tf.reduce_mean(values * values, axes, keepdims=True)), 1e-5)


def _frames(signal: tf.Tensor, samples: tf.Tensor, features: Features) -> tf.Tensor:
    window, hop = features.window, features.hop
    if features.centred:
        count = 1 + samples // hop
        period = tf.maximum(2 * samples - 2, 1)  # of the signal and its mirror image
        places = tf.abs(tf.range(samples + window) - window // 2) % period
        padded = tf.gather(signal, tf.minimum(places, period - places))
    else:
        count = 1 + tf.maximum(samples - window + hop - 1, 0) // hop
        padded = tf.concat([signal, tf.zeros(window)], 0)
    return tf.gather(padded, tf.range(count)[:, None] * hop + tf.range(window))


def _greedy(logits: tf.Tensor, blank: int) -> tf.Tensor:
    """The likeliest class of each frame, with a blank in the place of each repeat."""
    best = tf.argmax(logits, axis=1, output_type=tf.int32)
    return tf.where(best == tf.concat([[blank], best], 0)[:-1], blank, best)


def _searched(logits: tf.Tensor, beam_size: int) -> tf.Tensor:
    (best,), _ = tf.nn.ctc_beam_search_decoder(logits[:, None], tf.shape(logits)[:1], beam_size)
    return tf.cast(best.values, tf.int32)


def _spelled(labels: tf.Tensor, alphabet: Alphabet) -> tf.Tensor:
    """The UTF-8 bytes of `alphabet.decode(labels)`."""
    encoded = [character.encode() for character in alphabet.characters] + [b""]
    table = np.array([[*code, -1, -1, -1, -1][:4] for code in encoded], np.int32)
    space = ord(" ")
    # Between two spaces, no tensor is empty before the last.
    codes = tf.concat([[space], tf.reshape(tf.gather(table, labels), [-1]), [space]], 0)
    codes = _where(codes >= 0, codes)
    is_repeat = (codes == space) & (tf.concat([[0], codes], 0)[:-1] == space)
    return _where(~is_repeat, codes)[1:-1]


def _where(is_kept: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, tf.where(is_kept)[:, 0])
