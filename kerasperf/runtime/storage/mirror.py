"""Logs for a store that cannot append: they grow in a local folder, and are sent whole."""

import contextlib
import functools
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from kerasperf.runtime import background
from kerasperf.runtime.errors import InputError, StorageError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.url import Url


class Mirror:
    """Stands in for the folder `url`. It begins with those of the files `continued` that exist.

    Attributes:
        local: Where to write. It lasts as long as this object.
    """

    def __init__(self, url: Url, continued: Iterable[str] = ()) -> None:
        self._url, self.local = url, Path(tempfile.mkdtemp(prefix="kerasperf-"))
        weakref.finalize(self, shutil.rmtree, self.local, ignore_errors=True)
        background.finish()  # an earlier mirror may still be sending them
        for name in continued:
            with contextlib.suppress(FileNotFoundError):
                (self.local / name).write_bytes((url / name).read_bytes())
        self._sent, self._is_queued = self._marks(), False

    def send(self) -> None:
        """Has the files that changed sent in the background, before any later checkpoint.

        It does not wait for a store that is away, which would hold that checkpoint up.
        """
        if not self._is_queued:
            self._is_queued = True
            background.submit(functools.partial(self._send, patient=False))

    def finish(self) -> None:
        background.submit(functools.partial(self._send, patient=True))
        background.finish()

    def _marks(self) -> dict[Path, tuple[int, int]]:
        found = {path: path.stat() for path in self.local.rglob("*") if path.is_file()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in found.items()}

    def _send(self, *, patient: bool) -> None:
        self._is_queued = False
        try:
            for path, mark in self._marks().items():
                if self._sent.get(path) != mark:
                    target = self._url / str(path.relative_to(self.local))
                    target.write_bytes(path.read_bytes(), patient=patient)
                    self._sent[path] = mark
        except (InputError, OSError, StorageError) as error:
            notice(f"the logs in {self._url} are not up to date: {error}", every_rank=True)
