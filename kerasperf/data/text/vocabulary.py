"""A joint SentencePiece vocabulary, with the special ids where the model expects them."""

import hashlib
import io
import itertools
import random
import re
import unicodedata
from collections.abc import Iterable, Sequence
from types import ModuleType

import numpy as np

from kerasperf.runtime.cores import usable_cores
from kerasperf.runtime.errors import InputError, check_count, import_extra
from kerasperf.runtime.storage.paths import PathLike, checked, location, open_bytes

PAD, EOS, BOS, UNK = range(4)

MAX_FILE_BYTES = 64 << 20
# Training holds its sentences in memory, so it sees a sample of a large corpus.
SAMPLE_PAIRS = 250_000
_SAMPLE_CHARACTERS = 1024  # of each sentence
# Control characters, the zero-width space, and SentencePiece's own sign for a space.
_BLANKS = re.compile("[\x00-\x1f\x7f-\x9f\u200b\u2581]")


def sentencepiece() -> ModuleType:
    return import_extra("sentencepiece", "text", "Translation")


def normalise(text: str) -> str:
    """`text` in NFC, with one space for each run of spaces and control characters.

    SentencePiece's default, NFKC, would also rewrite characters that a translation must be able
    to print, such as superscripts and Chinese punctuation.
    """
    return unicodedata.normalize("NFC", " ".join(_BLANKS.sub(" ", text).split()))


class Vocabulary:
    """Turns text into token ids and back. PAD is 0, EOS 1, BOS 2 and UNK 3.

    A SentencePiece model that numbers those otherwise, or lacks some, is renumbered: they come
    first, and its other pieces follow in their order.

    Args:
        model: The bytes of a SentencePiece model.

    Attributes:
        size: The number of ids.
        digest: A hash of the model.
    """

    def __init__(self, model: bytes) -> None:
        if not isinstance(model, bytes):
            raise InputError(
                f"`model` must be bytes. Received: {type(model).__name__}. "
                "To read a file, use `Vocabulary.load`."
            )
        self.model = model
        self.digest = hashlib.sha256(model).hexdigest()
        self._pieces = pieces = sentencepiece().SentencePieceProcessor()
        pieces.LoadFromSerializedProto(model)
        special = [pieces.pad_id(), pieces.eos_id(), pieces.bos_id(), pieces.unk_id()]
        ordinary = np.setdiff1d(np.arange(len(pieces)), special)
        self._theirs = np.concatenate([special, ordinary])
        self.size = len(self._theirs)
        self._ours = np.empty(len(pieces), "int32")
        self._ours[self._theirs[self._theirs >= 0]] = np.flatnonzero(self._theirs >= 0)

    @classmethod
    def load(cls, path: PathLike) -> "Vocabulary":
        """Reads a SentencePiece `.model` file."""
        path = checked(path)
        try:
            with open_bytes(path) as file:
                model = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the vocabulary {path}: {error.strerror}.") from None
        if len(model) > MAX_FILE_BYTES:
            raise InputError(
                f"The vocabulary {path} is over the limit of {MAX_FILE_BYTES >> 20} MiB."
            )
        sentencepiece()
        try:
            return cls(model)
        except (RuntimeError, ValueError, OSError):
            raise InputError(
                f"{path} is not a SentencePiece model. Give the .model file that its trainer "
                "writes, not the .vocab file or a list of words."
            ) from None

    @classmethod
    def train(cls, pairs: Iterable[tuple[str, str]], size: int) -> "Vocabulary":
        """Learns `size` byte-pair pieces, or fewer if the text has no more to give.

        The same pairs always give the same vocabulary.
        """
        check_count("vocabulary_size", size, 8)
        trainer = sentencepiece().SentencePieceTrainer
        sample = _sample(pairs)
        # Every character gets a piece where they fit; in Chinese the rarest may not.
        for coverage in (1.0, 0.9995, 0.98):
            model = io.BytesIO()
            try:
                trainer.train(
                    sentence_iterator=itertools.chain.from_iterable(sample),
                    model_writer=model,
                    model_type="bpe",
                    normalization_rule_name="identity",
                    vocab_size=size,
                    hard_vocab_limit=False,
                    character_coverage=coverage,
                    pad_id=PAD,
                    eos_id=EOS,
                    bos_id=BOS,
                    unk_id=UNK,
                    num_threads=1,  # the model records it, and must be the same on every host
                    minloglevel=2,
                )
                return cls(model.getvalue())
            except (RuntimeError, ValueError) as error:
                if "required_chars" not in str(error) or "smaller" not in str(error):
                    raise InputError(
                        f"No vocabulary can be learnt from this text: {error}"
                    ) from None
        raise InputError(
            f"`vocabulary_size` must exceed the number of different characters in the text. "
            f"Received: {size}."
        )

    def save(self, path: PathLike) -> None:
        """Writes the SentencePiece model."""
        location(path).write_bytes(self.model)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Returns each sentence's ids, between BOS and EOS."""
        ids, lengths = self.encode_flat(sentences)
        return [part.tolist() for part in np.split(ids, np.cumsum(lengths))[:-1]]

    def encode_flat(self, sentences: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """`encode` as two arrays: all the ids end to end, and each sentence's length."""
        if isinstance(sentences, str | bytes):
            raise InputError(
                "`sentences` must be a list of strings. Put a single sentence in a list."
            )
        texts = list(map(normalise, sentences))
        encoded = self._pieces.encode(texts, num_threads=usable_cores()) if texts else []
        lengths = np.fromiter(map(len, encoded), "int64") + 2
        ends = np.cumsum(lengths)
        ids = np.zeros(lengths.sum(), "int32")
        ids[ends - lengths], ids[ends - 1] = BOS, EOS
        ids[ids == 0] = self._ours[np.fromiter(itertools.chain.from_iterable(encoded), "int32")]
        return ids, lengths

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, always as one line."""
        text = self._pieces.decode([int(self._theirs[token]) for token in ids if token >= UNK])
        return " ".join(text.splitlines()).strip()

    def piece_ids(self) -> np.ndarray:
        """SentencePiece's own id for each of ours, or -1 for a special one that it lacks."""
        return self._theirs.copy()

    def spell(self, ids: Iterable[int]) -> list[str]:
        """Returns the text of each id. One that begins a word begins with a space."""
        piece = self._pieces.id_to_piece
        return [piece(int(self._theirs[i])).replace("\u2581", " ") if i > UNK else "" for i in ids]


def _sample(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """An even sample of the pairs with text on both sides, drawn in one pass."""
    chance = random.Random(0)
    sample: list[tuple[str, str]] = []
    for seen, (source, target) in enumerate(filter(all, pairs), 1):
        place = seen - 1 if seen <= SAMPLE_PAIRS else int(chance.random() * seen)
        if place < SAMPLE_PAIRS:
            source, target = (normalise(side)[:_SAMPLE_CHARACTERS] for side in (source, target))
            sample[place : place + 1] = [(source, target)]
    return sample
