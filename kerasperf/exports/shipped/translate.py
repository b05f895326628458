"""Translates each line of UTF-8 text: `python example.py < TEXT`"""

import itertools
import json
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
import runtime
import sentencepiece
from cutting import cut

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "assets.extra/export.json").read_bytes())
MOST_PIECES, BATCH = SETTINGS["most_pieces"], 1 if SETTINGS["format"] == "litert" else 16
vocabulary = sentencepiece.SentencePieceProcessor(str(FOLDER / "assets.extra/vocabulary.model"))
predict = runtime.load(FOLDER)


def encode(text: str) -> list[int]:
    """Cleans the text as the training text was cleaned."""
    words = re.sub("[\x00-\x1f\x7f-\x9f\u200b\u2581]", " ", text).replace("\ufeff", "").split()
    return vocabulary.encode(unicodedata.normalize("NFC", " ".join(words)))


def spell(ids: list[int]) -> list[str]:
    pieces = ("" if vocabulary.is_unknown(i) else vocabulary.id_to_piece(i) for i in ids)
    return [piece.replace("\u2581", " ") for piece in pieces]


def translate(lines: list[str]) -> list[str]:
    """A line that is longer than any in training is translated in parts."""
    parts = [
        (n, ids) for n, line in enumerate(lines) for ids in cut(encode(line), spell, MOST_PIECES)
    ]
    texts: list[list[str]] = [[] for _ in lines]
    for start in range(0, len(parts), BATCH):
        numbers, batch = zip(*parts[start : start + BATCH], strict=True)
        pieces = np.array(list(itertools.zip_longest(*batch, fillvalue=-1)), np.int32).T.copy()
        for number, ids in zip(numbers, predict(pieces=pieces)["translations"], strict=True):
            text = vocabulary.decode(ids[ids >= 0].tolist())
            texts[number].append(" ".join(text.splitlines()).strip())
    return [" ".join(filter(None, text)) for text in texts]


if __name__ == "__main__":
    while lines := [line.decode() for line in itertools.islice(sys.stdin.buffer, BATCH)]:
        print(*translate(lines), sep="\n", flush=True)
