"""Opens manifests and alphabets as text, within limits."""

import contextlib
import io
import json
from collections.abc import Iterator
from typing import TextIO

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import open_bytes, status

MAX_FILE_BYTES = 2**31
MAX_LINE_CHARACTERS = 1_000_000
_HEAD_BYTES = 2**17


@contextlib.contextmanager
def open_text(path: str, max_bytes: int = MAX_FILE_BYTES) -> Iterator[tuple[str, TextIO]]:
    """Yields a file's first characters, and all of it with line feeds for its line ends."""
    try:
        with open_bytes(path) as raw:
            if status(path).st_size > max_bytes:
                raise InputError(f"{path} is over the limit of {max_bytes // 2**20:,} MiB.")
            head = raw.peek()[:_HEAD_BYTES]
            encoding = json.detect_encoding(head)
            text = io.TextIOWrapper(raw, encoding, errors="replace")
            yield head.decode(encoding, "replace"), text
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def lines_of(text: TextIO, path: str) -> Iterator[str]:
    """Yields each line with its line feed."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        yield checked(line, path, number)


def checked(text: str, path: str, line: int) -> str:
    """Returns a line or an item without byte-order marks, unless it is too long or not text."""
    if len(text) > MAX_LINE_CHARACTERS:
        raise InputError(f"{path}, line {line}: it has over {MAX_LINE_CHARACTERS:,} characters.")
    for sign in "\ufffd\0":
        if sign in text:
            line += text.count("\n", 0, text.index(sign))
            raise InputError(
                f"{path}, line {line}: it has bytes that are not valid text. Save the file as "
                'UTF-8 text ("CSV UTF-8" in a spreadsheet).'
            )
    return text.replace("\ufeff", "").removesuffix("\x1a")
