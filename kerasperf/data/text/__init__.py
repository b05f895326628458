"""Parallel text: two files or a table in, batches of token ids out."""

from kerasperf.data.text.batches import TextBatches, synthetic_text
from kerasperf.data.text.corpus import ParallelCorpus
from kerasperf.data.text.vocabulary import Vocabulary

__all__ = ["ParallelCorpus", "TextBatches", "Vocabulary", "synthetic_text"]
