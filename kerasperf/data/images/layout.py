"""Opens the splits of a user's images, however they are laid out."""

import dataclasses
import os
from collections.abc import Collection, Sequence

from kerasperf.data import splits
from kerasperf.data.images import record_labels
from kerasperf.data.images.data_folder import DataFolder, Stored, shown, wrong_layout
from kerasperf.data.images.labels import Unlabelled
from kerasperf.data.images.listed_images import ListedImages, mention_unlisted
from kerasperf.data.images.records import RecordSource
from kerasperf.data.images.split import ImageSplit
from kerasperf.data.splits import TRAIN
from kerasperf.data.tables import Hints
from kerasperf.data.walking import is_folder
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import PathLike, checked, exists, is_dir

_MOST_LEVELS = 5  # TFDS has a name, a configuration and a version
_TFDS_DOWNLOADS = "downloads"


@dataclasses.dataclass(frozen=True)
class ImageData:
    """The images in a data folder. It has one split at least.

    Attributes:
        train: The training split.
        val: The held-out split: the first there is of val, dev, eval and test.
        class_names: The name of each label, from 0.
        format: "folders", "table", "tfrecords", "webdataset" or "parquet".
    """

    train: ImageSplit | None
    val: ImageSplit | None
    class_names: list[str]
    format: str


def open_images(
    data_dir: PathLike,
    class_names: Sequence[str] | None = None,
    *,
    columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> ImageData:
    """Lists the images in `data_dir`, and decodes none.

    Args:
        data_dir: A folder or URL with class folders, a table of labels, or TFRecord, TFDS,
            WebDataset or Parquet shards. It may also be such a table itself.
        class_names: The classes of a trained model, to number the data's classes by.
        columns: The names of the image's column and the label's, where they cannot be told.
        encoding: That of a table with no byte-order mark; by default UTF-8.

    Raises:
        InputError: The data is laid out otherwise, lacks a shard, or has a class that it should
            not.
    """
    stored = find_splits(checked(data_dir), Hints.of(encoding, columns), class_names)
    first = next(iter(stored.values()))
    records = [found.labels for found in stored.values() if isinstance(found, RecordSource)]
    owner = first.where if class_names is None else "the model"
    if class_names is None and isinstance(first, RecordSource):
        class_names, label_of = record_labels.find_classes(records)
    else:
        class_names = first.names() if class_names is None else class_names
        label_of = record_labels.match_classes(records, class_names) if records else {}
    opened = {
        split: found.split(label_of, len(class_names))
        if isinstance(found, RecordSource)
        else found.split(class_names, owner)
        for split, found in stored.items()
    }
    return ImageData(opened.get(TRAIN), opened.get("val"), list(class_names), first.format)


def find_splits(root: str, hints: Hints, known: Collection[str] | None = None) -> dict[str, Stored]:
    """What holds "train", "val", or both in that order. `known` are a trained model's classes."""
    if not exists(root):
        raise wrong_layout(f"{root} does not exist.")
    is_file, path, own, folders = not is_dir(root), root, None, []
    for _ in range(_MOST_LEVELS):
        name = os.path.basename(path.rstrip("/"))
        if is_file or splits.is_split(name):
            own = splits.split_of(name)
        folders.append(folder := DataFolder(path, hints, own, is_file))
        if stored := _splits_in(folder, known):
            folder.mention_unused()
            return stored
        inner = [e.path for e in folder.entries if is_folder(e) and e.name != _TFDS_DOWNLOADS]
        if len(inner) != 1:
            break
        path = inner[0]
    for reason in (reason for folder in folders for reason in folder.reasons):
        raise wrong_layout(str(reason))
    held = [entry.name + "/" * is_folder(entry) for entry in folders[0].entries]
    problem = f"has no class folders, table of labels or shards, only {shown(held)}"
    raise wrong_layout(f"{root} {problem if held else 'is empty'}.")


def _splits_in(folder: DataFolder, known: Collection[str] | None) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    passed_over = []
    for split in (TRAIN, *splits.HELD_OUT):
        try:
            found = folder.open(split, known)
        except Unlabelled as error:
            if folder.is_required(split):
                raise wrong_layout(str(error)) from None
            passed_over.append(error)
            continue
        if found is None:
            continue
        if split == TRAIN:
            stored[TRAIN] = found
            known = known or found.names()
            continue
        if split != "val" and stored:
            notice(f"{folder.root} has no validation split, so its {split} split is scored.")
        stored["val"] = found
        break
    for reason in passed_over if stored else ():
        notice(f"{reason} It is not scored.")
    folder.reasons[:0] = passed_over
    if listed := [found for found in stored.values() if isinstance(found, ListedImages)]:
        for held_out in listed[1:]:
            listed[0].check_apart(held_out)
        mention_unlisted(listed)
    return stored
