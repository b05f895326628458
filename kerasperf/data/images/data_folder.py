"""Finds where in a data folder each split lies, and in which form."""

import functools
import itertools
import os
import re
from collections.abc import Collection, Sequence

from kerasperf.data import shards, splits
from kerasperf.data.images import files, label_table
from kerasperf.data.images.folders import ClassFolders, class_folders
from kerasperf.data.images.labels import Unlabelled
from kerasperf.data.images.listed_images import ListedImages
from kerasperf.data.images.packed import PackedImages
from kerasperf.data.images.parquet_shards import splits_of_rows
from kerasperf.data.images.records import RecordSource
from kerasperf.data.images.shard_files import Shards, find_shards, format_of
from kerasperf.data.splits import TRAIN
from kerasperf.data.tables import Hints
from kerasperf.data.walking import Entry, is_folder, visible_entries
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

Stored = ClassFolders | ListedImages | PackedImages | RecordSource

_PART_NAME = re.compile(
    r"(?i)(.*[\W_])?(part|batch|chunk|shard|vol|images|imgs)[\W_]*(\d+|(?<=[\W_])[a-z])"
)
_EXPECTED = """\
Expected class folders:       or a table of labels:        or shards:
  DIR/train/CLASS/IMAGE.jpg     DIR/train.csv, as in         DIR/train-00000-of-01024
  DIR/val/CLASS/IMAGE.jpg         filename,label             DIR/train-000000.tar
                                  images/a.jpg,cat           DIR/train-00000-of-00002.parquet"""


class DataFolder:
    """One level of a user's data: a folder, or a single table or shard.

    Args:
        root: The folder or file.
        hints: What the user has said of its files.
        own: The split that the name of `root` stands for, if any.
        is_file: Whether `root` is a file.

    Attributes:
        entries: What a folder holds.
        reasons: Why tables were passed over.
    """

    def __init__(self, root: str, hints: Hints, own: str | None, is_file: bool = False) -> None:
        self.root, self._hints, self._own = root, hints, own
        self.entries = [] if is_file else visible_entries(root)
        self.reasons: list[Unlabelled] = []
        has_folders = any(map(is_folder, self.entries))
        self._folders = _split_folders(self.entries)
        self._shards = find_shards(self.entries, beside_folders=has_folders)
        self._table_files = _tables_among(self.entries)
        self._used: set[str] = set()
        self._listed: set[tuple[str, str]] = set()  # each table that is used, with the split
        self._opened: list[Shards] = []
        self._splits_of_rows = functools.cache(splits_of_rows)
        self._has_class_folders = False
        if is_file and (format := format_of(root)):
            shards.mention_if_part(root)
            self._shards = {None: Shards(format, [root], is_chosen=True)}
        elif is_file:
            self._table_files = [root]
        self._is_one_split = _holds_classes(self.entries, self._folders.values())
        if self._is_one_split:
            self._folders = {}
        elif list(self._shards) == [None] and not self._folders:
            format, paths, _ = self._shards[None]
            is_archive = has_folders and format == "webdataset" and not paths[1:]  # of the folder
            self._shards = {} if is_archive else {own or TRAIN: self._shards[None]}

    def open(self, split: str, known: Collection[str] | None) -> Stored | None:
        """The images of `split`, if there are any. `known` are the classes, where they are known.

        Of several forms, TFRecords come first, then class folders, a table, and other shards.

        Raises:
            Unlabelled: Something is named for the split, and holds no labelled images.
        """
        folder, packed = self._folders.get(split), self._shards.get(split)
        self._used.add(folder or "")
        if packed and packed.format == "tfrecords":
            if folder:
                notice(f"{self.root} holds TFRecords, so the folder {folder} is not used.")
            return self._open_shards(packed, split)
        listing = class_folders(folder, known) if folder else None
        if listing is not None and listing.has_classes(known):
            self._has_class_folders = True
            return listing
        if self._has_class_folders and not folder:  # what lies beside them is archives and notes
            return None
        inside = visible_entries(folder) if folder else []
        reason = None
        try:
            if table := self._table(split, _tables_among(inside), known):
                return table
        except Unlabelled as error:
            reason = error
        if self._is_one_split and split == (self._own or TRAIN):
            return self._as_class_folders(split, known, [reason] if reason else self.reasons)
        within = find_shards(inside, beside_folders=bool(listing))
        if packed := within.get(split) or within.get(None) or self._shards_with(split):
            return self._open_shards(packed, split)
        if reason:
            raise reason
        if listing is None or (listing and (known is None or self.is_required(split))):
            return listing
        problem = "has images, but not in class folders" if listing.loose else "has no images"
        problem = "has no folder that is named for a class" if listing else problem
        hint = "".join(f" {reason}" for reason in self.reasons[:1])
        raise Unlabelled(f"{listing.where} {problem}.{hint}")

    def is_required(self, split: str) -> bool:
        """Whether `split` has to be labelled. A test split is often published without labels."""
        name = os.path.basename(self._folders.get(split, ""))
        return split == TRAIN or split == "val" and (not name or splits.is_split(name))

    def mention_unused(self) -> None:
        """Names the folders, shards and tables that might have been meant as data."""
        has_table = bool(self._used & set(self._table_files))
        names = [
            f"{entry.name}/"
            for entry in self.entries
            if is_folder(entry) and entry.path not in self._used and not has_table
        ]
        for packed in self._shards.values():
            if packed.paths[0] not in self._used:
                more = f" and {len(packed.paths) - 1:,} like it" if packed.paths[1:] else ""
                names.append(os.path.basename(packed.paths[0]) + more)
        tables = (path for path in self._table_files if path not in self._used)
        names += [name for name in map(os.path.basename, tables) if splits.split_of(name)]
        for path in sorted({path for path, _ in self._listed}.intersection(self._table_files)):
            own = (split for split in self._tables[path] if (path, split) not in self._listed)
            names += [f"the {split} rows of {os.path.basename(path)}" for split in own]
        if names:
            notice(f"{self.root}: not used: {shown(names)}.")

    def _as_class_folders(
        self, split: str, known: Collection[str] | None, reasons: Sequence[Unlabelled]
    ) -> ClassFolders:
        """Reads `root` itself. `reasons` are why the tables in it were passed over."""
        if reasons and self._hints.columns:
            raise reasons[0]
        listing = class_folders(self.root, known)
        names = [name for name in listing.filled if name not in (known or ())]
        if reasons and len(list(filter(_PART_NAME.fullmatch, names))) > 1:
            raise InputError(
                f"{self.root}: {shown(names)} are named as parts of one set, and no table beside "
                f"them gives the labels. {' '.join(map(str, reasons[:5]))} If they are the "
                f"classes, move them into {os.path.join(self.root, split)}."
            )
        for name, path in listing.filled.items():
            is_held_out = splits.is_split(name) and splits.split_of(name) != TRAIN
            if is_held_out and name not in (known or ()):
                raise InputError(
                    f"{path} is named for a split, and would be read as one more class. Move the "
                    f"class folders into {os.path.join(self.root, split)}."
                )
        self._used |= {entry.path for entry in self.entries}
        self._has_class_folders = True
        notice(
            f"{self.root} is read as the class folders of one split, {split}: "
            f"{shown(list(listing.filled))}."
        )
        for reason in reasons:
            notice(f"a table is not used: {reason}")
        return listing

    def _shards_with(self, split: str) -> Shards | None:
        """Parquet may name each row's split in a column, which overrules the shards' names."""
        own = self._shards.get(split)
        others = [] if self._listed else [*self._opened, *self._shards.values()]
        for packed in filter(None, [own, *others]):
            named = self._splits_of_rows(tuple(packed.paths)) if packed.format == "parquet" else ()
            if split in named or (packed is own and not named):
                return packed
        return None

    def _open_shards(self, packed: Shards, split: str) -> Stored:
        self._opened.append(packed)
        self._used.update(packed.paths)
        return packed.open(split, self._hints)

    def _table(
        self, split: str, inside: Sequence[str], known: Collection[str] | None
    ) -> ListedImages | None:
        """Of several tables, one in the split's folder comes first, then one named for it."""
        found = {path: self._read(path, split) for path in inside} | self._tables
        having = [path for path, listed in found.items() if split in listed]
        named = [path for path in having if splits.split_of(os.path.basename(path)) == split]
        best = [path for path in having if path in inside] or named or having
        best = shards.whole_set(best) if best[1:] else best
        if best[1:]:
            raise InputError(
                f"Both {best[0]} and {best[1]} list {split} images. Give the one that is meant as "
                "the data, or move the other elsewhere."
            )
        if not best:
            return None
        self._used.update(best)
        self._listed.add((best[0], split))
        table = found[best[0]][split]
        if known and not self.is_required(split) and set(table.labels).isdisjoint(known):
            raise Unlabelled(f"{table.where}: no {split} row has one of the classes as its label.")
        return table.locate()

    @functools.cached_property
    def _tables(self) -> dict[str, dict[str, ListedImages]]:
        return {
            path: self._read(path, splits.split_of(os.path.basename(path)) or self._own)
            for path in self._table_files
        }

    def _read(self, path: str, split: str | None) -> dict[str, ListedImages]:
        guesses = not self._is_one_split or label_table.is_named_for_labels(path)
        try:
            return label_table.read_table(path, self._hints, split, guesses=guesses)
        except Unlabelled as error:
            self.reasons.append(error)
            return {}


def wrong_layout(problem: str) -> InputError:
    return InputError(f"{problem}\n{_EXPECTED}")


def shown(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")


def _tables_among(entries: Sequence[Entry]) -> list[str]:
    return [e.path for e in entries if label_table.may_be_table(e.name) and not is_folder(e)]


def _split_folders(entries: Sequence[Entry]) -> dict[str, str]:
    """A folder whose whole name is a split's wins over one such as `train_old`."""
    folders = {}
    for split in (TRAIN, *splits.HELD_OUT):
        named = [e for e in entries if splits.split_of(e.name) == split and is_folder(e)]
        exact = [entry for entry in named if splits.is_split(entry.name)]
        best = [entry.path for entry in exact or named]
        if best[1:] and (split == TRAIN or split == "val" and exact):
            raise InputError(f"Both {best[0]} and {best[1]} exist. Keep one of them there.")
        if len(best) == 1:
            folders[split] = best[0]
    return folders


def _holds_classes(entries: Sequence[Entry], named: Collection[str]) -> bool:
    """Whether two folders hold images, and none that is `named` for a split holds folders."""
    if any(is_folder(inner) for folder in named for inner in visible_entries(folder)):
        return False
    others = (entry.path for entry in entries if is_folder(entry) and entry.path not in named)
    with_images = (
        folder
        for folder in others
        if any(files.has_image_suffix(inner.name) for inner in visible_entries(folder))
    )
    return len(list(itertools.islice(with_images, 2))) == 2
