"""Finds image files below a folder, and reads them."""

import dataclasses
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from kerasperf.data.images import pixels
from kerasperf.data.images.broken import BrokenImage
from kerasperf.runtime.errors import InputError

_SYSTEM_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__"),
    *("@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"),
}
# With one of these a file is an example, even a broken one. HEIC is here to be named as unread.
_IMAGE_SUFFIXES = (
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
        try:
            _check_file(path)
        except BrokenImage as error:
            self.broken[path] = str(error)


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """What `folder` holds, sorted by name, less hidden and system files."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # such as a link to itself
        return False


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its suffix or else by its first bytes."""
    name = path.lower()
    if name.endswith(_IMAGE_SUFFIXES):
        return True
    if name.endswith(NOTE_SUFFIXES) or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return pixels.looks_like_image(file.read(pixels.SIGNATURE_BYTES))
    except OSError:
        return False


def find_images(folder: str) -> Found:
    """Walks `folder`, following links, but not one that leads back up the way it came."""
    found = Found()

    def walk(here: str, above: list[Path]) -> None:
        real = Path(here).resolve()
        if any(earlier.is_relative_to(real) for earlier in above):
            return
        for entry in visible_entries(here):
            if is_folder(entry):
                walk(entry.path, [*above, real])
            elif is_image(entry.path):
                found.add(entry.path)
            else:
                found.others.append(entry.path)

    walk(folder, [])
    return found


def path_table(paths: Sequence[str]) -> tf.Tensor:
    """`paths` as TensorFlow needs them: bytes, and absolute so that none reads as a URL."""
    here = os.getcwd()
    # TensorFlow folds ".." away by text, which is wrong after a link.
    whole = (os.path.realpath(p) if ".." in p else os.path.join(here, p) for p in paths)
    with tf.device("CPU"):
        return tf.constant([os.fsencode(path) for path in whole], tf.string)


def _check_file(path: str) -> None:
    try:
        status = os.stat(path)
    except OSError as error:
        raise BrokenImage(f"it cannot be opened ({error.strerror})") from None
    if not stat.S_ISREG(status.st_mode):
        raise BrokenImage("it is not a regular file")
    pixels.check_bytes(status.st_size)


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


class FileSource:
    """A `Source` with one file an image."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._table = path_table(paths)

    def __len__(self) -> int:
        return len(self._paths)

    def name(self, index: int) -> str:
        return self._paths[index]

    def read(self, index: int) -> bytes:
        _check_file(self._paths[index])
        try:
            return Path(self._paths[index]).read_bytes()
        except OSError as error:
            raise BrokenImage(f"it cannot be read ({error.strerror})") from None

    def sizes(self) -> list[int]:
        return [_size_of(path) for path in self._paths]

    def locate(self, indices: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._table, indices)

    def fetch(self, location: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.io.read_file(location), tf.zeros([1, 0, 4])
