"""A parallel corpus, tokenised once and read from disk a pair at a time."""

import hashlib
import json
import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from kerasperf.data.tables import Hints
from kerasperf.data.text import cache
from kerasperf.data.text.pairs import is_table, read_pairs
from kerasperf.data.text.vocabulary import Vocabulary, normalise, sentencepiece
from kerasperf.runtime.errors import InputError, check_count
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import PathLike

MAX_TOKENS = 1024

_CHUNK_CHARACTERS = 1 << 19
# A cache entry: each pair's source and target ids; each pair's two lengths; then this.
_COUNTS = struct.Struct("<3q")  # pairs kept, empty on a side, too long
_LENGTH = np.dtype("<u2")


class ParallelCorpus:
    """The sentence pairs of two text files or of one table, as token ids between BOS and EOS.

    The ids are kept in a cache on disk, named after the files' content and the vocabulary.
    Memory holds only each pair's lengths and place. A pair with an empty or overlong side is
    dropped whole, and counted.

        corpus = kp.data.text.ParallelCorpus("train.en", "train.de", vocabulary_size=8000)
        source_ids, target_ids = corpus[0]

    Args:
        source: A text file with a sentence on each line. Or pairs, in a TSV, CSV, JSON Lines or
            Parquet file or in a folder of such shards.
        target: Their translations, line for line. Not needed with pairs.
        columns: The source's column and the target's, by name or by number from 1.
        encoding: That of text with no byte-order mark; by default UTF-8.
        vocabulary: A `Vocabulary`, or the path of a SentencePiece model. By default one is
            learnt from both files.
        vocabulary_size: The most pieces to learn.
        max_length: The most tokens on either side of a pair, BOS and EOS included.
        cache_dir: By default `kerasperf/text` in the user's cache folder.

    Attributes:
        vocabulary: The vocabulary, given or learnt.
        lengths: The source and target length of each pair, (pairs, 2).
        empty: Pairs dropped for an empty side.
        too_long: Pairs dropped for their length.
        digest: A hash of all that the ids depend on.
    """

    def __init__(
        self,
        source: PathLike,
        target: PathLike | None = None,
        *,
        columns: str | Sequence[str] | None = None,
        encoding: str | None = None,
        vocabulary: Vocabulary | PathLike | None = None,
        vocabulary_size: int = 32768,
        max_length: int = 256,
        cache_dir: PathLike | None = None,
    ) -> None:
        check_count("max_length", max_length, 3)
        if max_length > MAX_TOKENS:
            raise InputError(f"`max_length` must be at most {MAX_TOKENS}. Received: {max_length}.")
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = Vocabulary.load(vocabulary)
        if not isinstance(vocabulary, Vocabulary | None):
            raise InputError(
                "`vocabulary` must be a `Vocabulary` or a path. "
                f"Received: {type(vocabulary).__name__}."
            )
        files = _Files(source, target, Hints.of(encoding, columns))
        folder = cache.cache_folder(cache_dir)
        self.vocabulary = vocabulary or _learn_vocabulary(
            files, vocabulary_size, max_length, folder
        )
        self._dtype = np.dtype("<u2" if self.vocabulary.size <= 1 << 16 else "<u4")
        inputs = [files.digests, self.vocabulary.digest, int(max_length)]
        self.digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
        self._file, size = cache.open_entry(
            folder, "tokens", inputs, lambda: self._tokenise(files, max_length)
        )
        weakref.finalize(self, self._file.close)

        self._file.seek(size - _COUNTS.size)
        kept, self.empty, self.too_long = _COUNTS.unpack(self._file.read(_COUNTS.size))
        index_bytes = kept * 2 * _LENGTH.itemsize
        self._file.seek(size - _COUNTS.size - index_bytes)
        self.lengths = np.frombuffer(self._file.read(index_bytes), _LENGTH).reshape(kept, 2)
        self._ends = self.lengths.sum(axis=1, dtype="int64")
        np.cumsum(self._ends, out=self._ends)

        dropped = _dropped(self.empty, self.too_long, max_length)
        if not kept:
            raise files.unusable(dropped)
        if self.empty or self.too_long:
            notice(f"{files.name}: kept {kept} pairs; dropped {dropped}.")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, pair: int) -> tuple[np.ndarray, np.ndarray]:
        source_length, target_length = self.lengths[pair].tolist()
        count, width = source_length + target_length, self._dtype.itemsize
        # Not a memory map, whose pages would count as this process's once an epoch touched them.
        data = os.pread(self._file.fileno(), count * width, (self._ends[pair] - count) * width)
        ids = np.frombuffer(data, self._dtype)
        return ids[:source_length], ids[source_length:]

    def fingerprint(self) -> str:
        """A hash of the ids and the vocabulary: the same text has the same in any kind of file."""
        self._file.seek(0)
        digest = hashlib.sha256(self.vocabulary.digest.encode())
        while block := self._file.read(1 << 20):
            digest.update(block)
        return digest.hexdigest()

    def _tokenise(self, files: "_Files", max_length: int) -> Iterator[bytes]:
        notice(f"tokenising {files.name}.")
        index = bytearray()
        kept = empty = too_long = 0
        for sentences in _chunks(files.pairs()):
            ids, lengths = self.vocabulary.encode_flat(sentences)
            lengths = lengths.reshape(-1, 2)
            is_empty = lengths.min(axis=1) == 2
            is_long = (lengths.max(axis=1) > max_length) & ~is_empty
            keep = ~(is_empty | is_long)
            yield ids[np.repeat(keep, lengths.sum(axis=1))].astype(self._dtype).tobytes()
            index += lengths[keep].astype(_LENGTH).tobytes()
            kept, empty, too_long = (
                kept + keep.sum(),
                empty + is_empty.sum(),
                too_long + is_long.sum(),
            )
        yield bytes(index)
        yield _COUNTS.pack(kept, empty, too_long)


class _Files:
    """A corpus's files, whose pairs are known to come from the content that `digests` names."""

    def __init__(self, source: PathLike, target: PathLike | None, hints: Hints) -> None:
        self._source, self._hints = source, hints
        self._target = None if is_table(source, target) else target
        self.name = f"{source} and {target}" if self._target else str(source)
        for path in filter(None, (source, self._target)):
            cache.check_no_pipe(path)
        self.digests = self._hash()

    def _hash(self) -> list[str]:
        """A table, or text in another encoding, has the digests of the two plain files it gives."""
        if self._target and not self._hints.encoding:
            return [cache.file_digest(self._source), cache.file_digest(self._target)]
        digests = hashlib.sha256(), hashlib.sha256()
        for pair in read_pairs(self._source, self._target, self._hints):
            for digest, sentence in zip(digests, pair, strict=True):
                digest.update(f"{sentence}\n".encode())
        return [digest.hexdigest() for digest in digests]

    def pairs(self) -> Iterator[tuple[str, str]]:
        has_text = False
        for pair in read_pairs(self._source, self._target, self._hints):
            has_text = has_text or all(pair)
            yield pair
        if self._hash() != self.digests:
            raise InputError(f"{self.name} changed while it was being read.")
        if not has_text:
            raise InputError(f"{self.name} gave no line with text in both.")

    def unusable(self, dropped: str) -> InputError:
        return InputError(f"{self.name} gave no usable pair: {dropped}.")


def _dropped(empty: int, too_long: int, max_length: int) -> str:
    return f"{empty} with an empty side and {too_long} over {max_length} tokens"


def _pairs_to_learn_from(files: _Files, max_length: int) -> Iterator[tuple[str, str]]:
    """Leaves out the pairs that any vocabulary would drop, since a word is at least a token."""
    kept = empty = too_long = 0
    for pair in files.pairs():
        source, target = map(normalise, pair)
        if not (source and target):
            empty += 1
        elif max(source.count(" "), target.count(" ")) + 1 > max_length - 2:
            too_long += 1
        else:
            kept += 1
            yield source, target
    if not kept:
        raise files.unusable(_dropped(empty, too_long, max_length))


def _learn_vocabulary(files: _Files, size: int, max_length: int, folder: Path) -> Vocabulary:
    check_count("vocabulary_size", size, 8)

    def learn() -> Iterator[bytes]:
        notice(f"learning a vocabulary from {files.name}.")
        yield Vocabulary.train(_pairs_to_learn_from(files, max_length), size).model

    inputs = [files.digests, int(size), int(max_length), sentencepiece().__version__]
    file, length = cache.open_entry(folder, "vocabulary", inputs, learn)
    with file:
        vocabulary = Vocabulary(file.read(length))
    if vocabulary.size < size:
        notice(f"the corpus is small, so its vocabulary has {vocabulary.size} pieces, not {size}.")
    return vocabulary


def _chunks(pairs: Iterable[tuple[str, str]]) -> Iterator[list[str]]:
    """Sources and targets in turn, a bounded amount of text at a time."""
    chunk: list[str] = []
    characters = 0
    for source, target in pairs:
        chunk += (source, target)
        characters += len(source) + len(target) + 2
        if characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk
