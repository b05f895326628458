"""Reads a split that is laid out as a folder a class."""

import os
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kerasperf.data.images import files
from kerasperf.data.images.split import ImageSplit
from kerasperf.data.walking import is_folder, visible_entries
from kerasperf.runtime.errors import InputError, suggestion
from kerasperf.runtime.notices import notice

_LISTING_THREADS = 8  # they wait on the disk, which may be far away


def class_name(raw: bytes) -> str:
    """A name that can be printed and stored, and is the same from macOS as from Linux."""
    return unicodedata.normalize("NFC", raw.decode(errors="backslashreplace"))


class ClassFolders:
    """The listing of one split's folder.

    Attributes:
        folder: The split's folder.
        classes: The name and files of each folder in it.
        loose: Images that lie in no class folder.
    """

    def __init__(self, folder: str) -> None:
        entries = visible_entries(folder)
        inner = [entry for entry in entries if is_folder(entry)]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            found = list(pool.map(files.find_images, [entry.path for entry in inner]))
        names = [class_name(os.fsencode(entry.name)) for entry in inner]
        self.folder = folder
        self.classes = list(zip(names, found, strict=True))
        self.loose = [e.path for e in entries if not is_folder(e) and files.is_image(e.path)]

    def __len__(self) -> int:
        return sum(len(found.paths) for _, found in self.classes)

    def names(self) -> list[str]:
        """The classes in the order of their labels. An empty folder keeps its place."""
        empty = [name for name, found in self.classes if not found.paths]
        _mention(empty, f"class folders in {self.folder} hold no images")
        return sorted({name for name, _ in self.classes})

    def split(self, class_names: Sequence[str], owner: str) -> ImageSplit:
        """Labels the images by `class_names`, which are those of `owner`."""
        paths, labels, broken = self.labelled(class_names, owner)
        source = files.FileSource(paths)
        return ImageSplit(self.folder, source, np.array(labels), len(class_names), broken)

    def labelled(
        self, class_names: Sequence[str], owner: str
    ) -> tuple[list[str], list[int], dict[int, str]]:
        """The paths, their labels, and by index the cause for those known to be broken."""
        label_of = {name: label for label, name in enumerate(class_names)}
        paths: list[str] = []
        labels: list[int] = []
        causes: dict[str, str] = {}
        for name, found in self.classes:
            if not found.paths:
                continue
            if name not in label_of:
                raise InputError(
                    f"{self.folder} has the class folder {name!r}, which is not among the "
                    f"{len(class_names)} classes of {owner}.{suggestion(name, class_names)}"
                )
            paths += found.paths
            labels += [label_of[name]] * len(found.paths)
            causes |= found.broken
        others = [path for _, found in self.classes for path in found.others]
        _mention(others, f"files in {self.folder} are ignored, since they are not images")
        _mention(self.loose, f"images in {self.folder} are ignored, since they have no class")
        broken = {index: causes[path] for index, path in enumerate(paths) if path in causes}
        return paths, labels, broken


def _mention(names: Sequence[str], what: str) -> None:
    if names:
        notice(
            f"some {what}: {names[0]}" + (f" and {len(names) - 1:,} more." if names[1:] else ".")
        )
