"""Tells a manifest's form from its content, and reads it."""

import os
import re
from collections.abc import Iterator

from kerasperf.data.speech.audio import SUFFIXES
from kerasperf.data.speech.entries import Entry, make_entry
from kerasperf.data.speech.manifest_json import read_json
from kerasperf.data.speech.manifest_table import read_table
from kerasperf.data.speech.text_files import lines_of, open_text
from kerasperf.data.walking import files_below
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import is_dir, is_url
from kerasperf.runtime.storage.url import Url

_CHAPTER = ".trans.txt"
_SKIPPED = r"(?:[\s\ufeff]|(?:#|//)[^\r\n]*[\r\n])*"
# A table's title may begin with [.
_JSON = re.compile(_SKIPPED + r"(\{|\[" + _SKIPPED + r'([{\["\]]|$))')


def read_manifest(path: str) -> list[Entry]:
    """The clips of a CSV, JSON Lines or JSON array file, or of a LibriSpeech folder."""
    if is_dir(path):
        chapters = [name for name in files_below(path) if name.lower().endswith(_CHAPTER)]
        if not chapters:
            raise InputError(
                f"{path} is a folder with no *{_CHAPTER} file below it. Give a LibriSpeech "
                "folder, or a CSV or JSON manifest."
            )
        entries = [entry for chapter in chapters for entry in _read_chapter(chapter)]
    elif path.lower().endswith(_CHAPTER):
        entries = list(_read_chapter(path))
    else:
        with open_text(path) as (head, text):
            if _JSON.match(head):
                entries = list(read_json(text, path))
            else:
                entries = list(read_table(lines_of(text, path), path)) if head else []
    if not entries:
        raise InputError(f"{path} lists no clips.")
    return entries


def _read_chapter(path: str) -> Iterator[Entry]:
    """Each line is a clip's name without its suffix, then the transcript."""
    folder = os.path.dirname(path)
    listed = Url(folder).listing() if is_url(folder) else None

    def is_there(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name)) if listed is None else name in listed

    with open_text(path) as (_, text):
        for number, line in enumerate(lines_of(text, path), 1):
            if line.strip():
                stem, *words = line.split()
                names = (stem + suffix for suffix in SUFFIXES)
                name = next(filter(is_there, names), f"{stem}.flac")
                yield make_entry(path, number, {"path": name, "text": " ".join(words)})
