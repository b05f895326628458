"""Reads sentence pairs: from two files line for line, or from the columns of one table."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kerasperf.data import json_items, shards, split_column, splits, tables
from kerasperf.data.parquet import is_parquet, open_parquet
from kerasperf.data.split_column import SplitColumn
from kerasperf.data.tables import Hints, listed
from kerasperf.data.text.lines import cleaned, paired_lines
from kerasperf.data.text.pair_columns import find_columns, find_keys
from kerasperf.data.walking import Entry, is_folder, visible_entries
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import PathLike, absolute, checked, is_dir, is_file
from kerasperf.runtime.text_files import Text, open_text

Pair = tuple[str, str]
_Rows = Iterator[tuple[str | None, Pair]]  # each with the split that it names

_TABLE_NAME = re.compile(r"(?i).*\.(parquet|(tsv|csv|jsonl|ndjson|(?P<json>json))(\.(gz|bz2|xz))?)")
_CELL = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_QUOTED_ROW = re.compile(rf"{_CELL}(?:\t{_CELL})*+\n?")
_ROWS_AT_ONCE = 1024


def is_table(source: PathLike, target: PathLike | None) -> bool:
    """Whether `source` holds both sides."""
    if target is None or absolute(source) == absolute(target):
        return True
    try:
        return os.path.samefile(checked(source), checked(target))
    except OSError:
        return False


def read_pairs(
    source: PathLike,
    target: PathLike | None = None,
    hints: Hints | None = None,
    held_out: bool = False,
) -> Iterator[Pair]:
    """Yields each source sentence with its translation.

    Args:
        source: A file of sentences; or a table of pairs, or a folder of its shards.
        target: Their translations. For a table, None or the same path.
        hints: The encoding, and a table's columns.
        held_out: Of several splits, in a folder or in a column, read the one to score on.

    Raises:
        InputError: A file is malformed, or its columns cannot be told; or, after the last pair,
            both sides have proved to be the same text.
    """
    hints = hints or Hints()
    if target is None or is_table(source, target):
        pairs = _table_pairs(checked(source), hints, held_out)
    else:
        pairs = paired_lines(source, target, hints.encoding)
    has_text = differs = False
    for pair in pairs:
        has_text, differs = has_text or bool(pair[0]), differs or pair[0] != pair[1]
        yield pair
    if has_text and not differs:
        raise InputError(
            f"{source} and {target or source} give the same text for both sides, so a model would "
            "learn to copy. For a file of pairs, give it as the source and leave the target out."
        )


def _table_pairs(path: str, hints: Hints, held_out: bool) -> Iterator[Pair]:
    files, column = _table_files(path, held_out), SplitColumn()
    rows = (row for file in files for row in _read_table(file, hints, column))
    yield from column.select(rows, held_out, path)
    if held_out and is_dir(path) and not column.present:
        names = files[0][len(os.path.dirname(path.rstrip("/"))) :].split("/")
        if set(map(splits.split_of, names)).isdisjoint(splits.HELD_OUT):
            notice(f"{path} has no validation or test split, so all of its pairs are scored.")


def _table_files(path: str, held_out: bool) -> list[str]:
    if not is_dir(path):
        shards.mention_if_part(path)
        return [path]
    entries = visible_entries(path)
    split_of = {e.path: splits.split_of(e.name) for e in entries if _may_hold_pairs(e)}
    inner = [entry.path for entry in entries if is_folder(entry)]
    if not split_of and len(inner) == 1 and not os.path.islink(inner[0]):  # such as data/
        return _table_files(inner[0], held_out)
    split = splits.chosen(set(split_of.values()), held_out)
    if not (files := [file for file, own in split_of.items() if own == split]):
        wanted = "validation or test" if held_out else "train"
        raise InputError(f"{path} holds no {wanted} pairs in Parquet, TSV, CSV or JSON Lines.")
    if len({os.path.splitext(shards.original_name(file))[1] for file in files}) > 1:
        raise InputError(f"{path} holds pairs in several forms. Give one of {listed(files)}.")
    if len(files) < len(split_of):
        notice(f"{path} has several splits. It is read from {os.path.basename(files[0])} on.")
    files = shards.whole_set(files)
    names = list(map(os.path.basename, files))
    if len({re.sub(r"(?s)\d+[-_]of[-_].*|\d+", "", name) for name in names}) > 1:
        notice(f"{path}: these are read as one corpus: {listed(names)}.")
    return files


def _may_hold_pairs(entry: Entry) -> bool:
    """A .json file that is named for no split describes the data."""
    found = not is_folder(entry) and _TABLE_NAME.fullmatch(shards.original_name(entry.name))
    return bool(found and (not found["json"] or splits.is_split(re.split(r"[-.]", entry.name)[0])))


def _read_table(path: str, hints: Hints, column: SplitColumn) -> _Rows:
    if is_parquet(path):
        with open_parquet(path) as file:
            rows = enumerate(file.rows(list(file.types), _ROWS_AT_ONCE), 1)
            yield from _from_objects(rows, path, "row", hints, column)
        return
    with open_text(path, hints.encoding) as text:
        if json_items.is_json(text):
            yield from _from_objects(json_items.read_objects(text), path, "line", hints, column)
        elif text.head.strip():
            yield from _from_rows(text, hints, column)


def _from_objects(
    items: Iterable[tuple[int, Mapping[str, Any]]],
    path: str,
    unit: str,
    hints: Hints,
    column: SplitColumn,
) -> _Rows:
    keys: list[str] = []
    for number, item in items:
        where, flat = f"{path}, {unit} {number}", _flattened(item)
        keys = keys or find_keys(list(flat), hints, where)
        for key in keys:
            if key not in flat or not isinstance(flat[key], str | None):
                found = f"Found: {flat[key]!r:.60}." if key in flat else f"It has {listed(flat)}."
                raise InputError(f"{where}: there is no text for {key!r}. {found}")
        name = _split_key(tuple(key for key in flat if key not in keys))
        split = column.read(name, name and flat[name], where)
        yield split, (_sentence(flat[keys[0]] or "", where), _sentence(flat[keys[1]] or "", where))


@functools.lru_cache(16)  # most items have the same keys
def _split_key(keys: tuple[str, ...]) -> str | None:
    return None if (place := split_column.find(keys)) is None else keys[place]


def _flattened(item: Mapping[str, Any]) -> dict[str, Any]:
    """Brings up the keys of {"translation": {"de": ..., "en": ...}}."""
    flat = {key: value for key, value in item.items() if not isinstance(value, dict)}
    for key, inner in item.items():
        if isinstance(inner, dict):
            flat |= {f"{key}.{name}" if name in flat else name: inner[name] for name in inner}
    return flat


def _from_rows(text: Text, hints: Hints, column: SplitColumn) -> _Rows:
    header, places = find_columns(text, hints)
    width = max(place + 1 for place, cell in enumerate(header.cells) if cell.strip())
    width = max(width, max(places) + 1)
    quotes = header.delimiter != "\t" or _is_quoted(text.name, hints)
    is_first_row, at = header.line == 0, split_column.find(header.cells, places)
    name = None if at is None else header.cells[at]
    for line, row in tables.read_rows(text, header, width, quotes=quotes, strict=True):
        where = f"{text.name}, line {line}"
        if row == header.cells and not is_first_row:  # joined files repeat their header
            continue
        if len(row) <= max(places):
            raise InputError(
                f"{where}: the row has {len(row)} of {width} cells. A pair stands on one line, "
                f"with {header.delimiter!r} between its sides."
            )
        split = column.read(name, row[at] if at is not None and at < len(row) else None, where)
        yield split, (_sentence(row[places[0]], where), _sentence(row[places[1]], where))


def _is_quoted(path: str, hints: Hints) -> bool:
    """Whether a TSV's quotes are a CSV writer's, which puts none inside a cell but doubled ones."""
    has_quotes, is_sure, all_quoted = False, False, True
    if not is_file(path):  # a pipe cannot be read twice
        return False
    with open_text(path, hints.encoding) as text:
        for line in text.lines():
            all_quoted = all_quoted and (line.startswith('"') or not line.strip())
            if '"' in line:
                if not _QUOTED_ROW.fullmatch(line):
                    return False
                has_quotes, is_sure = True, is_sure or '""' in line
    if has_quotes and not (is_sure or all_quoted):
        notice(f"{path} has quotes around some cells. They are kept, as part of the sentences.")
    return has_quotes and (is_sure or all_quoted)


def _sentence(cell: str, where: str) -> str:
    if cell.isprintable():
        return cell.strip()
    if re.search("[\ud800-\udfff]", cell):
        raise InputError(f"{where}: the text has half of a surrogate pair, which is no character.")
    return cleaned(cell.replace("\n", " ").replace("\ufeff", ""), where)
