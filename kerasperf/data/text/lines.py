"""Reads lines of text as people save them, and pairs the lines of two files."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import PathLike, checked, open_bytes

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 1_000_000

_BLOCK_BYTES = 1 << 16
_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an office document",
    rb"(?s).{257}ustar(\x00| {2}\x00)": "a tar archive",
}
# UTF-32's marks come first, as UTF-16's begins one of them.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}
# What other programs take for the end of a line, a string or a file.
_SEPARATORS = re.compile("[\r\v\f\x00\x1a\x1c-\x1e\x85\u2028\u2029]")
# In UTF-16 or UTF-32 that is taken for UTF-8, about every second character is one of these.
_CONTROLS = re.compile("[\x00-\x08\x0e-\x19\x1b\x1f\x7f]")
_ENCODING_ADVICE = "If it is UTF-16 or UTF-32 with no byte-order mark, save it as UTF-8."


def read_lines(path: PathLike) -> Iterator[str]:
    """Yields each line of a file, or of standard input for "-", without surrounding space.

    The file may be compressed (gzip, bzip2, xz), and in UTF-8, UTF-16 or UTF-32. Only a line
    feed ends a line; any other separator reads as a space.

    Raises:
        InputError: The file cannot be read or decoded, or has a line that is over the length
            limit or dense in control characters.
    """
    name = "standard input" if path == STANDARD_INPUT else checked(path)
    count, pending, has_returns = 0, "", False
    try:
        with contextlib.ExitStack() as stack:
            raw = (
                sys.stdin.buffer
                if path == STANDARD_INPUT
                else stack.enter_context(open_bytes(name))
            )
            for text in _decoded(_decompressed(raw), name):
                has_returns = has_returns or (count == 0 and "\r" in text.rstrip())
                text = pending + text.replace("\ufeff", "")
                *lines, pending = text.split("\n")
                # A block is shorter than the limit, so only a line begun earlier can pass it.
                if len(lines[0] if lines else pending) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{name}, line {count + 1}: the line has over {MAX_LINE_CHARACTERS:,} "
                        "characters. Put each sentence on a line that ends with a line feed."
                    )
                for line in lines:
                    count += 1
                    yield _cleaned(line, name, count)
    except UnicodeDecodeError as error:
        number = count + 1 + error.object[: error.start].decode(error.encoding).count("\n")
        raise InputError(
            f"{name}, line {number}: the bytes {error.object[error.start : error.end].hex(' ')} "
            f"are not valid {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        raise InputError(
            f"{name}, line {count + 1}: the compressed data is damaged or cut short ({error})."
        ) from None
    if count == 0 and has_returns:
        notice(
            f"{name} has carriage returns but no line feed, so it is read as one line. "
            "To split it there: tr '\\r' '\\n'"
        )
    if pending:
        yield _cleaned(pending, name, count + 1)


def read_pairs(source: PathLike, target: PathLike) -> Iterator[tuple[str, str]]:
    """Yields the lines of two files side by side, less the blank lines at their ends.

    Those blank lines do not count, with one exception. In files of equal length, a last pair
    with an empty side looks the same as a lost line and a spare blank one. It gets a notice.

    Raises:
        InputError: As `read_lines`; or, after the last pair, the files' line counts differ.
    """
    totals, filled = [0, 0], [0, 0]  # lines in all, and up to the last that is not blank
    yielded = 0
    for number, pair in enumerate(itertools.zip_longest(read_lines(source), read_lines(target)), 1):
        for side, line in enumerate(pair):
            if line is not None:
                totals[side] = number
            if line:
                filled[side] = number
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


def _cleaned(line: str, name: str, number: int) -> str:
    if line.isprintable():
        return line.strip()
    text = line.strip("\0")  # zeros at an end only pad the line
    if len(_CONTROLS.findall(text)) >= max(2, len(text) / 3):
        raise InputError(
            f"{name}, line {number}: the line is dense in control characters. {_ENCODING_ADVICE}"
        )
    return _SEPARATORS.sub(" ", line).strip()


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)


def _decompressed(raw: Any) -> Any:
    head = raw.read(16)
    stream = io.BufferedReader(_Rewound(head, raw))
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, head):
            return decompress(stream)
    return stream


def _decoded(stream: Any, name: str) -> Iterator[str]:
    block = stream.read(_BLOCK_BYTES)
    for magic, kind in _NOT_TEXT.items():
        if re.match(magic, block):
            raise InputError(f"{name} is {kind}. Give a text file with a sentence on each line.")
    encoding = _encoding(block)
    if encoding == "UTF-8" and _alternates_with_spacing(block):
        raise InputError(
            f"{name}, line 1: every second byte is a control character. {_ENCODING_ADVICE}"
        )
    decoder = codecs.getincrementaldecoder(encoding)()
    while block:
        yield decoder.decode(block)
        block = stream.read(_BLOCK_BYTES)
    yield decoder.decode(b"", final=True)


def _alternates_with_spacing(head: bytes) -> bool:
    """Whether this looks like UTF-16 in a script of India, whose high byte is a tab or the like."""
    if len(head) < 6 or len(head) % 2 or head.isspace():
        return False
    highs = (set(head[start::2]) - {0} for start in (0, 1))
    return any(len(high) == 1 and high <= set(b"\t\v\f\r") for high in highs)


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark would pass for UTF-8. Its spaces and line feeds each have a zero byte.
    for encoding, high in (("UTF-16-BE", head[0::2]), ("UTF-16-LE", head[1::2])):
        zeros = high.count(0)
        is_lopsided = zeros > 0.75 * head.count(0) and zeros > 0.02 * len(high)
        feeds = head.count("\n".encode(encoding))
        if is_lopsided and (feeds > head.count(b"\n") / 2 or zeros > len(high) / 2):
            return encoding
    return "UTF-8"
