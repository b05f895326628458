"""Tells which columns of a table hold the source and the target."""

import locale
import re
from collections.abc import Sequence

from kerasperf.data import split_column, splits, tables
from kerasperf.data.tables import Header, Hints, listed
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.text_files import Text

_SOURCE = {"source", "src", "input", "inputs", "original"}
_TARGET = {"target", "tgt", "trg", "output", "targets", "translation", "translated", "reference"}
_FILLERS = {"text", "sentence", "sentences", "string", "line", "side", "segment"}
_ABOUT = {"id", "idx", "index", "unnamed", "lang", "language", "score", "url", "set"}  # no text
_CSV_NAME = re.compile(r"(?i).*\.csv(\.(gz|bz2|xz))?")
_NO_SENTENCE = re.compile(r"[\d\s.,eE+-]*|CC[- ]?(BY|0).*")  # a number, or Tatoeba's credit
_NAME_THE_COLUMNS = "Name the source's and the target's with --columns, as in --columns={}."


def find_keys(names: Sequence[str], hints: Hints, where: str) -> list[str]:
    """Those of source and target. The order of keys tells no direction: Hugging Face sorts them."""
    if places := hints.require(names, where) if hints.columns else _by_role(names):
        return [names[place] for place in places]
    example = ",".join((list(filter(_is_language, names)) or names)[-2:])
    raise InputError(
        f"{where}: of {listed(names)}, it cannot be told which is the source. "
        + _NAME_THE_COLUMNS.format(example)
    )


def find_columns(text: Text, hints: Hints) -> tuple[Header, list[int]]:
    """The header, on line 0 if there is none, and the places of source and target."""
    is_csv = _CSV_NAME.fullmatch(text.name)
    rows = [row for row in tables.first_rows(text, "\t,;|") if sum(map(bool, row.cells)) > 1]
    data = [row for row in rows if row.delimiter == "\t"] or (rows if is_csv else [])
    by_number = "".join(hints.columns).isdecimal()
    for row in (row for row in rows if not data or row.line <= data[0].line + 2 * bool(is_csv)):
        places = _by_role(row.cells) or _by_language(row.cells)
        if hints.columns and (places or not by_number):
            places = hints.places(row.cells)
        if places:
            return _told(text, row, places, is_said=bool(hints.columns or _by_role(row.cells)))
    if not data:
        next(text.lines(), None)  # if that is no text, it is the cause
        raise InputError(
            f"{text.name} is given for both sides, but has no tabs and no header, so it is no "
            "table of pairs. Give both files, the source and the target, or a TSV, CSV, JSON Lines "
            "or Parquet file with both."
        )
    first = data[0] if data[0].delimiter == "\t" else _by_delimiter(data)
    if first.delimiter == "\t":  # where a quote is most often a plain character
        line = re.split(r"\r\n|\r|\n", text.head, maxsplit=first.line)[first.line - 1]
        first = first._replace(cells=line.split("\t"))
    if hints.columns:
        places = hints.require(first.cells, f"{text.name}, line {first.line}")
    else:
        filled = [at for at, cell in enumerate(first.cells) if cell.strip()]
        sentences = [at for at in filled if not _NO_SENTENCE.fullmatch(first.cells[at])]
        if len(places := filled if len(filled) == 2 else sentences) != 2:
            raise InputError(
                f"{text.name}, line {first.line}: of {listed(first.cells)}, it cannot be told "
                f"which two are the pair. {_NAME_THE_COLUMNS.format('1,2')}"
            )
    is_header = split_column.find(first.cells, places) is not None
    return _told(
        text, first._replace(line=first.line * is_header), places, is_said=bool(hints.columns)
    )


def _by_delimiter(rows: Sequence[Header]) -> Header:
    """The first row, as split by the delimiter that parts the most rows."""
    delimiters = [row.delimiter for row in rows]
    return rows[delimiters.index(max(";|,", key=delimiters.count))]


def _told(text: Text, header: Header, places: list[int], is_said: bool) -> tuple[Header, list[int]]:
    if not is_said:
        source, target = (f"column {at + 1} ({header.cells[at]!r:.40})" for at in places)
        notice(
            f"{text.name} is read as pairs{', below its header' * bool(header.line)}: from "
            f"{source} to {target}. --columns={places[1] + 1},{places[0] + 1} turns them round."
        )
    return header, places


def _by_role(names: Sequence[str]) -> list[int] | None:
    """The columns that are called source and target, or the like."""
    words = [set(splits.words_of(name)) - _FILLERS for name in names]
    sides = [
        [place for place, own in enumerate(words) if len(own) == 1 and own <= side]
        for side in (_SOURCE, _TARGET)
    ]
    return [sides[0][0], sides[1][0]] if len(sides[0]) == len(sides[1]) == 1 else None


def _by_language(names: Sequence[str]) -> list[int] | None:
    places = [place for place, name in enumerate(names) if _is_language(name)]
    return places if len(places) == 2 and names[places[0]] != names[places[1]] else None


def _is_language(name: str) -> bool:
    """Such as en, en-US, eng, eng_Latn, English or english_sentence."""
    name = name.strip()
    words = [word for word in splits.words_of(name) if word not in _FILLERS]
    if not words or words[0] in _ABOUT or not re.fullmatch(r"[A-Za-z_ -]+", name):
        return False
    if re.fullmatch(r"[a-z]{3}(_[A-Z][a-z]{3})?|[a-z]{2}[-_][A-Z]{2}", name):
        return True
    return len(words) == 1 and (locale.normalize(words[0]) != words[0] or words[0] == "chinese")
