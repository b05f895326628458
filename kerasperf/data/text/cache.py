"""Files that are built once from their inputs, and named after them.

An entry is its content, then that content's CRC-32. It appears whole or not at all. Workers that
want it together take turns on a lock, so the first builds it. Where locks do not reach across
hosts, each host builds the same bytes, and either copy may stay.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import locked, remove_partials, written_whole
from kerasperf.runtime.folders import user_cache
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import (
    PathLike,
    checked,
    exists,
    is_dir,
    is_file,
    location,
    open_bytes,
)
from kerasperf.runtime.text_files import STANDARD_INPUT

_FORMAT = 2
_CHECK_BYTES = 4
_ABANDONED_SECONDS = 3600


def check_no_pipe(path: PathLike) -> None:
    if path == STANDARD_INPUT or exists(checked(path)) and not _is_stored(checked(path)):
        raise InputError(
            f"{path} is not a file. Training text is read more than once, so a pipe will "
            "not do; a compressed file can be given as it is."
        )


def _is_stored(path: str) -> bool:
    return is_file(path) or is_dir(path)


def file_digest(path: PathLike) -> str:
    """A hash of the file's bytes. Its size and time of change can stay when they do not."""
    path = checked(path)
    try:
        with open_bytes(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def cache_folder(chosen: PathLike | None) -> Path:
    """Creates the chosen folder, or the user's cache folder, or failing that a temporary one."""
    folder = location(chosen) if chosen else user_cache("text")
    if not isinstance(folder, Path):
        raise InputError(
            f"`cache_dir` must be a local folder, since every step reads from it. Received: "
            f"{folder}. Leave it out; the cache is built again where it is missing."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not chosen:
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if chosen:
            raise InputError(f"Cannot use `cache_dir` {folder}: {error.strerror}.") from None
        notice(f"cannot write to {folder}, so every run tokenises anew. Choose a `cache_dir`.")
        folder = Path(tempfile.mkdtemp(prefix="kerasperf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def open_entry(
    folder: Path, kind: str, inputs: object, build: Callable[[], Iterable[bytes]]
) -> tuple[BinaryIO, int]:
    """Opens the entry for `inputs`, building it if it is missing or damaged.

    Returns:
        The open file, which stays readable if the entry is deleted, and its content's size.
    """
    key = hashlib.sha256(json.dumps([_FORMAT, inputs]).encode()).hexdigest()[:32]
    path = folder / f"{key}.{kind}"
    try:
        entry = _open_if_sound(path)
        if entry is None:
            with locked(folder / f"{key}.lock"):
                entry = _open_if_sound(path) or _write(path, build)
    except OSError as error:
        raise InputError(
            f"Cannot keep the text cache in {folder}: {error.strerror}. Choose another `cache_dir`."
        ) from None
    size = entry.seek(0, os.SEEK_END) - _CHECK_BYTES
    entry.seek(0)
    return entry, size


def _open_if_sound(path: Path) -> BinaryIO | None:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    left, check = os.fstat(file.fileno()).st_size - _CHECK_BYTES, 0
    while left > 0 and (block := file.read(min(left, 1 << 20))):
        left, check = left - len(block), zlib.crc32(block, check)
    if file.read() == check.to_bytes(_CHECK_BYTES):
        return file
    file.close()
    notice(f"the cache file {path} is damaged, and is built again.")
    return None


def _write(path: Path, build: Callable[[], Iterable[bytes]]) -> BinaryIO:
    remove_partials(path.parent, idle_seconds=_ABANDONED_SECONDS)
    with written_whole(path) as partial, partial.open("xb") as file:
        check = 0
        for block in build():
            file.write(block)
            check = zlib.crc32(block, check)
        file.write(check.to_bytes(_CHECK_BYTES))
    return path.open("rb")
