"""WebDataset's shards: tar files, in which the files of one example share a name."""

import contextlib
import functools
import itertools
import json
import lzma
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from kerasperf.data.images import labels
from kerasperf.data.images.files import has_image_suffix
from kerasperf.data.images.packed import Example, PackedImages, Shard, unpacked
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.copies import cached_all
from kerasperf.runtime.storage.paths import open_bytes
from kerasperf.runtime.text_files import decompressed

_LABEL_SUFFIXES = ("cls", "cls.txt", "class", "label", "label.txt")
_MAX_LABEL_BYTES = 2**20


def is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def open_webdataset(where: str, paths: Sequence[str]) -> PackedImages:
    _check_against_info(paths)
    shards = []
    for path, file in zip(paths, cached_all(paths), strict=True):
        with _blaming(path), open_bytes(file, buffering=tarfile.BLOCKSIZE) as raw:
            is_plain = is_tar(raw.read(tarfile.BLOCKSIZE))
        if not is_plain:
            file = unpacked(file, (), functools.partial(_decompress, path, file))
        shards.append(Shard(path, file, functools.partial(_scan, path)))
    return PackedImages(where, "webdataset", shards)


def _check_against_info(paths: Sequence[str]) -> None:
    """Numbers cannot show that the last shard is missing. The list that timm publishes can."""
    info = os.path.join(os.path.dirname(paths[0]), "_info.json")
    try:
        with open_bytes(info) as file:
            listed = [set(split["filenames"]) for split in json.load(file)["splits"].values()]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return
    there = set(map(os.path.basename, paths))
    for names in listed:
        if names & there and (missing := sorted(names - there)):
            raise InputError(
                f"{len(missing)} of the {len(names)} shards that {info} lists are missing, the "
                f"first being {missing[0]}. Fetch them, or remove that file to use a part."
            )


def _decompress(path: str, file: str, target: BinaryIO) -> None:
    with _blaming(path), open_bytes(file) as raw:
        shutil.copyfileobj(decompressed(raw), target)


def _scan(path: str, file: BinaryIO) -> Iterator[Example]:
    with _blaming(path), tarfile.open(fileobj=file, mode="r:") as tar:
        # A name that begins with a dot is the Finder's, and one with two underscores no example's.
        members = (m for m in tar if m.isfile() and not _name(m).startswith((".", "__")))
        for key, group in itertools.groupby(members, _key):
            parts = {_name(member).partition(".")[2].lower(): member for member in group}
            images = [member for member in parts.values() if has_image_suffix(member.name)]
            label = _label(tar, parts)
            if images[1:]:
                raise InputError(
                    f"{path}: the example {key!r} has several images, and a class is for one."
                )
            if images or label:
                yield (images[0].offset_data, images[0].size, label) if images else (0, 0, label)
        file.seek(tar.offset)  # tarfile takes a damaged header, or none, for the end
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"no file begins at byte {tar.offset:,}")


def _name(member: tarfile.TarInfo) -> str:
    return member.name.rpartition("/")[2]


def _key(member: tarfile.TarInfo) -> str:
    return member.name.removesuffix(_name(member)) + _name(member).partition(".")[0]


def _label(tar: tarfile.TarFile, parts: dict[str, tarfile.TarInfo]) -> str:
    suffix = next((suffix for suffix in (*_LABEL_SUFFIXES, "json") if suffix in parts), None)
    if not (file := suffix and tar.extractfile(parts[suffix])):
        return ""
    content = file.read(_MAX_LABEL_BYTES)
    with contextlib.suppress(ValueError, RecursionError):  # the example then counts as broken
        if suffix != "json":
            return labels.label_text(content.decode())
        if isinstance(item := json.loads(content), dict):
            place = labels.place_of(list(item), (*labels.LABEL_NAMES, "cls"))
            value = None if place is None else list(item.values())[place]
            return labels.label_text(value if isinstance(value, str | int | float) else None)
    return ""


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            if error.filename is None:  # such as a full disk
                raise
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        raise InputError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None
