"""Reads a CSV manifest as programs and spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Iterator

from kerasperf.data.speech.audio import SUFFIXES
from kerasperf.data.speech.entries import Entry, find_fields, make_entry
from kerasperf.runtime.errors import InputError

_DELIMITERS = ",;\t|"
_LINES_TO_HEADER = 50
_NAMES_AUDIO = re.compile(rf"(?i)({'|'.join(map(re.escape, SUFFIXES))})\b")


def read_table(lines: Iterator[str], path: str) -> Iterator[Entry]:
    """Yields the rows below the header. Whatever stands above it is a title."""
    above, delimiter, header = _find_header(lines, path)
    fields = find_fields(header)
    for places in fields.values():
        if len(places) > 1:
            raise InputError(f"{path}, line {above}: two columns are named {header[places[0]]}.")
    columns = {field: places[0] for field, places in fields.items()}
    # A spreadsheet that has split a transcript at a separator pads the header with empty cells.
    after_text = columns["text"] + 1
    width = len(header) if "".join(header[after_text:]).strip() else after_text
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    try:
        for row in reader:
            if "".join(row).strip() and row != header:  # joined files repeat their header
                _check_row(row, width, f"{path}, line {line}")
                values = {field: row[at] for field, at in columns.items() if at < len(row)}
                if delimiter == ";":  # where a semicolon parts cells, a comma marks decimals
                    for field in values.keys() & {"offset", "duration"}:
                        values[field] = values[field].replace(",", ".")
                yield make_entry(path, line, values)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Is a quote left open?") from None


def _find_header(lines: Iterator[str], path: str) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and cells."""
    for number, line in enumerate(itertools.islice(lines, _LINES_TO_HEADER), 1):
        for delimiter in _DELIMITERS if len(line) < csv.field_size_limit() else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if {"path", "text"} <= find_fields(cells).keys():
                return number, delimiter, cells
    raise InputError(
        f"{path}, line 1: there is no header with the columns `wav_filename` and `transcript` in "
        f"the first {_LINES_TO_HEADER} lines. A manifest is such a CSV file, JSON Lines, a JSON "
        "array or a LibriSpeech folder."
    )


def _check_row(row: list[str], columns: int, where: str) -> None:
    """Refuses the two slips of quoting that would lose words or rows unseen."""
    if any(_NAMES_AUDIO.search(cell.partition("\n")[2]) for cell in row if "\n" in cell):
        raise InputError(f"{where}: a quote is left open, and takes in the rows below. Close it.")
    if "".join(row[columns:]).strip():
        raise InputError(
            f"{where}: the row has {len(row)} cells and the header has {columns}. Put double "
            "quotes around a transcript that holds the separator, or give the column a name."
        )
