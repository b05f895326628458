"""Writes that a reader sees whole or not at all, and locks that end with their process."""

import contextlib
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".partial-"
_NAME_KEPT = 56  # characters, so that the longer name still fits in 255 bytes


@contextlib.contextmanager
def written_whole(path: Path, *, named: str | None = None) -> Iterator[Path]:
    """Yields a name beside `path` for a new file or folder, which then takes the place of `path`.

    The name ends as `named` or else `path` does, since Keras picks a format by it. After an error,
    a kill or a power cut, `path` is the old thing or the new one. A folder replaces only an empty
    one.
    """
    ending = (named or path.name)[-_NAME_KEPT:]
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}-{ending}")
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        partial.replace(path)
        _flush(path.parent)
    finally:
        _remove(partial)


def remove_partials(folder: Path, *, idle_seconds: float = 0) -> int:
    """Clears away what killed writers left, and returns how many things that was.

    Where others may be writing, `idle_seconds` spares what was changed more recently.
    """
    count = 0
    for partial in folder.glob(f"{_PARTIAL}*"):
        with contextlib.suppress(OSError):
            if not idle_seconds or time.time() - partial.stat().st_mtime > idle_seconds:
                _remove(partial)
                count += 1
    return count


@contextlib.contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds the lock file `path`. On a file system that has no locks, it holds nothing.

    Raises:
        BlockingIOError: Someone else holds it, and `wait` is false.
    """
    with open(path, "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            pass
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
