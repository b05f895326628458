"""Tells a manifest's form from its content, or a corpus's from its folder, and reads it."""

import os
from collections.abc import Iterator

from kerasperf.data import json_items, splits
from kerasperf.data.speech import kaldi
from kerasperf.data.speech.audio import SUFFIXES
from kerasperf.data.speech.entries import Entry, make_entry
from kerasperf.data.speech.manifest_json import read_json
from kerasperf.data.speech.manifest_table import read_table
from kerasperf.data.split_column import SplitColumn
from kerasperf.data.tables import MAX_FILE_BYTES, Hints
from kerasperf.data.walking import files_below, is_folder, visible_entries
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import is_dir, is_url
from kerasperf.runtime.storage.url import Url
from kerasperf.runtime.text_files import open_text

_CHAPTER = ".trans.txt"
_ONE_MANIFEST = ("metadata.csv", "metadata.jsonl")  # LJSpeech's, or that of Hugging Face's folders
_MOST_LEVELS = 4


def read_manifest(path: str, hints: Hints | None = None, held_out: bool = False) -> list[Entry]:
    """The clips of a manifest, or of a Common Voice, LibriSpeech, LJSpeech or Kaldi folder.

    Of several splits, in a folder or in a column, the training one is read or the one `held_out`.
    """
    hints = hints or Hints()
    found = _read_folder(path, hints, held_out) if is_dir(path) else _read_file(path, hints)
    column = SplitColumn()
    rows = ((column.read(*entry.split, entry.where), entry) for entry in found)
    entries = list(column.select(rows, held_out, path))
    if not entries:
        raise InputError(f"{path} lists no clips.")
    if held_out and is_dir(path) and not column.present:
        source = entries[0].source
        names = source[len(os.path.dirname(path.rstrip("/"))) :].split("/")
        if set(map(splits.split_of, names)).isdisjoint(splits.HELD_OUT):
            notice(f"{path} has no dev or test split, so all of its clips are scored.")
    return entries


def _read_file(path: str, hints: Hints) -> Iterator[Entry]:
    folder, name = os.path.split(path)
    if name.lower().endswith(_CHAPTER):
        yield from _read_chapter(path, hints)
    elif name == kaldi.RECORDINGS:
        yield from kaldi.read_kaldi(folder, hints.encoding)
    else:
        with open_text(path, hints.encoding, max_bytes=MAX_FILE_BYTES) as text:
            if text.head:
                yield from (read_json if json_items.is_json(text) else read_table)(text, hints)


def _read_folder(root: str, hints: Hints, held_out: bool) -> Iterator[Entry]:
    folders = [root]
    for _ in range(_MOST_LEVELS):  # an archive unpacks into a folder or two of its own
        entries = visible_entries(folders[0])
        files = {entry.name: entry.path for entry in entries if not is_folder(entry)}
        inner = [entry.path for entry in entries if is_folder(entry)]
        if name := next(filter(files.get, (kaldi.RECORDINGS, *_ONE_MANIFEST)), None):
            return _read_file(files[name], hints)
        tables = [path for name, path in files.items() if splits.is_split(name.split(".tsv")[0])]
        if tables and "clips" in map(os.path.basename, inner):
            if not (found := _of_split(folders[0], tables, held_out)):
                wanted = "dev.tsv or test.tsv" if held_out else "train.tsv"
                raise InputError(f"{folders[0]} has no {wanted}. Give the TSV file that is meant.")
            return _read_file(found[0], hints)
        named = {splits.split_of(os.path.basename(path)) for path in inner} - {None}
        if len(named) > 1 and (found := _of_split(folders[0], inner, held_out)):
            folders = found
        elif len(inner) == 1 and not any(name.lower().endswith(_CHAPTER) for name in files):
            folders = inner
        else:
            break
        if folders[1:]:
            break
    below = (path for folder in folders for path in files_below(folder))
    if not (chapters := [path for path in below if path.lower().endswith(_CHAPTER)]):
        raise InputError(
            f"{' and '.join(folders)}: there is no *{_CHAPTER} file below it, and no one wav.scp, "
            "metadata.csv, or train.tsv beside clips/. Give the folder of one LibriSpeech, Kaldi, "
            "LJSpeech or Common Voice corpus, or a manifest."
        )
    return (entry for chapter in chapters for entry in _read_chapter(chapter, hints))


def _of_split(folder: str, paths: list[str], held_out: bool) -> list[str]:
    """Those of `paths` that are for training, or else for scoring."""
    split_of = {path: splits.split_of(os.path.basename(path)) for path in paths}
    split = splits.chosen(set(split_of.values()), held_out)
    found = [path for path in paths if split and split_of[path] == split]
    if found:
        names, use = ", ".join(map(os.path.basename, found)), "scoring" if held_out else "training"
        notice(f"{folder} has several splits. For {use}, it is read from {names}.")
    return found


def _read_chapter(path: str, hints: Hints) -> Iterator[Entry]:
    """Each line is a clip's name without its suffix, then the transcript."""
    folder = os.path.dirname(path)
    listed = Url(folder).listing() if is_url(folder) else None

    def is_there(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name)) if listed is None else name in listed

    with open_text(path, hints.encoding, max_bytes=MAX_FILE_BYTES) as text:
        for number, line in enumerate(text.lines(), 1):
            if line.strip():
                stem, *words = line.split()
                names = (stem + suffix for suffix in SUFFIXES)
                name = next(filter(is_there, names), f"{stem}.flac")
                yield make_entry(path, number, {"path": name, "text": " ".join(words)})
