"""Parquet shards with a column of encoded images, as Hugging Face's `datasets` writes them."""

import contextlib
import functools
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from kerasperf.data import split_column
from kerasperf.data.images import labels
from kerasperf.data.images.labels import NAME_THE_COLUMNS, Unlabelled
from kerasperf.data.images.packed import Example, PackedImages, Shard, unpacked
from kerasperf.data.parquet import Parquet, is_parquet, open_parquet
from kerasperf.data.split_column import SplitColumn
from kerasperf.data.tables import Hints, listed
from kerasperf.runtime.errors import InputError

_ROWS_AT_ONCE, _SPLITS_AT_ONCE = 32, 1024
_SIZES = struct.Struct("<2I")  # before each unpacked example: those of its label and its image


def open_parquet_shards(where: str, paths: Sequence[str], hints: Hints, split: str) -> PackedImages:
    """If the rows name their splits, only those of `split` are read."""
    shards, column = [], SplitColumn()
    for path in paths:
        with open_parquet(path) as file:
            columns = _columns(file, path, hints)
            names = list(map(labels.label_text, file.class_names().get(columns[1], ())))
            wanted = [own in (None, split) for own in _row_splits(file, path, column)]
        inputs = columns if all(wanted) else [*columns, split]
        write = functools.partial(_unpack, path, columns, None if all(wanted) else wanted)
        copy = unpacked(path, inputs, write)
        shards.append(Shard(path, copy, _scan, names if len(set(names)) == len(names) else ()))
    if column.present and split not in column.present:
        raise Unlabelled(f"{where}: their column of splits has no {split} rows.")
    column.mention(split, where)
    return PackedImages(where, "parquet", shards)


def splits_of_rows(paths: Sequence[str]) -> set[str]:
    """Those that a column names. A shard's faults are told when it is opened for its images."""
    column = SplitColumn()
    for path in filter(is_parquet, paths):
        with contextlib.suppress(InputError), open_parquet(path) as file:
            _row_splits(file, path, column)
    return column.present


def _row_splits(file: Parquet, path: str, column: SplitColumn) -> list[str | None]:
    """The split of each row, or a single None if there is no such column."""
    if (place := split_column.find(list(file.types))) is None:
        return [column.read(None, None, f"{path}, row 1")]
    name = list(file.types)[place]
    named = {str(number): text for number, text in enumerate(file.class_names().get(name, ()))}
    return [
        column.read(name, named.get(str(row[name]), row[name]), f"{path}, row {number}")
        for number, row in enumerate(file.rows([name], _SPLITS_AT_ONCE), 1)
    ]


def _columns(file: Parquet, path: str, hints: Hints) -> list[str]:
    names = list(file.types)
    with_bytes = [name for name, kind in file.types.items() if "binary" in str(kind)]
    if hints.columns:
        image, label = (names[place] for place in hints.require(names, path))
        images, classes = [image] * (image in with_bytes), [label]
    else:
        images = _best(with_bytes, labels.IMAGE_NAMES) or with_bytes
        classes = _best(names, labels.LABEL_NAMES) or list(file.class_names())
    if len(images) == len(classes) == 1 and not file.types[classes[0]].num_fields:
        return [*images, *classes]
    raise (InputError if images and classes else Unlabelled)(
        f"{path}: of its columns, {listed(names)}, it takes one with an image's bytes and one "
        f"with a single label. {NAME_THE_COLUMNS}"
    )


def _best(names: list[str], known: Sequence[str]) -> list[str]:
    return [] if (place := labels.place_of(names, known)) is None else [names[place]]


def _unpack(path: str, columns: list[str], wanted: list[bool] | None, target: BinaryIO) -> None:
    for image, label in itertools.compress(_rows(path, columns), wanted or itertools.repeat(True)):
        text = labels.label_text(label).encode()
        target.writelines([_SIZES.pack(len(text), len(image)), text, image])


def _rows(path: str, columns: list[str]) -> Iterator[tuple[bytes, object]]:
    with open_parquet(path) as file:
        for row in file.rows(columns, _ROWS_AT_ONCE):
            image = row[columns[0]]
            image = image.get("bytes") if isinstance(image, dict) else image
            yield image if isinstance(image, bytes) else b"", row[columns[1]]


def _scan(file: BinaryIO) -> Iterator[Example]:
    while sizes := file.read(_SIZES.size):
        label_size, size = _SIZES.unpack(sizes)
        label = file.read(label_size).decode()
        yield file.seek(size, os.SEEK_CUR) - size, size, label
