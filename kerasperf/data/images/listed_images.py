"""The files that a table lists for one split, wherever near the table they lie."""

import array
import collections
import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from kerasperf.data import splits
from kerasperf.data.images import files, labels
from kerasperf.data.images.labels import Unlabelled
from kerasperf.data.images.split import ImageSplit
from kerasperf.data.walking import is_folder, located, visible_entries
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import is_file, is_url

_SUFFIXES_LEFT_OUT = (".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".PNG", ".tif", ".tiff", ".webp")
_FOLDERS_OF_TABLES = ("annotations", "labels", "lists", "meta", "metadata", "splits")
_SAMPLED = 7


class ListedImages:
    """The rows of one split. `locate` turns their names into paths.

    Attributes:
        where: The table.
        paths: The images, in the order that class folders would give.
        labels: Each one's class.
    """

    format = "table"

    def __init__(
        self, table: str, split: str, names: list[str], texts: list[str], lines: "array.array[int]"
    ) -> None:
        self.where, self._split = table, split
        self.paths, self.labels, self._lines = names, texts, lines
        self._listings: dict[str, dict[str, str]] = {}

    def locate(self) -> "ListedImages":
        """Raises `Unlabelled` if there are no labels, or the files are nowhere to be found."""
        if not any(self.labels) or set(self.labels) == {"-1"}:
            raise Unlabelled(f"{self.where}: the {self._split} rows have no labels.")
        if "" in self.labels:
            raise InputError(
                f"{self._line(self.labels.index(''))}: there is no label. Give the image one, or "
                "remove the row."
            )
        folder, parts = self._image_folders()
        found = [self._file(folder, row) for row in range(len(self.paths))]
        holders = _holders(parts) if None in found else {}
        self.paths = [
            path or self._file_in_parts(holders, row) or located(folder, self.paths[row])
            for row, path in enumerate(found)
        ]
        self._listings.clear()
        order = sorted(self._distinct(), key=self.labels.__getitem__)
        self.paths, self.labels = ([part[n] for n in order] for part in (self.paths, self.labels))
        self._lines = array.array("I", (self._lines[row] for row in order))
        return self

    def names(self) -> list[str]:
        names = labels.in_order(self.labels)
        folded = sorted(names, key=str.casefold)
        for one, other in itertools.pairwise(folded):
            if one.casefold() == other.casefold():
                notice(f"{self.where}: the labels {one!r} and {other!r} are two classes.")
                break
        return names

    def split(self, class_names: Sequence[str], owner: str) -> ImageSplit:
        """Labels the images by `class_names`, which are those of `owner`."""
        label_of = {name: label for label, name in enumerate(class_names)}
        for row, label in enumerate(self.labels):
            if label not in label_of:
                labels.check_known([label], class_names, self._line(row), owner)
        causes = enumerate(map(files.why_broken, self.paths))
        broken = {row: f"{cause} ({self._line(row)})" for row, cause in causes if cause}
        sound = {label for row, label in enumerate(self.labels) if row not in broken}
        for row in (row for row in broken if self.labels[row] not in sound):  # such as a total
            raise InputError(
                f"{self.paths[row]}: {broken[row]}. No other image has its label, "
                f"{self.labels[row]!r:.80}. Repair the file or remove the row."
            )
        numbers = np.array([label_of[label] for label in self.labels])
        return ImageSplit(
            self.where, files.FileSource(self.paths), numbers, len(class_names), broken
        )

    def check_apart(self, held_out: "ListedImages") -> None:
        """Refuses an image that would be both trained and scored on."""
        rows = {path: row for row, path in enumerate(held_out.paths)}
        for row, path in enumerate(self.paths):
            if path in rows:
                raise InputError(
                    f"{path} is listed for training ({self._line(row)}) and for scoring "
                    f"({held_out._line(rows[path])}). Keep it in one of them."
                )

    def _line(self, row: int) -> str:
        return f"{self.where}, line {self._lines[row]}"

    def _distinct(self) -> Iterator[int]:
        """The rows in the order of their paths, less those that repeat another."""
        order = sorted(range(len(self.paths)), key=self.paths.__getitem__)
        repeats = []
        for _, same in itertools.groupby(order, self.paths.__getitem__):
            first, *others = same
            for row in others:
                if self.labels[row] != self.labels[first]:
                    raise InputError(
                        f"{self._line(row)}: {self.paths[row]} has the label {self.labels[row]!r}, "
                        f"but {self.labels[first]!r} on line {self._lines[first]}. Keep one."
                    )
            repeats += others
            yield first
        if repeats:
            notice(
                f"{self.where}: {len(repeats):,} rows repeat another, such as line "
                f"{self._lines[min(repeats)]}. Each image is used once."
            )

    def _file(self, folder: str, row: int) -> str | None:
        """A name may lack its suffix, and the folder of its class."""
        name = self.paths[row]
        suffixes = ("", *(() if files.has_image_suffix(name) else _SUFFIXES_LEFT_OUT))
        try:
            tried = (
                located(os.path.join(folder, inner) if inner else folder, name + suffix)
                for inner in ("", self.labels[row].replace("\0", ""))
                for suffix in suffixes
            )
            return next(filter(None, map(self._if_there, tried)), None)
        except InputError as error:
            raise InputError(f"{self._line(row)}: {error}") from None

    def _file_in_parts(self, holders: dict[str, set[str]], row: int) -> str | None:
        keys = _stem(self.paths[row]), _stem(self.labels[row])
        folders = sorted({folder for key in keys for folder in holders.get(key, ())})
        found = [path for folder in folders if (path := self._file(folder, row))]
        if found[1:]:
            raise InputError(
                f"{self._line(row)}: both {found[0]} and {found[1]} have that name. Write each "
                "path from the table's folder."
            )
        return found[0] if found else None

    def _if_there(self, path: str) -> str | None:
        """A store is asked for each folder's listing, and not for each file."""
        if is_url(path):
            if (folder := os.path.dirname(path)) not in self._listings:
                self._listings[folder] = {}
                with contextlib.suppress(InputError):
                    self._listings[folder] = {e.name: e.path for e in visible_entries(folder)}
            if listing := self._listings[folder]:
                path = listing.get(os.path.basename(path), "")
        return path if is_file(path) else None

    def _image_folders(self) -> tuple[str, list[str]]:
        """The folder that the names start at, and those that may hold other parts of the set.

        One that is named for this split comes first. One that repeats its names, as a folder of
        masks does, is no part.
        """
        top = os.path.dirname(self.where)
        sample = range(0, len(self.paths), len(self.paths) // _SAMPLED + 1)
        ranks: dict[str, tuple[int, int]] = {}
        levels = []
        for level in _levels(top):
            levels.append(level)
            for folder in level:
                if found := sum(self._file(folder, row) is not None for row in sample):
                    own = splits.split_of(folder.removeprefix(top))
                    ranks[folder] = -found, (own != self._split) + (own not in (self._split, None))
            if ranks and min(ranks.values()) < (-(len(sample) // 2), 2):
                break
        if not ranks:
            raise Unlabelled(
                f"{self._line(0)}: {self.paths[0]!r:.200} is not found from {top or '.'} or a "
                "folder near it. Write each path from the table's folder."
            )
        best, *others = (folder for folder, rank in ranks.items() if rank == min(ranks.values()))
        held = [row for row in sample if self._file(best, row)]
        parts = [
            folder
            for folder in next(level for level in levels if best in level)
            if splits.split_of(folder.removeprefix(top)) == splits.split_of(best.removeprefix(top))
            and not any(self._file(folder, row) for row in held)
        ]
        if others := [folder for folder in others if folder not in parts]:
            raise InputError(
                f"{self.where}: its files are both in {best} and in {others[0]}. Write each path "
                "from the table's folder."
            )
        return best, parts


def mention_unlisted(used: Sequence[ListedImages]) -> None:
    """Counts the images that lie among those of `used`, and are none of them."""
    folders = {os.path.dirname(path) for listing in used for path in listing.paths}
    there = sum(
        files.has_image_suffix(name)
        for folder in folders
        if os.path.isdir(folder or ".")  # a store is not listed for this
        for name in os.listdir(folder or ".")
        if not name.startswith(".")
    )
    if (extra := there - sum(len(listing.paths) for listing in used)) > 0:
        notice(f"{extra:,} images beside those that {used[0].where} lists are not used.")


def _holders(folders: Sequence[str]) -> dict[str, set[str]]:
    """For each name in `folders`, without its suffix, those that hold it."""
    holders = collections.defaultdict(set)
    for folder in folders:
        for entry in visible_entries(folder):
            holders[_stem(entry.name)].add(folder)
    return holders


def _stem(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").partition("/")[0].partition(".")[0]


def _levels(top: str) -> Iterator[list[str]]:
    level = [top]
    yield level
    for _ in range(2):
        yield (level := [inner for folder in level for inner in _folders_in(folder)])
    if os.path.basename(top).lower() in _FOLDERS_OF_TABLES:
        yield [parent := os.path.dirname(top)]
        yield [folder for folder in _folders_in(parent) if folder != top]


def _folders_in(folder: str) -> list[str]:
    entries = visible_entries(folder or ".")
    return [os.path.join(folder, entry.name) for entry in entries if is_folder(entry)]
