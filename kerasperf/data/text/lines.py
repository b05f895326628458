"""Reads lines of text as people save them, and pairs the lines of two files."""

import itertools
import re
from collections.abc import Iterator

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import PathLike
from kerasperf.runtime.text_files import open_text

# What other programs take for the end of a line, a string or a file.
_SEPARATORS = re.compile("[\r\v\f\x00\x1a\x1c-\x1e\x85\u2028\u2029]")
# In UTF-16 or UTF-32 that is taken for UTF-8, about every second character is one of these. In a
# script of India it is a tab or the like, and a zero byte comes with each space and line feed.
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1b\x1f\x7f]")
_CONTROLS_AND_TABS = re.compile("[\x00-\x1f\x7f]")
_ONE_WIDE_WORD = re.compile(r"[^\t-\r]?([\t\v\f\r])(?:[^\t-\r]\1){4,}[^\t-\r]?")
_FEW_LINES = 10


def read_lines(path: PathLike, encoding: str | None = None) -> Iterator[str]:
    """Yields each line of a file, or of standard input for "-", without surrounding space.

    The file is opened by `open_text`. Only a line feed ends a line; any other separator reads as
    a space.

    Raises:
        InputError: The file cannot be read or decoded, or has a line that is over the length
            limit or dense in control characters.
    """
    with open_text(path, encoding, newline="\n") as text:
        if _ONE_WIDE_WORD.fullmatch(text.head):
            raise _misread(f"{text.name}, line 1")
        if "\n" not in text.head and "\r" in text.head.rstrip():
            notice(
                f"{text.name} has carriage returns but no line feed, so it is read as one line. "
                "To split it there: tr '\\r' '\\n'"
            )
        for number, line in enumerate(text.lines(allows_zeros=True), 1):
            if line:  # and not a byte-order mark alone
                line = line.removesuffix("\n")
                is_plain = line.isprintable()
                yield line.strip() if is_plain else cleaned(line, f"{text.name}, line {number}")


def paired_lines(
    source: PathLike, target: PathLike, encoding: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yields the lines of two files side by side, less the blank lines at their ends.

    Those blank lines do not count, with one exception. In files of equal length, a last pair
    with an empty side looks the same as a lost line and a spare blank one. It gets a notice.

    Raises:
        InputError: As `read_lines`; or, after the last pair, the files' line counts differ.
    """
    totals, filled = [0, 0], [0, 0]  # lines in all, and up to the last that is not blank
    yielded, with_tabs = 0, [0, 0]
    sides = read_lines(source, encoding), read_lines(target, encoding)
    for number, pair in enumerate(itertools.zip_longest(*sides), 1):
        for side, line in enumerate(pair):
            if line is not None:
                totals[side] = number
            if line:
                filled[side] = number
                with_tabs[side] += "\t" in line
        if any(pair) and None not in pair:
            yield from itertools.repeat(("", ""), number - 1 - yielded)
            yield pair
            yielded = number
    if abs(filled[0] - filled[1]) == 1 and totals[0] == totals[1]:
        notice(
            f"{source} has {filled[0]} lines and {target} has {filled[1]}, not counting blank "
            f"lines at the end. Line {max(filled)} is read as a pair with an empty side. If a "
            "line is missing instead, every pair after it is wrong."
        )
    elif filled[0] != filled[1]:
        raise InputError(
            f"{source} has {filled[0]} lines and {target} has {filled[1]}. Each line of one "
            "must be the translation of the same line of the other."
        )
    for path, tabs, count in zip((source, target), with_tabs, filled, strict=True):
        if tabs == count >= _FEW_LINES:
            notice(
                f"every line of {path} has a tab, which is read as a space. If it holds pairs, "
                "give it as the source and leave the target out."
            )


def cleaned(line: str, where: str) -> str:
    """`line` with plain spaces for its separators, unless it is wide text that was misread."""
    text = line.strip("\0")  # zeros at an end only pad the line
    controls = _CONTROLS_AND_TABS if "\0" in line else _CONTROLS
    if len(controls.findall(text)) >= max(2, len(text) / 3):
        raise _misread(where)
    return _SEPARATORS.sub(" ", line).strip()


def _misread(where: str) -> InputError:
    return InputError(
        f"{where}: the line is dense in control characters. If it is UTF-16 with no byte-order "
        "mark, give --encoding=utf-16-le or utf-16-be, or save it as UTF-8."
    )
