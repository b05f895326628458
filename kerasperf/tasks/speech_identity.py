"""Tells recordings apart by how they sound, whatever file or lossless format holds them."""

import contextlib
import hashlib

import numpy as np

from kerasperf.data import speech
from kerasperf.runtime.errors import InputError

_CLIPS, _RATE = 64, 16_000


def sound_of(clips: speech.Recordings) -> str:
    """A hash of the loudness of some clips.

    It counts in tenths of a decibel, since a decoder's last bits may differ between machines.
    """
    levels = []
    for clip in range(0, len(clips), len(clips) // _CLIPS + 1):
        with contextlib.suppress(InputError):  # training says what is wrong with it
            signal = clips.signal(clip, _RATE).astype("float64")
            levels.append(f"{10 * np.log10(np.square(signal).sum() + 1e-9):.1f}")
    return hashlib.sha256(" ".join(levels).encode()).hexdigest()
