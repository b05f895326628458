"""Writes that a reader sees whole or not at all, and locks that end with their process."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from kerasperf.runtime.storage.url import Url

_PARTIAL = ".partial-"
_NAME_KEPT = 56  # characters, so that the longer name still fits in 255 bytes


@contextlib.contextmanager
def written_whole(path: Path | Url, *, named: str | None = None) -> Iterator[Path]:
    """Yields a name beside `path` for a new file or folder, which then takes the place of `path`.

    The name ends as `named` or else `path` does, since Keras picks a format by it. After an error,
    a kill or a power cut, `path` is the old thing or the new one. A folder replaces only an empty
    one.

    For a URL the name is a temporary one, which is then uploaded. A folder goes file by file, from
    the deepest and then by name, so that a SavedModel's `saved_model.pb` comes last.
    """
    ending = (named or path.name)[-_NAME_KEPT:]
    if isinstance(path, Url):
        with tempfile.TemporaryDirectory(prefix="kerasperf-") as folder:
            yield (partial := Path(folder, f"{_PARTIAL}{ending}"))
            _upload(partial, path)
        return
    partial = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}-{ending}")
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
        partial.replace(path)
        _flush(path.parent)
    finally:
        _remove(partial)


def check_writable(folder: Path | Url) -> None:
    """Creates a local folder. Raises `OSError` unless a file can be written in it."""
    if isinstance(folder, Url):
        probe = folder / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
        probe.write_bytes(b"")
        probe.unlink()
    else:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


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


def _upload(source: Path, target: Url) -> None:
    if source.is_file():
        target.upload(source)
    for file in sorted(filter(Path.is_file, source.rglob("*")), key=lambda f: (-len(f.parts), f)):
        (target / str(file.relative_to(source))).upload(file)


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
