"""A file or a folder in a store, with the methods of `pathlib.Path` that kerasperf uses.

It is not an `os.PathLike`, so no function can take it for a local name. Unlike fsspec's own
`exists` and `isdir`, and so universal-pathlib's, these never take an outage for an absence.
"""

import contextlib
import dataclasses
import errno
import io
import os
import posixpath
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from kerasperf.runtime.storage import drivers

# Here an object appears whole or not at all, and a folder is only the start of a name.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss", "memory")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
_BLOCK_BYTES = 8 * 2**20

# For each folder that this process has claimed, what raises once another job has taken it over.
guards: dict["Url", Callable[[], None]] = {}


class Status(NamedTuple):
    """`version` changes with the content. It is empty if the store tells of nothing that does."""

    st_size: int
    st_mode: int
    version: str


@dataclasses.dataclass(frozen=True, order=True)
class Url:
    """Errors are those of `drivers.call`. A user's text becomes one through `paths.location`."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(posixpath.join(self.text, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> "Url":
        scheme, _, path = self.text.partition("://")
        return Url(f"{scheme}://{posixpath.dirname(path)}")

    def resolve(self) -> "Url":
        return self

    def stat(self) -> Status:
        return _status(drivers.call(self.text, lambda system, path: system.info(path)))

    def exists(self) -> bool:
        return bool(self._mode())

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def listing(self, *, patient: bool = True) -> dict[str, Status]:
        """What the folder holds, by name."""

        def request(system: Any, path: str) -> dict[str, Status]:
            found = {info["name"].strip("/"): info for info in system.ls(path, detail=True)}
            found.pop(path.strip("/"), None)  # the file itself, or the marker of a folder
            return {posixpath.basename(name): _status(info) for name, info in found.items()}

        return drivers.call(self.text, request, patient=patient)

    def iterdir(self) -> Iterator["Url"]:
        return (self / name for name in self.listing())

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return drivers.call(
            self.text, lambda system, path: system.cat_file(path, start=start, end=end)
        )

    def open(self, mode: str = "rb", buffering: int = _BLOCK_BYTES) -> io.BufferedReader:
        """For reading bytes, which are fetched `buffering` at a time."""
        assert mode == "rb"
        status = self.stat()
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.text)
        return io.BufferedReader(_Ranges(self, status.st_size), buffering)

    def download(self, file: IO[bytes]) -> None:
        with self.open() as source:
            while block := source.read(_BLOCK_BYTES):
                file.write(block)

    def write_bytes(self, data: bytes, *, patient: bool = True) -> None:
        """A reader sees all of it or none."""
        self._commit(lambda system, path: system.pipe_file(path, data), patient)

    def upload(self, file: Path) -> None:
        """A reader sees all of it or none."""
        self._commit(lambda system, path: system.put_file(str(file), path), True)

    def unlink(self, missing_ok: bool = True, *, patient: bool = True) -> None:
        """A missing file is no error, since an attempt that got no answer may have removed it."""
        with contextlib.suppress(FileNotFoundError):
            self._change(lambda system, path: system.rm_file(path), patient)

    def move_to(self, target: "Url") -> None:
        """Copies, then deletes: a kill leaves both files, and never neither."""
        source = drivers.call(self.text, lambda system, path: path)
        target._change(lambda system, path: system.cp_file(source, path), True)
        self.unlink()

    def _mode(self) -> int:
        try:
            return self.stat().st_mode
        except FileNotFoundError:
            return 0

    def _commit(self, write: Callable[[Any, str], object], patient: bool) -> None:
        def by_renaming(system: Any, path: str) -> None:
            folder = posixpath.dirname(path)
            partial = posixpath.join(folder, f".partial-{uuid.uuid4().hex[:8]}")
            system.makedirs(folder, exist_ok=True)
            write(system, partial)
            system.mv(partial, path)

        is_atomic = self.text.partition("://")[0] in _OBJECT_STORES
        self._change(write if is_atomic else by_renaming, patient)

    def _change(self, request: Callable[[Any, str], object], patient: bool) -> None:
        def guarded(system: Any, path: str) -> None:
            for folder, check in list(guards.items()):  # anew after each wait for the store
                if self.text.startswith(f"{folder}/"):
                    check()
            request(system, path)

        drivers.call(self.text, guarded, patient=patient)


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """The bytes of each (URL, start, end), all of one store, fetched side by side.

    One that the store refuses, or does not have, is empty.
    """
    wanted = [(url, start, end) for url, start, end in ranges if start < end]

    def request(system: Any, _: str) -> list[Any]:
        return system.cat_ranges(*map(list, zip(*wanted, strict=True)), on_error="return")

    def again(url: str, start: int, end: int) -> bytes:
        try:
            return Url(url).read_bytes(start, end)
        except OSError:
            return b""

    found = dict(zip(wanted, drivers.call(wanted[0][0], request) if wanted else [], strict=True))
    found |= {asked: again(*asked) for asked, data in found.items() if not isinstance(data, bytes)}
    return [found.get(asked, b"") for asked in ranges]


class _Ranges(io.RawIOBase):
    """Each read is a request of its own, so one that an outage cuts off can be repeated."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size, self._place = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = int(offset) + (0, self._place, self._size)[whence]
        return self._place

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        start, end = self._place, min(self._place + count, self._size)
        data = self._url.read_bytes(start, end) if start < end else b""
        if len(data) != max(0, end - start):
            cause = "it changed while it was read, or its server does not send parts of files"
            raise drivers.Refusal(errno.EIO, cause, str(self._url))
        self._place += len(data)
        return data


def _status(info: dict[str, Any]) -> Status:
    is_folder = info["type"] == "directory"
    if info.get("size") is None and not is_folder:
        raise ValueError("its server does not tell its size")
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Status(info.get("size") or 0, stat.S_IFDIR if is_folder else stat.S_IFREG, version)
