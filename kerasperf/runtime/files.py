"""Writes that a reader sees whole or not at all, and locks that end with their process."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".partial-"


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yields a name beside `path` for a new file or folder, which then takes the place of `path`.

    The name keeps the suffixes, since Keras picks a format by them. After an error, a kill or a
    power cut, `path` is the old thing or the new one. A folder replaces only an empty one.
    """
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        partial.replace(path)
        _flush(path.parent)
    finally:
        _remove(partial)


def remove_partials(folder: Path) -> None:
    """Clears away what killed writers left. Call it only while no one else may write there."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        _remove(partial)


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds the lock file `path`.

    Raises:
        BlockingIOError: Someone else holds it, and `wait` is false.
    """
    with open(path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _flush(path: Path) -> None:
    # Some file systems cannot flush a folder. A file's failure means a full or broken disk.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
