"""Reads a table that lists image files with their labels: CSV, TSV or JSON Lines."""

import array
import os
import re
import sys
from collections.abc import Iterator, Sequence

from kerasperf.data import json_items, split_column, splits, tables
from kerasperf.data.images import labels
from kerasperf.data.images.files import IMAGE_SUFFIXES
from kerasperf.data.images.labels import NAME_THE_COLUMNS, Unlabelled, label_text
from kerasperf.data.images.listed_images import ListedImages
from kerasperf.data.split_column import SplitColumn
from kerasperf.data.tables import Header, Hints, listed, plain_name
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.text_files import Text, open_text

_TABLE_NAME = re.compile(r"(?i).*\.(csv|tsv|jsonl|(txt))(\.(gz|bz2|xz))?")
_NAMES_AN_IMAGE = re.compile(rf"(?i)({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b")
_NO_VALUE = re.compile(r"NaN|nan|NULL|null|n/a|#?N/A|#[A-Z/0]+[!?]")  # as programs write that

_Row = tuple[int, object, object, str | None]  # its line, file, label and split


def may_be_table(name: str) -> bool:
    """Whether a file in a data folder is worth opening. A contest's sample has made-up labels."""
    found = _TABLE_NAME.fullmatch(name)
    is_note = found and found[2] and not splits.split_of(name)
    return bool(found) and not is_note and "submission" not in name.lower()


def is_named_for_labels(path: str) -> bool:
    name = os.path.basename(path)
    return bool(splits.split_of(name) or re.search("(?i)label|annot|class|truth", name))


def read_table(
    path: str, hints: Hints, split: str | None, *, guesses: bool = True
) -> dict[str, ListedImages]:
    """The images of each split that a table lists.

    A row that names no split belongs to `split`. Without that, its path may tell, and otherwise
    it is for training. With `guesses`, the one column beside the image's is the label, whatever
    its name.

    Raises:
        Unlabelled: It is no table of images and labels.
    """
    rows: dict[str, tuple[list[str], list[str], array.array[int]]] = {}
    with open_text(path, hints.encoding, max_bytes=tables.MAX_FILE_BYTES) as text:
        is_json = json_items.is_json(text)
        found = _json_rows(text, hints) if is_json else _table_rows(text, hints, guesses)
        for line, name, label, own in found:
            if not isinstance(name, str | int) or not (name := str(name).strip()):
                raise InputError(f"{path}, line {line}: no image file is named.")
            if isinstance(label, list | dict):
                raise InputError(f"{path}, line {line}: expected one label. Found: {label!r:.60}.")
            label, is_told = label_text(label), bool(own or split)
            label = "" if _NO_VALUE.fullmatch(label) else sys.intern(label)
            own = own or split or _split_of_folder(name, label) or splits.TRAIN
            names, texts, lines = rows.setdefault(own, ([], [], array.array("I")))
            names.append(name.removesuffix(".0") if name[:-2].isdecimal() else name)
            texts.append(label)
            lines.append(line)
    if not rows:
        raise Unlabelled(f"{path} lists no images.")
    if not any(any(texts) for _, texts, _ in rows.values()):
        raise Unlabelled(f"{path}: its labels are all empty.")
    names = next(iter(rows.values()))[0]
    if len(rows) == 1 and not is_told and os.path.isabs(names[0]):  # such as /srv/dev/images/a.jpg
        rows = {splits.TRAIN: rows.popitem()[1]}
    return {own: ListedImages(path, own, *columns) for own, columns in rows.items()}


def _table_rows(text: Text, hints: Hints, guesses: bool) -> Iterator[_Row]:
    header, (image, label) = _header(text, hints, guesses)
    is_data = bool(_NAMES_AN_IMAGE.search(header.cells[image]))
    names = [] if is_data else list(map(plain_name, header.cells))
    for place in (image, label) if names else ():
        if names.count(names[place]) > 1:
            raise InputError(
                f"{text.name}, line {header.line}: two columns are named {header.cells[place]}."
            )
    split, column = split_column.find(names), SplitColumn()
    width = max(place + 1 for place, cell in enumerate(header.cells) if cell.strip())
    above = header._replace(line=header.line - is_data)
    for line, row in tables.read_rows(text, above, width):
        where = f"{text.name}, line {line}"
        tables.check_closed(row, _NAMES_AN_IMAGE, where)
        if row == header.cells and not is_data:  # joined files repeat their header
            continue
        row += [""] * (width - len(row))
        if "\n" in row[image].strip() + row[label].strip():
            raise InputError(f"{where}: a name has a line break. Is a quote left open?")
        own = None if split is None else column.read(names[split], row[split], where)
        yield line, row[image], row[label], own


def _header(text: Text, hints: Hints, guesses: bool) -> tuple[Header, list[int]]:
    """The header, or the first row if there is none, and the columns of image and label."""
    with_image = None
    for row in tables.first_rows(text, ",;\t| "):
        filled = [place for place, cell in enumerate(row.cells) if cell.strip()]
        places = labels.find_columns(row.cells, hints) if row.delimiter != " " else None
        if places and set(places) <= set(filled):
            if not hints.columns:
                _mention_other_labels(row.cells, places[1], text.name)
            return row, places
        if len(filled) == 2 and row.cells[filled[0]].strip().lower().endswith(IMAGE_SUFFIXES):
            if with_image or hints.columns:
                break
            return row, filled
        image = labels.place_of(row.cells, labels.IMAGE_NAMES)
        if image is not None and filled[1:] and row.delimiter != " ":
            with_image = with_image or (row, image, filled)
    if with_image and guesses and not hints.columns:
        row, image, filled = with_image
        split = split_column.find(row.cells)
        if len(others := [place for place in filled if place not in (image, split)]) == 1:
            notice(f"{text.name}: the column {row.cells[others[0]]!r} is taken for the label.")
            return row, [image, others[0]]
    found = f", only {listed(with_image[0].cells)}" if with_image else ""
    wanted = " and ".join(hints.columns or ("`filename`", "`label`"))
    raise Unlabelled(
        f"{text.name} has no header with the columns {wanted}{found}. {NAME_THE_COLUMNS}"
    )


def _json_rows(text: Text, hints: Hints) -> Iterator[_Row]:
    keys: list[str] = []
    split, column = None, SplitColumn()
    for line, item in json_items.read_objects(text):
        where, names = f"{text.name}, line {line}", list(item)
        if not keys:
            if not (places := labels.find_columns(names, hints)):
                raise Unlabelled(f"{where}: its keys are {listed(names)}. {NAME_THE_COLUMNS}")
            keys = [names[place] for place in places]
            split = None if (at := split_column.find(names)) is None else names[at]
        own = split and column.read(split, item.get(split), where)
        yield line, item.get(keys[0]), item.get(keys[1]), own


def _split_of_folder(name: str, label: str) -> str | None:
    """That of train/a.jpg or images/val/cat/a.jpg."""
    folders = [folder for folder in name.replace("\\", "/").split("/")[-3:-1] if folder != label]
    return next(map(splits.split_of, filter(splits.is_split, folders)), None)


def _mention_other_labels(names: Sequence[str], chosen: int, path: str) -> None:
    if sum(plain_name(name) in labels.LABEL_NAMES for name in names) > 1:
        notice(f"{path}: the labels are read from {names[chosen]!r}. --columns chooses another.")
