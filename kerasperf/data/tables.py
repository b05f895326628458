"""Reads CSV and TSV files as programs and spreadsheets save them, and finds their columns."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kerasperf.runtime.errors import InputError, suggestion
from kerasperf.runtime.text_files import Text, check_encoding

LINES_TO_HEADER = 50
MAX_FILE_BYTES = 2**31  # of a list of examples, whose paths are held in memory

_DELIMITERS = ",;\t|"
_GOES_ON_AFTER_QUOTES = re.compile(r' *"(?:[^"]|"")*+"\s*\S')  # as in "Stop," he said.
_SPELLING = re.compile(r"[\W_]")


class Hints(NamedTuple):
    """What a user has said of data files, because the files do not tell.

    Attributes:
        encoding: That of text with no byte-order mark.
        columns: The input's column and the answer's, by name or by number from 1.
    """

    encoding: str | None = None
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, encoding: str | None, columns: str | Sequence[str] | None) -> "Hints":
        check_encoding(encoding)
        if columns is None:
            return cls(encoding)
        parts = columns.split(",") if isinstance(columns, str) else columns
        names = tuple(str(name).strip() for name in parts)
        if len(names) != 2 or not all(names) or names[0] == names[1]:
            raise InputError(
                "`columns` must be two names or numbers, the input's and then the answer's, such "
                f"as en,de or 2,4. Received: {columns!r}."
            )
        return cls(encoding, names)

    def places(self, names: Sequence[str]) -> list[int] | None:
        """Where `columns` are among `names`, if all are there."""
        plain = list(map(plain_name, names))
        numbers = [str(number + 1) for number in range(len(names))]
        places = []
        for column in map(plain_name, self.columns):
            known = next((known for known in (plain, numbers) if column in known), None)
            if known is None:
                return None
            places.append(known.index(column))
        return places or None

    def require(self, names: Sequence[str], where: str) -> list[int]:
        """The same, for names that must have them."""
        if places := self.places(names):
            return places
        absent = next((name for name in self.columns if name not in names), "")
        raise InputError(
            f"{where}: --columns={','.join(self.columns)} does not fit its columns, which are "
            f"{listed(names)}.{suggestion(absent, names)}"
        )


class Header(NamedTuple):
    """A table's header and its line. In a table with none, the first row and the line above it."""

    line: int
    delimiter: str
    cells: list[str]


def plain_name(name: str) -> str:
    """A column's name without its case, spaces and marks."""
    return _SPELLING.sub("", name).lower()


def listed(names: Iterable[str]) -> str:
    """The first few of `names`, for a message."""
    first = [f"{name!r:.40}" for name in itertools.islice(names, 13)]
    return ", ".join(first[:12]) + (", ..." if first[12:] else "")


def first_rows(text: Text, delimiters: str = _DELIMITERS) -> Iterator[Header]:
    """Each of the first lines as each delimiter would split it. Nothing is consumed."""
    lines = re.split(r"\r\n|\r|\n", text.head, maxsplit=LINES_TO_HEADER)[:LINES_TO_HEADER]
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters if len(line) < csv.field_size_limit() else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            yield Header(number, delimiter, cells)


def find_header(text: Text, fits: Callable[[list[str]], object]) -> Header | None:
    """The first row that `fits`. Whatever stands above it is a title."""
    return next((row for row in first_rows(text) if fits(row.cells)), None)


def read_rows(
    text: Text, header: Header, width: int, *, quotes: bool = True, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row below `header` that is not empty, with its first line.

    Args:
        text: The table.
        header: Its header.
        width: The cells that a row may fill.
        quotes: False if a quote is a character like any other.
        strict: Whether text after a cell's closing quote is refused.
    """
    lines: Iterator[str] = itertools.islice(text.lines(), header.line, None)
    if quotes and not strict and header.delimiter in "\t|":
        lines = _with_stray_quotes_escaped(lines, header)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        strict=strict,
    )
    line = header.line + 1
    try:
        for row in reader:
            if "".join(row[width:]).strip():
                raise InputError(
                    f"{text.name}, line {line}: the row has {len(row)} cells and the header has "
                    f"{width}. Put double quotes around a cell that holds the separator, or give "
                    "the column a name."
                )
            if "".join(row).strip():
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{text.name}, line {line}: {error}. Is a quote left open?") from None


def check_closed(row: list[str], names_a_file: re.Pattern[str], where: str) -> None:
    """Refuses a row whose open quote has taken in the rows below, which would be lost unseen."""
    if any(names_a_file.search(cell.partition("\n")[2]) for cell in row if "\n" in cell):
        raise InputError(f"{where}: a quote is left open, and takes in the rows below. Close it.")


def _with_stray_quotes_escaped(lines: Iterator[str], header: Header) -> Iterator[str]:
    """Most programs that write tabs quote nothing, so a sentence may begin with a quote."""
    delimiter, width = header.delimiter, len(header.cells)
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        cells = line.rstrip("\n").split(delimiter) if '"' in line else []
        goes_on = following.strip() and following.count(delimiter) < width - 1
        if len(cells) == width and not goes_on:
            ended = line.rstrip("\n") + "\n"
            parsed = next(csv.reader([ended], delimiter=delimiter, skipinitialspace=True))
            is_open = len(parsed) != width or parsed[-1].endswith("\n")
            if is_open or any(map(_GOES_ON_AFTER_QUOTES.match, cells)):
                line = delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"
        yield line
