"""Tells the shards in a folder from the files that lie beside them, and opens a set of them."""

import collections
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kerasperf.data import shards, splits
from kerasperf.data.images import files, record_file, webdataset
from kerasperf.data.images.packed import PackedImages
from kerasperf.data.images.parquet_shards import open_parquet_shards
from kerasperf.data.images.records import RecordSource
from kerasperf.data.tables import Hints
from kerasperf.data.walking import Entry, is_folder
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import is_file, open_bytes

_BESIDE_SHARDS = (
    *files.NOTE_SUFFIXES,
    *(".idx", ".index", ".md5", ".sha256", ".crc", ".zip", ".tsv", ".jsonl", ".log"),
    *(".part", ".partial", ".crdownload", ".aria2", ".tmp", ".incomplete"),  # downloads under way
)
# These names make a file a shard, even a damaged one. Of several formats, the first is read.
_NAMES = {
    "tfrecords": re.compile(r".*\.tfrec(ords?)?([-.].*)?|[^.]*\d-of-\d+(\.gz)?", re.DOTALL),
    "parquet": re.compile(r".*\.parquet", re.DOTALL),
    "webdataset": re.compile(r".*\.(tar(\.(gz|bz2|xz))?|tgz)", re.DOTALL),
}
_PLAIN_RECORDS = re.compile(r"[a-z]+[-_.]\d+")
_HEAD_BYTES = 512


class Shards(NamedTuple):
    format: str
    paths: list[str]
    is_chosen: bool = False  # by the user, as one of a set

    def open(self, split: str, hints: Hints) -> RecordSource | PackedImages:
        for path in self.paths:
            if not is_file(path):
                raise InputError(f"{path} is not a regular file, or is a link to nothing.")
        paths = self.paths if self.is_chosen else shards.whole_set(self.paths)
        where = f"{os.path.dirname(paths[0]) or '.'}'s {split}"
        if self.format == "tfrecords":
            return RecordSource(f"{where} TFRecords", paths, hints)
        if self.format == "parquet":
            return open_parquet_shards(f"{where} shards", paths, hints, split)
        return webdataset.open_webdataset(f"{where} shards", paths)


def find_shards(entries: Sequence[Entry], *, beside_folders: bool) -> dict[str | None, Shards]:
    """The shards of each split, and under None those whose names tell none.

    Args:
        entries: What a folder holds.
        beside_folders: Whether there are other images to read. If not, a file such as `train-0`
            is taken for a shard whatever it holds, so that its fault is named.
    """
    found: dict[str | None, dict[str, list[str]]] = collections.defaultdict(dict)
    for entry in entries:
        if not is_folder(entry) and (format := format_of(entry.path, beside_folders)):
            found[splits.split_of(entry.name)].setdefault(format, []).append(entry.path)
    best = {split: next(filter(formats.get, _NAMES)) for split, formats in found.items()}
    return {split: Shards(format, _own(found[split][format])) for split, format in best.items()}


def _own(paths: list[str]) -> list[str]:
    """Beside files such as `train-0`, one such as `old-train-0` is not of the set."""
    words = {path: splits.words_of(os.path.basename(path)) for path in paths}
    own = [path for path in paths if any(map(splits.is_split, words[path][:1]))]
    if own and (others := sorted(set(paths) - set(own))):
        more = f" and {len(others) - 1:,} like it are" if others[1:] else " is"
        notice(f"{others[0]}{more} not named as {os.path.basename(own[0])} is, and not read.")
    return own or paths


def format_of(path: str, beside_folders: bool = False) -> str | None:
    name = os.path.basename(path).lower()
    if name.endswith(_BESIDE_SHARDS) or files.has_image_suffix(name):
        return None
    for format, pattern in _NAMES.items():
        if pattern.fullmatch(shards.original_name(name)):
            return format
    head = _head(path)
    if record_file.begins_with_record(head):
        return "tfrecords"
    if head.startswith(b"PAR1"):
        return "parquet"
    if webdataset.is_tar(head):
        return "webdataset"
    is_named_so = _PLAIN_RECORDS.fullmatch(name) and splits.split_of(name)
    return "tfrecords" if is_named_so and not (beside_folders or files.is_image(path)) else None


def _head(path: str) -> bytes:
    try:
        if not is_file(path):
            return b""
        with open_bytes(path, buffering=_HEAD_BYTES) as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""
