"""Reads a manifest that is a table: a CSV, Common Voice's TSV, or LJSpeech's metadata.csv."""

import os
import re
from collections.abc import Iterator
from typing import Any

from kerasperf.data import tables
from kerasperf.data.speech.audio import SUFFIXES
from kerasperf.data.speech.entries import TIMES, Entry, find_fields, make_entry
from kerasperf.data.tables import LINES_TO_HEADER, Header, Hints
from kerasperf.data.walking import located
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import is_dir, is_file
from kerasperf.runtime.text_files import Text

_NAMES_AUDIO = re.compile(rf"(?i)({'|'.join(map(re.escape, SUFFIXES))})\b")
_FOLDERS_OF_CLIPS = {"clips": ".mp3", "wavs": ".wav"}  # Common Voice's and LJSpeech's


def read_table(text: Text, hints: Hints) -> Iterator[Entry]:
    """Yields the rows below the header, or all those of a table of `name|text`."""
    wanted = Hints() if "".join(hints.columns).isdecimal() else hints
    header = tables.find_header(text, lambda cells: _has_both(find_fields(cells, wanted)))
    rows = _rows_below(text, header, hints) if header else _rows_without_header(text, hints)
    place = None
    for line, values in rows:
        if name := values.get("path", "").strip():
            place = place or _place_of_clips(os.path.dirname(text.name), name)
            values["path"] = name if _NAMES_AUDIO.search(name) else name + place[1]
        yield make_entry(text.name, line, values, place and place[0])


def _has_both(fields: dict[str, list[int]]) -> bool:
    return {"path", "text"} <= fields.keys()


def _rows_below(text: Text, header: Header, hints: Hints) -> Iterator[tuple[int, dict[str, Any]]]:
    names, where = header.cells, f"{text.name}, line {header.line}"
    if hints.columns:
        hints.require(names, where)
    fields = find_fields(names, hints)
    for places in fields.values():
        if len(places) > 1:
            raise InputError(f"{where}: two columns are named {names[places[0]]}.")
    columns = {field: places[0] for field, places in fields.items()}
    # A spreadsheet that has split a transcript at a separator pads the header with empty cells.
    after_text = columns["text"] + 1
    width = len(names) if "".join(names[after_text:]).strip() else after_text
    for line, row in tables.read_rows(text, header, width):
        if row == names:  # joined files repeat their header
            continue
        tables.check_closed(row, _NAMES_AUDIO, f"{text.name}, line {line}")
        values: dict[str, Any] = {field: row[at] for field, at in columns.items() if at < len(row)}
        if "split" in columns:
            values["split"] = names[columns["split"]], values.get("split")
        if header.delimiter == ";":  # where a semicolon parts cells, a comma marks decimals
            for field in values.keys() & TIMES:
                values[field] = values[field].replace(",", ".")
        yield line, values


def _rows_without_header(text: Text, hints: Hints) -> Iterator[tuple[int, dict[str, str]]]:
    """LJSpeech has a name, the text as printed, and the text with its numbers spelled out."""
    head = text.head.lstrip()
    cells = re.split("[\r\n]", head, maxsplit=1)[0].split("|")
    cells = cells[:3] if not "".join(cells[3:]).strip() else cells
    quotes = cells[0].startswith('"')  # as published, a quote is a plain character
    if not (hints.places(cells) if hints.columns else 2 <= len(cells) <= 3):
        next(text.lines(), None)  # if that is no text, it is the cause
        wanted = " and ".join(hints.columns or ("`wav_filename`", "`transcript`"))
        raise InputError(
            f"{text.name}, line 1: there is no header with the columns {wanted} in the first "
            f"{LINES_TO_HEADER} lines. A manifest is such a CSV or TSV file, JSON Lines, a JSON "
            "array, or a Common Voice, LibriSpeech, LJSpeech or Kaldi folder. "
            "--columns=AUDIO,TEXT names other columns."
        )
    name, spoken = hints.places(cells) or (0, len(cells) - 1)
    if not hints.columns and spoken == 2 and set(cells[1].split()).isdisjoint(cells[2].split()):
        notice(f"{text.name}: the text is read from column 3. For column 2, give --columns=1,2.")
    for line, row in tables.read_rows(text, Header(0, "|", cells), len(cells), quotes=quotes):
        texts = [row[at] for at in (spoken, *([] if hints.columns else [1])) if at < len(row)]
        values = {"text": next(filter(str.strip, texts), "")} if texts else {}
        yield line, {"path": row[name] if name < len(row) else "", **values}


def _place_of_clips(folder: str, name: str) -> tuple[str, str]:
    """The folder that the names start at, going by the first, and the suffix that they may lack."""
    try:
        if not is_file(located(folder, name)):
            for inner, suffix in _FOLDERS_OF_CLIPS.items():
                if "/" not in name.replace("\\", "/") and is_dir(os.path.join(folder, inner)):
                    return os.path.join(folder, inner), suffix
    except InputError:  # `make_entry` raises it, with the line
        pass
    return folder, ""
