"""Measures a manifest's transcripts against an alphabet."""

import numpy as np

from kerasperf.data.speech.alphabet import Alphabet, loses_a_sign, outputs_needed
from kerasperf.data.speech.recordings import Recordings
from kerasperf.runtime.errors import InputError


class Transcripts:
    """What batching must know of each normalised transcript.

    Attributes:
        lengths: Its characters.
        outside: For the clips that have any, its letters and digits outside the alphabet.
    """

    def __init__(self, recordings: Recordings, alphabet: Alphabet) -> None:
        self.lengths = np.zeros(len(recordings), np.int32)
        self.outside: dict[int, str] = {}
        self._needed = np.zeros(len(recordings), np.int32)
        with_signs = []
        for clip in range(len(recordings)):
            text = alphabet.normalize(recordings.text(clip))
            self.lengths[clip], self._needed[clip] = len(text), outputs_needed(text)
            if outside := alphabet.outside(text):
                self.outside[clip] = outside
            if loses_a_sign(recordings.text(clip), text):
                with_signs.append(clip)
        recordings.mention(with_signs, "have a sign such as & or %, read as a space: spell it out")
        empty = np.flatnonzero(self.lengths == 0).tolist()
        if len(empty) == len(recordings):
            raise InputError(f"{recordings.name}: every transcript is empty.")
        recordings.mention(empty, "have an empty transcript, and are taken to hold no speech")

    def fit(self, frames: np.ndarray, stride: int) -> np.ndarray:
        """Whether CTC can align each transcript with the outputs of so many frames."""
        return np.asarray(-(-frames // stride) >= self._needed)

    def all_outside(self) -> str:
        """The characters that the alphabet lacks, for messages."""
        characters = sorted(set().union(*self.outside.values()))
        return " ".join(characters[:50]) + (" ..." if len(characters) > 50 else "")
