"""Reads absl flagfiles, keeping each flag's file and line for error messages, and writes them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, exists, location
from kerasperf.runtime.text_files import open_text

MAX_BYTES = 2**20
MAX_FILES = 100
MAX_LINE = 8192
_LINE = re.compile(
    r"""(?P<flag>--?[\w-]+)
    (?: (?:\s*=\s*|\s+) (?: (?P<quote>["'])(?P<quoted>.*?)(?P=quote) | (?P<plain>(?!\#).*?) ) )??
    (?: (?<!\s)\s+\#.* )?""",
    re.VERBOSE,
)


def read(argument: str, following: list[str]) -> list[tuple[str, str]] | None:
    """For a `--flagfile`, each `--flag=value` that it brings in, and where that stands.

    Any other `argument` gives None. If it has no `=`, its file is taken out of `following`.
    """
    name, has_value, path = argument.partition("=")
    if name not in ("--flagfile", "-flagfile"):
        return None
    if not has_value and following and not following[0].startswith("--"):
        path = following.pop(0)
    if not path:
        raise InputError("--flagfile needs a file.")
    return list(_read(location(path), (), []))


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
    with open_text(path, max_bytes=MAX_BYTES, cure="Save the flagfile as UTF-8.") as text:
        lines = list(text.lines())
    for number, line in enumerate(lines, start=1):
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
