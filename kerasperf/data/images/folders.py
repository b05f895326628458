"""Reads a split that is laid out as a folder a class."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kerasperf.data import shards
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
        where: The split's folder.
        classes: The name and files of each folder in it.
        filled: By name, the path of each that holds images.
        loose: Images that lie in no class folder.
    """

    format = "folders"

    def __init__(self, folder: str) -> None:
        entries = visible_entries(folder)
        inner = [entry for entry in entries if is_folder(entry)]
        with ThreadPoolExecutor(_LISTING_THREADS) as pool:
            found = list(pool.map(files.find_images, [entry.path for entry in inner]))
        names = [class_name(os.fsencode(entry.name)) for entry in inner]
        self.where = folder
        self.classes = list(zip(names, found, strict=True))
        self.filled = {n: e.path for n, e, f in zip(names, inner, found, strict=True) if f.paths}
        self.loose = [e.path for e in entries if not is_folder(e) and files.is_image(e.path)]

    def __len__(self) -> int:
        return sum(len(found.paths) for _, found in self.classes)

    def has_classes(self, known: Collection[str] | None) -> bool:
        """Whether its folders are classes: one of those `known`, or else any two."""
        return len(self.filled) > 1 if known is None else not self.filled.keys().isdisjoint(known)

    def names(self) -> list[str]:
        """The classes in the order of their labels. An empty folder keeps its place."""
        empty = [name for name, found in self.classes if not found.paths]
        _mention(empty, f"class folders in {self.where} hold no images")
        return sorted({name for name, _ in self.classes})

    def split(self, class_names: Sequence[str], owner: str) -> ImageSplit:
        """Labels the images by `class_names`, which are those of `owner`."""
        paths, labels, broken = self.labelled(class_names, owner)
        source = files.FileSource(paths)
        return ImageSplit(self.where, source, np.array(labels), len(class_names), broken)

    def labelled(
        self, class_names: Sequence[str], owner: str
    ) -> tuple[list[str], list[int], dict[int, str]]:
        """The paths, their labels, and by index the cause for those known to be broken."""
        self._check_nesting()
        label_of = {name: label for label, name in enumerate(class_names)}
        paths: list[str] = []
        labels: list[int] = []
        causes: dict[str, str] = {}
        for name, found in self.classes:
            if not found.paths:
                continue
            if name not in label_of:
                raise InputError(
                    f"{self.where} has the class folder {name!r}, which is not among the "
                    f"{len(class_names)} classes of {owner}.{suggestion(name, class_names)}"
                )
            paths += found.paths
            labels += [label_of[name]] * len(found.paths)
            causes |= found.broken
        others = [path for _, found in self.classes for path in found.others]
        _mention(others, f"files in {self.where} are ignored, as backups or not images")
        _mention(self.loose, f"images in {self.where} are ignored, since they have no class")
        broken = {index: causes[path] for index, path in enumerate(paths) if path in causes}
        return paths, labels, broken

    def _check_nesting(self) -> None:
        """Refuses a folder that repeats others, and points out classes one level further down."""
        below = {
            name: {path[len(self.filled[name]) + 1 :].partition("/")[0] for path in found.paths}
            for name, found in self.classes
            if found.paths and _is_nested(found.paths[0], self.filled[name])
        }
        for name, inner in below.items():
            if len(inner) > 1 and inner <= self.filled.keys() - below.keys():
                raise InputError(
                    f"{self.filled[name]} holds class folders, as {self.where} does, and would be "
                    "read as one more class. Move it elsewhere."
                )
        first = next(iter(below.values()), set())
        if len(first) > 1 and list(below.values()).count(first) == len(self.filled):
            notice(
                f"the classes of {self.where} are its own folders, such as {min(below)!r}. If they "
                f"are the folders in those, such as {min(first)!r}, move these up."
            )
        paths = {name: found.paths for name, found in self.classes}
        for name in self.filled:
            original = shards.original_name(name)
            if original != name and original in self.filled:
                own, theirs = (set(map(os.path.basename, paths[n])) for n in (name, original))
                if own & theirs:
                    raise InputError(
                        f"{self.filled[name]} looks like a copy of {self.filled[original]}, and "
                        "would be read as one more class. Move it elsewhere, or rename it."
                    )


def class_folders(folder: str, known: Collection[str] | None) -> ClassFolders:
    """The classes in `folder`, or below the one folder in it, as an unpacked archive has them."""
    listing = outer = ClassFolders(folder)
    while len(listing.filled) == 1 and not listing.has_classes(known):
        (inner,) = listing.filled.values()
        if os.path.islink(inner) and listing is not outer:  # it may lead in a circle
            break
        listing = ClassFolders(inner)
    if listing is outer or not listing.has_classes(known):
        return outer
    notice(f"{folder} has images in one folder alone, so the classes are those in {listing.where}.")
    _mention(outer.loose, f"images in {folder} are ignored, since they have no class")
    return listing


def _is_nested(path: str, folder: str) -> bool:
    return os.path.dirname(path) != folder


def _mention(names: Sequence[str], what: str) -> None:
    if names:
        notice(
            f"some {what}: {names[0]}" + (f" and {len(names) - 1:,} more." if names[1:] else ".")
        )
