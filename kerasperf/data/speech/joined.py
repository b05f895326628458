"""Finds the files in one that `cat` has made of several, where FFmpeg would stop at the first."""

import io
import os
import re
from typing import Any

Part = tuple[int, int]  # its first byte, and the one after its last

# For each of FFmpeg's formats: a mark near the start of a file, and the bytes before that mark.
_MARKS = {
    "flac": (re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"), 0),
    "mov": (re.compile(rb"(?s)ftyp(?<=\x00{3}.ftyp)(?!avi|hei|mif)[ -~]{4}"), 4),  # no cover art
    "matroska": (re.compile(rb"(?s)\x1a\x45\xdf\xa3.{1,60}?\x42\x82.{1,8}?(?:webm|matroska)"), 0),
    "caf": (re.compile(rb"caff\x00\x01\x00\x00desc"), 0),
    "w64": (re.compile(rb"riff\x2e\x91\xcf\x11"), 0),
    "ogg": (re.compile(rb"(?s)OggS\x00\x02\x00{8}.{12}\x01(.)"), 0),
}
_BLOCK_BYTES, _MARK_BYTES = 2**18, 128


def find_parts(descriptor: int, format: str) -> list[Part]:
    size, starts, next_track = os.fstat(descriptor).st_size, [], -1
    if format in _MARKS:
        mark, before = _MARKS[format]
        for place in range(0, size, _BLOCK_BYTES):
            for found in mark.finditer(os.pread(descriptor, _BLOCK_BYTES + _MARK_BYTES, place)):
                if (start := place + found.start() - before) >= place + _BLOCK_BYTES:
                    break
                if start != next_track:
                    starts.append(start)
                if format == "ogg":  # where each track of one file has a first page
                    next_track = start + len(found[0]) + ord(found[1])
    starts = [0, *starts[1:]]  # a tag may stand before the first
    return list(zip(starts, [*starts[1:], size], strict=True))


class Window(io.RawIOBase):
    """One part, as a file of its own."""

    def __init__(self, descriptor: int, part: Part) -> None:
        self._descriptor, self._start, self._size = descriptor, part[0], part[1] - part[0]
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._size - self._place)]
        count = os.preadv(self._descriptor, [wanted], self._start + self._place) if wanted else 0
        self._place += count
        return count
