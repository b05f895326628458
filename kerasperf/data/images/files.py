"""Finds image files below a folder, and reads them."""

import dataclasses
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerasperf.data.images import pixels
from kerasperf.data.images.broken import BrokenImage
from kerasperf.data.images.remote import Fetcher
from kerasperf.data.tf_data import tf
from kerasperf.data.walking import files_below
from kerasperf.runtime.storage.paths import is_file, is_url, open_bytes, status
from kerasperf.runtime.storage.url import Url

# With one of these a file is an example, even a broken one. HEIC is here to be named as unread.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
# Annotations, which some data sets keep beside every image: not worth opening.
NOTE_SUFFIXES = (".txt", ".xml", ".json", ".csv", ".md", ".xmp")


@dataclasses.dataclass
class Found:
    """The files below a folder.

    Attributes:
        paths: The images, sorted.
        broken: The cause, by path, for those that are known to be broken without being read.
        others: Files that are neither images, hidden nor the system's.
    """

    paths: list[str] = dataclasses.field(default_factory=list)
    broken: dict[str, str] = dataclasses.field(default_factory=dict)
    others: list[str] = dataclasses.field(default_factory=list)

    def add(self, path: str) -> None:
        self.paths.append(path)
        if cause := why_broken(path):
            self.broken[path] = cause


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def why_broken(path: str) -> str | None:
    """What is wrong with a file, as far as that shows without reading it."""
    try:
        _check_file(path)
    except BrokenImage as error:
        return str(error)
    return None


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its suffix or else by its first bytes."""
    if has_image_suffix(path):
        return True
    if path.lower().endswith(NOTE_SUFFIXES) or not is_file(path):
        return False
    try:
        with open_bytes(path, buffering=pixels.SIGNATURE_BYTES) as file:
            return pixels.looks_like_image(file.read(pixels.SIGNATURE_BYTES))
    except OSError:
        return False


def find_images(folder: str) -> Found:
    found = Found()
    for path in files_below(folder):
        if is_image(path) and not _is_backup(path):
            found.add(path)
        else:
            found.others.append(path)
    return found


def _is_backup(path: str) -> bool:
    """Such as a.jpg.bak, a.jpg~, or the a.jpg_original that ExifTool leaves."""
    original = re.sub(r"(?i)(~|\.bak|\.backup|\.old|\.orig|_original)$", "", path)
    return original != path and has_image_suffix(original) and is_file(original)


def path_table(paths: Sequence[str]) -> tf.Tensor:
    """`paths` as TensorFlow needs them: bytes, and absolute so that none reads as a URL."""
    here = os.getcwd()
    # TensorFlow folds ".." away by text, which is wrong after a link.
    whole = (os.path.realpath(p) if ".." in p else os.path.join(here, p) for p in paths)
    with tf.device("CPU"):
        return tf.constant([os.fsencode(path) for path in whole], tf.string)


def _check_file(path: str) -> None:
    try:
        found = status(path)
    except OSError as error:
        raise BrokenImage(f"it cannot be opened ({error.strerror})") from None
    if not stat.S_ISREG(found.st_mode):
        raise BrokenImage("it is not a regular file")
    pixels.check_bytes(found.st_size)


def _size_of(path: str) -> int:
    try:
        return status(path).st_size
    except OSError:
        return 0


class FileSource:
    """A `Source` with one file an image."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths, self._fetcher = paths, None
        if any(map(is_url, paths)):
            self._fetcher = Fetcher(lambda index: (paths[index], 0, _size_of(paths[index])))
        else:
            self._table = path_table(paths)

    def __len__(self) -> int:
        return len(self._paths)

    def name(self, index: int) -> str:
        return self._paths[index]

    def read(self, index: int) -> bytes:
        if self._fetcher:
            self._fetcher.raise_if_failed()
        _check_file(path := self._paths[index])
        try:
            return Url(path).read_bytes() if is_url(path) else Path(path).read_bytes()
        except OSError as error:
            raise BrokenImage(f"it cannot be read ({error.strerror})") from None

    def sizes(self) -> list[int]:
        return [_size_of(path) for path in self._paths]

    def locate(self, indices: tf.Tensor) -> tf.Tensor:
        return self._fetcher.batch(indices) if self._fetcher else tf.gather(self._table, indices)

    def fetch(self, location: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return location if self._fetcher else tf.io.read_file(location), tf.zeros([1, 0, 4])
