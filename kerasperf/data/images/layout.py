"""Tells how a data folder is laid out, and opens its splits."""

import dataclasses
import os
import re
from collections.abc import Sequence

from kerasperf.data.images import files, record_labels
from kerasperf.data.images.folders import ClassFolders
from kerasperf.data.images.records import RecordSource
from kerasperf.data.images.split import ImageSplit
from kerasperf.data.walking import Entry, is_folder, visible_entries
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import PathLike, checked, exists, is_dir, is_file

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "validation", "valid")}
_RECORD_NAME = re.compile(r"([a-z]+)(-.*|[_.]\d.*|(_.*)?\.tfrec(ords?)?(-.*)?)", re.DOTALL)
_BESIDE_RECORDS = (*files.NOTE_SUFFIXES, ".idx", ".index", ".md5", ".sha256", ".tar", ".zip")
_EXPECTED = """\
Expected class folders:            or TFRecords:
  DIR/train/CLASS/IMAGE.jpg          DIR/train-00000-of-01024
  DIR/val/CLASS/IMAGE.jpg            DIR/validation-00000-of-00128"""


@dataclasses.dataclass(frozen=True)
class ImageData:
    """The images in a data folder. It has one split at least.

    Attributes:
        train: The training split.
        val: The validation split.
        class_names: The name of each label, from 0.
        format: "folders" or "tfrecords".
    """

    train: ImageSplit | None
    val: ImageSplit | None
    class_names: list[str]
    format: str


def open_images(data_dir: PathLike, class_names: Sequence[str] | None = None) -> ImageData:
    """Lists the images in `data_dir`, and decodes none.

    Args:
        data_dir: Holds `train/` and `val/` class folders, or `train-*` and `validation-*`
            TFRecords, which may also lie in folders of those names. It may be a URL.
        class_names: The classes of a trained model, to number the data's classes by.

    Raises:
        InputError: The folder is laid out otherwise, or has a class that it should not.
    """
    root = checked(data_dir)
    folders = _split_folders(root)
    beside = visible_entries(root)
    records = {}
    for split, names in _SPLIT_NAMES.items():
        paths = _record_files(beside, names)
        if paths and split in folders:
            notice(f"{root} holds TFRecords, so the folder {folders[split]} is not used.")
        elif split in folders:
            inside = visible_entries(folders[split])
            paths = [] if any(map(is_folder, inside)) else _record_files(inside, names)
        if paths:
            records[split] = paths
    if records:
        return _open_records(records, class_names)
    return _open_folders(list_class_folders(root), class_names)


def list_class_folders(root: str) -> dict[str, ClassFolders]:
    """The listing of "train", of "val", or of both in that order."""
    listings = {split: ClassFolders(path) for split, path in _split_folders(root).items()}
    if not listings:
        entries = visible_entries(root)
        if not entries:
            raise _wrong_layout(root, "is empty")
        held = ", ".join(entry.name + "/" * is_folder(entry) for entry in entries[:5])
        held += f" and {len(entries) - 5:,} more" if entries[5:] else ""
        raise _wrong_layout(root, f"has no train/ or val/ folder and no TFRecords, only {held}")
    for listing in listings.values():
        if not len(listing):
            problem = "has images, but not in class folders" if listing.loose else "has no images"
            raise _wrong_layout(listing.folder, problem)
    return listings


def _split_folders(root: str) -> dict[str, str]:
    if not is_dir(root):
        raise _wrong_layout(root, "is not a folder" if exists(root) else "does not exist")
    entries = visible_entries(root)
    folders = {}
    for split, names in _SPLIT_NAMES.items():
        matches = [e.path for e in entries if e.name.lower() in names and is_folder(e)]
        if len(matches) > 1:
            raise InputError(f"Both {matches[0]} and {matches[1]} exist. Keep one of them there.")
        if matches:
            folders[split] = matches[0]
    return folders


def _record_files(entries: Sequence[Entry], names: Sequence[str]) -> list[str]:
    paths = []
    for entry in entries:
        name = entry.name.lower()
        match = _RECORD_NAME.fullmatch(name)
        if not match or match[1] not in names or name.endswith(_BESIDE_RECORDS):
            continue
        if is_folder(entry) or files.is_image(entry.path):
            continue
        if not is_file(entry.path):
            raise InputError(f"{entry.path} is not a regular file, or is a link to nothing.")
        paths.append(entry.path)
    return paths


def _open_records(paths: dict[str, list[str]], class_names: Sequence[str] | None) -> ImageData:
    sources = {
        split: RecordSource(f"{os.path.dirname(found[0])}'s {split} TFRecords", found)
        for split, found in paths.items()
    }
    stored = [source.labels for source in sources.values()]
    if class_names is None:
        class_names, label_of = record_labels.find_classes(stored)
    else:
        label_of = record_labels.match_classes(stored, class_names)
    splits = {name: source.split(label_of, len(class_names)) for name, source in sources.items()}
    return ImageData(splits.get("train"), splits.get("val"), list(class_names), "tfrecords")


def _open_folders(
    listings: dict[str, ClassFolders], class_names: Sequence[str] | None
) -> ImageData:
    owner = "the model"
    if class_names is None:
        first = next(iter(listings.values()))
        class_names, owner = first.names(), first.folder
    splits = {name: listing.split(class_names, owner) for name, listing in listings.items()}
    return ImageData(splits.get("train"), splits.get("val"), list(class_names), "folders")


def _wrong_layout(path: str, problem: str) -> InputError:
    return InputError(f"{path} {problem}.\n{_EXPECTED}")
