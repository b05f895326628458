"""The TFRecord format: finds each record and its label in a file, without reading the images.

A record is its length (8 bytes), the checksum of that (4), an Example, and its checksum (4).
"""

import io
import mmap
import os
import re
import struct
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from kerasperf.data.images import pixels
from kerasperf.data.images.broken import BrokenImage
from kerasperf.data.tf_data import tf
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.paths import open_bytes

NO_LABEL = -1

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
# The small features lie before or after the image, so one read across the border between two
# records holds the end of one, and the header and beginning of the next.
_PEEK = 1024
_USUAL_RECORD_BYTES = 2**18  # what one request to a store asks for
# What follows the label's key: a list of one packed integer below 2**21.
_LABEL = (
    rb"\x12.\x1a.\x0a(?:\x01([\0-\x7f])|\x02([\x80-\xff][\0-\x7f])"
    rb"|\x03([\x80-\xff]{2}[\0-\x7f]))"
)
_POSSIBLE_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)
_COMPRESSED = (b"\x1f\x8b\x08", b"\x78\x9c", b"\x78\x01", b"\x78\xda")


class Keys(NamedTuple):
    """The features that hold a record's image and label. The defaults are ImageNet's."""

    image: str = "image/encoded"
    label: str = "image/class/label"


IMAGENET = Keys()


def begins_with_record(head: bytes) -> bool:
    return _length(head) is not None


def scan(path: str, name: str | None = None, keys: Keys = IMAGENET) -> np.ndarray:
    """Returns a row of (offset, label) for each record. `name` is that of a copy's original.

    A stretch of damaged bytes gets one row, with `NO_LABEL`, and the scan goes on after it.
    The labels have not been checked against the records' checksums.
    """
    try:
        with local_copy(path) as copy, open(copy, "rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):  # or the kernel reads ahead through the images
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            rows = _scan(str(copy), name or path, file.fileno(), keys)
            return np.array(rows, np.int64).reshape(-1, 2)
    except OSError as error:
        raise InputError(f"{name or path} cannot be read: {error.strerror}.") from None


def _scan(path: str, name: str, file: int, keys: Keys) -> list[tuple[int, int]]:
    size = os.fstat(file).st_size
    head = os.pread(file, _PEEK, 0)
    if _length(head) is None and head.startswith(_COMPRESSED):
        raise InputError(
            f"{name} is compressed, and records are read in random order, which needs plain "
            "files. Decompress it (for GZIP: gunzip < FILE > NEW_FILE)."
        )
    key = keys.label.encode()
    pattern = re.compile(re.escape(bytes([10, len(key) & 0x7F]) + key) + _LABEL, re.DOTALL)
    rows = []
    offset = 0
    while offset < size:
        length = _length(head)
        end = offset + _HEADER.size + (length or 0) + _FOOTER.size
        if length is not None and end <= size:
            start = max(offset, end - _PEEK)
            border = os.pread(file, end - start + _PEEK, start)
            ends = head[: end - offset], border[: end - start]
            label = [_label_in(pattern.search(part)) for part in ends]
            head = border[end - start :]
            # Bytes lost from within this record would have moved the next one closer.
            if end == size or _length(head) is not None or _is_whole(path, offset):
                sure = max(label) != NO_LABEL and length <= pixels.MAX_BYTES
                rows.append((offset, max(label) if sure else _read_label(path, offset, keys)))
                offset = end
                continue
        rows.append((offset, NO_LABEL))
        offset = _next_header(file, offset + 1, size)
        head = os.pread(file, _PEEK, offset)
    return rows


def read_features(path: str, offset: int) -> Any:
    """The features of the record at `offset`. Raises `BrokenImage` with the cause."""
    try:
        return tf.train.Example.FromString(_read_record(path, offset)).features.feature
    except DecodeError:
        raise BrokenImage("it is not a tf.train.Example") from None


def image_and_label(features: Any, keys: Keys = IMAGENET) -> tuple[bytes, int]:
    """The encoded image and the stored label. Raises `BrokenImage` with the cause."""
    for key in keys:
        if key not in features:
            raise BrokenImage(f"it has no {key}, only: {', '.join(sorted(features)[:20])}")
    images, labels = features[keys.image].bytes_list.value, features[keys.label].int64_list.value
    if len(images) != 1:
        raise BrokenImage(f"its {keys.image} is not one string of bytes")
    if len(labels) != 1:
        raise BrokenImage(f"its {keys.label} is not one int64")
    if labels[0] < 0:
        raise BrokenImage(f"its label is {labels[0]}, and labels count from 0 or 1")
    return images[0], labels[0]


def example_in(record: bytes) -> bytes:
    """The serialized Example of a whole record, or nothing if that is broken."""
    try:
        return _take_record(io.BytesIO(record))
    except BrokenImage:
        return b""


def _read_record(path: str, offset: int) -> bytes:
    try:
        with open_bytes(path, buffering=_USUAL_RECORD_BYTES) as file:
            file.seek(offset)
            return _take_record(file)
    except OSError as error:
        raise BrokenImage(f"it cannot be read ({error.strerror})") from None


def _take_record(file: BinaryIO) -> bytes:
    header = file.read(_HEADER.size)
    length = _length(header)
    if length is None and len(header) == _HEADER.size:
        raise BrokenImage("no record begins there; all is lost up to the next that does")
    if length is not None:
        pixels.check_bytes(length)
    data, footer = file.read(length or 0), file.read(_FOOTER.size)
    if len(footer) < _FOOTER.size:
        raise BrokenImage("the file ends within it, so later records may be missing too")
    if _FOOTER.unpack(footer)[0] != _checksum(data):
        raise BrokenImage("its checksum does not match")
    return data


def _is_whole(path: str, offset: int) -> bool:
    try:
        _read_record(path, offset)
    except BrokenImage:
        return False
    return True


def _read_label(path: str, offset: int, keys: Keys) -> int:
    try:
        return image_and_label(read_features(path, offset), keys)[1]
    except BrokenImage:
        return NO_LABEL


def _label_in(match: re.Match[bytes] | None) -> int:
    if match is None:
        return NO_LABEL
    digits = match[1] or match[2] or match[3]
    return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(digits))


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    """The length that a record's header states, or None if it is not a header."""
    if len(header) < _HEADER.size:
        return None
    length, checksum = _HEADER.unpack_from(header)
    return length if checksum == _checksum(header[:8]) else None


def _next_header(file: int, start: int, size: int) -> int:
    with mmap.mmap(file, 0, access=mmap.ACCESS_READ) as data:
        while match := _POSSIBLE_HEADER.search(data, start):
            start = match.start()
            if _length(data[start : start + _HEADER.size]) is not None:
                return start
            start += 1
    return size
