"""Reads absl flagfiles, keeping each flag's file and line for error messages, and writes them."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, exists, location

MAX_BYTES = 2**20
MAX_FILES = 100
MAX_LINE = 8192
_LINE = re.compile(
    r"""(?P<flag>--?[\w-]+)
    (?: (?:\s*=\s*|\s+) (?: (?P<quote>["'])(?P<quoted>.*?)(?P=quote) | (?P<plain>(?!\#).*?) ) )??
    (?: (?<!\s)\s+\#.* )?""",
    re.VERBOSE,
)


def read(path: Location) -> Iterator[tuple[str, str]]:
    """Yields each `--flag=value` of a file and of those that it includes, and where it stands."""
    return _read(path, (), [])


def line_for(argument: str) -> str:
    """The line that `read` turns into `argument`, quoted only if it must be."""
    flag, _, value = argument.partition("=")
    if not re.search(r"[\r\n\ud800-\udfff]", argument):  # the last stand for bytes outside UTF-8
        for line in (argument, f'{flag}="{value}"', f"{flag}='{value}'"):
            with contextlib.suppress(InputError):
                if _argument_in(line, "") == argument:
                    return line
    raise InputError(f"A flagfile's line cannot hold {argument!r}. Rename it, or link to it.")


def _read(
    path: Location, within: tuple[str, ...], seen: list[Location]
) -> Iterator[tuple[str, str]]:
    seen.append(path)
    real = os.path.realpath(path) if isinstance(path, Path) else str(path)
    if real in within:
        raise InputError(f"{path}: this flagfile includes itself.")
    if len(seen) > MAX_FILES:
        raise InputError(f"{seen[0]}: it includes more than {MAX_FILES} flagfiles.")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _text_of(path)), start=1):
        where = f"{path}, line {number}"
        if (argument := _argument_in(line, where)) is None:
            continue
        flag, _, value = argument.partition("=")
        if flag.lstrip("-") == "flagfile" and value:
            # absl looks from the working folder. Beside the including file is where people look.
            included = location(value)
            if isinstance(included, Path) and not (included.is_absolute() or exists(included)):
                included = path.parent / str(included)
            yield from _read(included, (*within, real), seen)
        else:
            yield argument, where


def _argument_in(line: str, where: str) -> str | None:
    line = line.strip().removesuffix(" \\").strip()
    if not line or line.startswith(("#", "//")):
        return None
    if len(line) > MAX_LINE:
        raise InputError(f"{where}: a line may hold at most {MAX_LINE} characters.")
    found = None if "\0" in line else _LINE.fullmatch(line)
    if not found:
        raise InputError(f"{where}: expected --flag=value. Found: {line[:80]!r}.")
    if re.search(r"\s--\w", found["plain"] or ""):
        raise InputError(f"{where}: a line holds one flag. Found: {line[:80]!r}.")
    value = found["quoted"] if found["quote"] else found["plain"]
    return found["flag"] if value is None else f"{found['flag']}={value}"


def _text_of(path: Location) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read this flagfile: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: a flagfile may hold at most {MAX_BYTES >> 20} MB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as that."
        ) from error
