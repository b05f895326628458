"""Local copies of files in a store, for readers that need to seek, or that read a file often."""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kerasperf.runtime.errors import InputError, StorageError, check_choice
from kerasperf.runtime.files import locked, remove_partials, written_whole
from kerasperf.runtime.folders import user_cache
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage import paths
from kerasperf.runtime.storage.url import Url

CACHE = "KERASPERF_STORAGE_CACHE"
_THREADS = 8
_LEFT_FREE = 0.1  # of the disk
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def local_copy(path: paths.PathLike) -> Iterator[Path]:
    """Yields a local file as it is, or else a temporary copy with the same suffix."""
    if not paths.is_url(path):
        yield Path(str(path))
        return
    url = Url(str(path))
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kerasperf-"))
            copy = Path(folder, f"copy{Path(url.name).suffix[:20]}")
            with copy.open("wb") as file:
                url.download(file)
        except OSError as error:
            if error.filename == url.text:
                raise
            # Not an OSError, which would be blamed on the file.
            raise StorageError(
                f"{url} cannot be copied to {tempfile.gettempdir()}: {error.strerror}. TMPDIR "
                "chooses another place."
            ) from error
        yield copy


def cached_all(files: Sequence[str]) -> list[str]:
    """For each file, what to open: its copy in the cache if it is a URL that has room there."""
    from concurrent.futures import ThreadPoolExecutor  # the command line starts sooner without it

    urls = list(dict.fromkeys(filter(paths.is_url, files)))
    if not urls:
        return list(files)
    check_choice(CACHE, os.environ.get(CACHE) or "1", ("0", "1"))
    if os.environ.get(CACHE) == "0":
        return list(files)
    with ThreadPoolExecutor(_THREADS) as pool:
        found = dict(zip(urls, pool.map(_cached, urls), strict=True))
    return [found.get(file, file) for file in files]


def _cached(url: str) -> str:
    """The path of a copy of this version of the file, made if there is room; or else `url`."""
    try:
        status = paths.status(url)
    except OSError:  # its reader will say why
        return url
    if not (version := getattr(status, "version", "")) or not stat.S_ISREG(status.st_mode):
        return url
    key = hashlib.sha256(ascii((str(url), status.st_size, version)).encode()).hexdigest()[:32]
    root = user_cache("storage")
    copy = root / key[:2] / key[2:]
    try:
        if not _is_there(copy, status.st_size):
            root.mkdir(0o700, parents=True, exist_ok=True)  # the store may not let others read it
            copy.parent.mkdir(exist_ok=True)
            with locked(copy.parent / ".lock"):  # one of a host's workers fetches it
                if not _is_there(copy, status.st_size):
                    _fetch(Url(str(url)), copy, status.st_size, version)
    except OSError as error:
        if error.filename == url:
            return url
        notice(
            f"not all data can be kept in {root} ({error.strerror}), so the rest is fetched each "
            "time it is read. XDG_CACHE_HOME chooses another place.",
            every_rank=True,
        )
        return url
    return str(copy)


def _is_there(copy: Path, size: int) -> bool:
    return copy.is_file() and copy.stat().st_size == size


def _fetch(url: Url, copy: Path, size: int, version: str) -> None:
    remove_partials(copy.parent, idle_seconds=_ABANDONED_SECONDS)
    disk = shutil.disk_usage(copy.parent)
    if disk.free - size < _LEFT_FREE * disk.total:
        raise OSError(0, f"under {_LEFT_FREE:.0%} of the disk would be free")
    notice(f"keeping copies of the data in {copy.parents[1]}, for later epochs and runs.")
    with written_whole(copy) as partial, partial.open("wb") as file:
        url.download(file)
        if url.stat().version != version:
            raise InputError(f"{url} changed while it was being read.")
