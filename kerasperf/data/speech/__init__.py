"""Recordings and their transcripts: a manifest in, batches of features and labels out."""

from kerasperf.data.speech.alphabet import Alphabet
from kerasperf.data.speech.augmentation import Augmentation
from kerasperf.data.speech.batches import SpeechBatches, synthetic_speech
from kerasperf.data.speech.features import Features
from kerasperf.data.speech.inference import clips_to_predict, evaluation_batches
from kerasperf.data.speech.recordings import Recordings

__all__ = [
    "Alphabet",
    "Augmentation",
    "Features",
    "Recordings",
    "SpeechBatches",
    "clips_to_predict",
    "evaluation_batches",
    "synthetic_speech",
]
