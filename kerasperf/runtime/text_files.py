"""Opens a user's text file: compressed or not, in its encoding, and within limits."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import PathLike, checked, open_bytes, status

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 1_000_000

_HEAD_BYTES = 2**17
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an office document. Unpack it, or save it as text",
    rb"(?s).{257}ustar(\x00| {2}\x00)": "a tar archive. Unpack it",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it: unzstd FILE",
    rb"PAR1\x15": "a Parquet file, and text is expected here",
}
_NAME_THE_ENCODING = (
    "Save the file as UTF-8, or name its encoding, as in --encoding=cp1252 or --encoding=utf-16-le."
)
# Bytes that do not decode pass as lone surrogates, so that their line can be named.
_MARKING = "kerasperf.marking"
_MARKED = re.compile("[\ud800-\udfff]+")


def _marked(error: Any) -> tuple[str, int]:
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(_MARKING, _marked)


def encoding_of(head: bytes, named: str | None = None) -> str:
    """The encoding of a text that begins with `head`. Only a byte-order mark overrules `named`."""
    told = json.detect_encoding(head)  # by a byte-order mark, or the zeros of wide characters
    return told if told in ("utf-8-sig", "utf-16", "utf-32") else named or told


def check_encoding(name: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"`encoding` must name one, such as cp1252, latin-1 or utf-16-le. Received: {name!r}."
        ) from None


class Text:
    """An open text file.

    Attributes:
        name: What messages call it.
        head: Its first characters, which `read` and `lines` still give.
        cure: What a message about its encoding ends with.
    """

    def __init__(self, name: str, head: str, stream: io.TextIOWrapper, cure: str) -> None:
        self.name, self.head, self.cure = name, head, cure
        self.read, self._stream = stream.read, stream

    def lines(self, *, allows_zeros: bool = False) -> Iterator[str]:
        """Yields each line, `checked`, with its line feed."""
        pieces = iter(lambda: self._stream.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(pieces, 1):
            yield self.checked(line, number, allows_zeros=allows_zeros)

    def checked(self, text: str, line: int, *, allows_zeros: bool = False) -> str:
        """A line or an item without byte-order marks, unless it is too long or is not text."""
        if len(text) - text.endswith("\n") > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{self.name}, line {line}: it has over {MAX_LINE_CHARACTERS:,} characters."
            )
        if not text.isascii() and (found := _MARKED.search(text)):
            line += text.count("\n", 0, found.start())
            shown = " ".join(f"{ord(mark) & 0xFF:02x}" for mark in found[0][:8])
            encoding = self._stream.encoding.upper().removesuffix("-SIG")
            raise InputError(
                f"{self.name}, line {line}: the bytes {shown} are not valid {encoding}. {self.cure}"
            )
        if "\0" in text and not allows_zeros:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{self.name}, line {line}: a zero byte is not text. {self.cure}")
        return text.replace("\ufeff", "").removesuffix("\x1a")


@contextlib.contextmanager
def open_text(
    path: PathLike,
    encoding: str | None = None,
    *,
    newline: str | None = None,
    max_bytes: float = math.inf,
    cure: str = _NAME_THE_ENCODING,
) -> Iterator[Text]:
    """Opens a file, a URL, or standard input for "-". It may be gzip, bzip2 or xz.

    Args:
        path: The file.
        encoding: That of a file with no byte-order mark; by default UTF-8.
        newline: As for `open`.
        max_bytes: The limit on its size, also when decompressed.
        cure: What to advise for bytes that do not decode.

    Raises:
        InputError: It cannot be read, is no text, is UTF-8 though `encoding` names another, or is
            over the limit.
    """
    check_encoding(encoding)
    name = "standard input" if path == STANDARD_INPUT else checked(path)
    try:
        with contextlib.ExitStack() as stack:
            if path == STANDARD_INPUT:
                raw: Any = sys.stdin.buffer
            else:
                raw = stack.enter_context(open_bytes(name))
                _check_size(name, status(name).st_size, max_bytes)
            head = (raw := decompressed(raw)).read(_HEAD_BYTES)
            for magic, kind in _NOT_TEXT.items():
                if re.match(magic, head):
                    raise InputError(f"{name} is {kind}.")
            encoding = encoding_of(head, encoding)
            checks = _Checks(name, encoding, max_bytes)
            checks.refuse_utf8(head)  # all of it, as a few bytes may be UTF-8 by chance
            whole = _Rewound(head, raw, checks)
            stream = io.TextIOWrapper(io.BufferedReader(whole), encoding, _MARKING, newline)
            yield Text(name, head.decode(encoding, "replace").replace("\ufeff", ""), stream, cure)
    except UnicodeError as error:  # such as UTF-16 that is named with no byte order
        raise InputError(f"{name} cannot be read as {encoding} ({error}). {cure}") from None
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        raise InputError(
            f"{name}: the compressed data is damaged or cut short ({error})."
        ) from None


def decompressed(raw: BinaryIO) -> BinaryIO:
    """The content of a stream of gzip, bzip2 or xz, or of any other as it is."""
    head = raw.read(16)
    stream = io.BufferedReader(_Rewound(head, raw))
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, head):
            return decompress(stream)
    return stream


def _check_size(name: str, size: int, limit: float) -> None:
    if size > limit:
        raise InputError(f"{name} is over the limit of {limit / 2**20:,.0f} MiB.")


class _Checks:
    """Refuses a stream that grows past its limit, or that its encoding would garble."""

    def __init__(self, name: str, encoding: str, limit: float) -> None:
        self._name, self._encoding, self._limit, self._size = name, encoding, limit, 0
        self._may_be_garbled = not codecs.lookup(encoding).name.startswith("utf")
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def __call__(self, block: memoryview) -> None:
        self._size += len(block)
        _check_size(self._name, self._size, self._limit)
        if self._size > _HEAD_BYTES:
            self.refuse_utf8(block)

    def refuse_utf8(self, block: bytes | memoryview) -> None:
        try:
            if self._may_be_garbled and not self._utf8.decode(block).isascii():
                raise InputError(
                    f"{self._name} is UTF-8, which --encoding={self._encoding} would garble. Save "
                    "all the files as UTF-8 and leave that out, or give this one a byte-order mark."
                )
        except UnicodeDecodeError:
            self._may_be_garbled = False


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any, check: Callable[[memoryview], object] = len) -> None:
        self._head, self._rest, self._check = io.BytesIO(head), rest, check

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._head.readinto(buffer) or self._rest.readinto(buffer)
        self._check(memoryview(buffer)[:count])
        return count
