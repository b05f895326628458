"""Reads a split that is packed in WebDataset or Parquet shards, any image at a time."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kerasperf.data.images import labels, pixels
from kerasperf.data.images.broken import BrokenImage
from kerasperf.data.images.labels import Unlabelled
from kerasperf.data.images.remote import Fetcher
from kerasperf.data.images.split import ImageSplit
from kerasperf.data.tf_data import tf
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import locked, remove_partials, written_whole
from kerasperf.runtime.folders import user_cache
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import is_url, open_bytes, status
from kerasperf.runtime.storage.url import Status, Url

CACHE_FROM_BYTES = 2**24  # a smaller shard is indexed in a moment
_FORMAT = 1
_ABANDONED_SECONDS = 3600

Example = tuple[int, int, str]  # the offset and size of its image, and its label or ""


class Shard(NamedTuple):
    """One shard, as a file in which each image is a stretch of bytes.

    Attributes:
        path: The user's file.
        file: What is read: that file, a copy, or what was unpacked from it.
        scan: Yields the examples of `file`.
        class_names: Those that its labels are the numbers of, if it tells.
    """

    path: str
    file: str
    scan: Callable[[BinaryIO], Iterable[Example]]
    class_names: Sequence[str] = ()


class PackedImages:
    """A `Source` with one stretch of bytes an image."""

    def __init__(self, where: str, format: str, shards: Sequence[Shard]) -> None:
        self.where, self.format, self._shards = where, format, shards
        self._numbers: dict[str, int] = {}  # of each label, in the order of their appearance
        self._declared = list(shards[0].class_names)
        parts = []
        for shard in shards:
            rows, texts = _index(shard)
            named = {str(number): name for number, name in enumerate(shard.class_names)}
            texts = ["" if text == "-1" else named.get(text, text) for text in texts]
            numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in texts]
            rows[:, 2] = np.array(numbers, np.int64)[rows[:, 2]]
            parts.append(rows)
        self._ends = np.cumsum([len(rows) for rows in parts])
        self._offsets, self._sizes, self._labels = np.concatenate(parts).T
        self.labels = set(self._numbers) - {""}
        if not self.labels:
            raise Unlabelled(f"{where} hold no image with a label.")
        self._fetcher = Fetcher(self._range_of)

    def names(self) -> list[str]:
        return self._declared or labels.in_order(self.labels)

    def split(self, class_names: Sequence[str], owner: str) -> ImageSplit:
        """Labels the images by `class_names`, which are those of `owner`."""
        label_of = {name: label for label, name in enumerate(class_names)}
        numerals = {str(label): label for label in range(len(class_names))}
        if "0" in self.labels <= numerals.keys() and not numerals.keys() & label_of.keys():
            notice(f"{self.where} have no class names, so label 0 is read as {class_names[0]!r}.")
            label_of = numerals
        labels.check_known(self.labels, list(label_of), f"One of {self.where}", owner)
        numbers = np.array([label_of.get(text, 0) for text in self._numbers])[self._labels]
        unlabelled = np.flatnonzero(self._labels == self._numbers.get("", -1))
        broken = dict.fromkeys(unlabelled.tolist(), "it has no label")
        broken |= dict.fromkeys(np.flatnonzero(self._sizes == 0).tolist(), "it has no image")
        return ImageSplit(self.where, self, numbers, len(class_names), broken)

    def __len__(self) -> int:
        return len(self._offsets)

    def name(self, index: int) -> str:
        number = self._shard_of(index)
        before = self._ends[number - 1] if number else 0
        return f"{self._shards[number].path}, example {index - before + 1}"

    def read(self, index: int) -> bytes:
        self._fetcher.raise_if_failed()
        pixels.check_bytes(int(self._sizes[index]))
        file, start, end = self._range_of(index)
        try:
            if is_url(file):
                return Url(file).read_bytes(start, end)
            with open(file, "rb", buffering=0) as local:
                return os.pread(local.fileno(), end - start, start)
        except OSError as error:
            raise BrokenImage(f"it cannot be read ({error.strerror})") from None

    def sizes(self) -> list[int]:
        return self._sizes.tolist()

    def locate(self, indices: tf.Tensor) -> tf.Tensor:
        return self._fetcher.batch(indices)

    def fetch(self, location: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return location, tf.zeros([1, 0, 4])

    def _shard_of(self, index: int) -> int:
        return int(np.searchsorted(self._ends, index, "right"))

    def _range_of(self, index: int) -> tuple[str, int, int]:
        start, size = int(self._offsets[index]), int(self._sizes[index])
        size *= size <= pixels.MAX_BYTES
        return self._shards[self._shard_of(index)].file, start, start + size


def unpacked(path: str, inputs: object, write: Callable[[BinaryIO], object]) -> str:
    """The file in the cache that `write` makes of a shard which cannot be read in random order."""
    folder = user_cache("images")
    notice(f"images are read in random order, so these shards are kept unpacked in {folder}.")
    try:
        return str(_kept(path, "unpacked", inputs, write))
    except OSError as error:
        raise InputError(
            f"{path} cannot be unpacked into {folder}: {error.strerror}. XDG_CACHE_HOME chooses "
            "another place."
        ) from None


def _index(shard: Shard) -> tuple[np.ndarray, list[str]]:
    """A row of (offset, size, number of the label) for each example, and those labels."""

    def scan() -> tuple[np.ndarray, list[str]]:
        numbers: dict[str, int] = {}
        try:
            with open_bytes(shard.file) as file:
                found = shard.scan(file)
                rows = ((*at, numbers.setdefault(label, len(numbers))) for *at, label in found)
                return np.fromiter(rows, np.dtype((np.int64, 3))), list(numbers)
        except OSError as error:
            raise InputError(f"{shard.path} cannot be read: {error.strerror}.") from None

    def write(file: BinaryIO) -> None:
        rows, texts = scan()
        np.savez(file, rows=rows, labels=np.array(texts, str))

    with contextlib.suppress(OSError):  # without a cache, every run scans
        if status(shard.file).st_size >= CACHE_FROM_BYTES:
            with np.load(_kept(shard.file, "npz", (), write), allow_pickle=False) as stored:
                return stored["rows"], stored["labels"].tolist()
    return scan()


def _kept(path: str, kind: str, inputs: object, write: Callable[[BinaryIO], object]) -> Path:
    """Made once for this version of `path`, by the first of a host's workers to ask."""
    found = status(path)
    if not isinstance(found, Status):
        version = os.path.realpath(path), str(found.st_mtime_ns)
    elif found.version:
        version = path, found.version
    else:
        with open_bytes(path) as file:
            version = path, hashlib.file_digest(file, "sha256").hexdigest()
    key = hashlib.sha256(ascii((_FORMAT, version, found.st_size, inputs)).encode()).hexdigest()
    entry = user_cache("images") / f"{key[:32]}.{kind}"
    if not entry.exists():
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        with locked(entry.with_suffix(".lock")):
            if not entry.exists():
                remove_partials(entry.parent, idle_seconds=_ABANDONED_SECONDS)
                with written_whole(entry) as partial, partial.open("wb") as target:
                    write(target)
    return entry
