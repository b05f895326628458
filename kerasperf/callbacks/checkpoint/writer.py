"""Writes a copy of the state while training goes on. Imports no backend."""

import concurrent.futures
import json
import time
from collections.abc import Mapping

import numpy as np

from kerasperf.callbacks.checkpoint.files import CheckpointFiles, Manifest
from kerasperf.runtime import background
from kerasperf.runtime.cores import usable_cores
from kerasperf.runtime.errors import StorageError
from kerasperf.runtime.notices import notice

SLOW_SECONDS = 5.0
_MOST_THREADS = 4  # one core cannot use all of the memory's bandwidth


class Writer:
    """Has one write under way at most, and so one copy. In a job, rank 0 alone uses it."""

    def __init__(self, files: CheckpointFiles, keep: int) -> None:
        self._files, self._keep = files, keep
        self._copies: dict[str, np.ndarray] = {}  # used again, since new memory is slow to touch
        self._write: concurrent.futures.Future[bool] | None = None
        self._began = 0.0
        self.stored_best: dict[str, float] = {}  # of the best checkpoint that has been written

    def start(self, manifest: Manifest, arrays: Mapping[str, np.ndarray], *, is_best: bool) -> None:
        """Returns once the arguments are copied, and so may change."""
        self.finish()
        self._copies = copies = self._copy(arrays)
        text = json.dumps(manifest)

        def write() -> bool:
            stored = json.loads(text) | ({} if is_best else {"best": self.stored_best})
            try:
                self._files.write(stored, copies, is_best=is_best, keep=self._keep)
            except (OSError, StorageError) as error:
                cause = str(getattr(error, "strerror", None) or error).rstrip(".")
                notice(
                    f"step {stored['position']['step']} is not saved in {self._files.folder}: "
                    f"{cause}. The one before it is kept."
                )
                return False
            self.stored_best = stored["best"]
            return True

        self._began, self._write = time.monotonic(), background.submit(write)

    def finish(self) -> bool:
        """Waits for the latest write, and returns whether it was stored. Raises any other error."""
        return self._write is None or self._write.result()

    def best_of(self, latest: dict[str, float]) -> dict[str, float]:
        """The score to beat: `latest`, unless its checkpoint has failed to be written."""
        return self.stored_best if self._write is not None and self._write.done() else latest

    def is_behind(self) -> bool:
        """Whether the latest write is still going on at `SLOW_SECONDS`. It waits until then."""
        if self._write is None:
            return False
        left = self._began + SLOW_SECONDS - time.monotonic()
        return not concurrent.futures.wait([self._write], max(0, left)).done

    def close(self) -> None:
        """Waits for the latest write, whatever comes of it, and frees the copy."""
        if self._write is not None:
            concurrent.futures.wait([self._write])
        self._copies = {}

    def _copy(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        def room_for(name: str, array: np.ndarray) -> np.ndarray:
            old = self._copies.pop(name, None)
            if old is not None and (old.shape, old.dtype) == (array.shape, array.dtype):
                return old
            return np.empty_like(array)

        def fill(names: list[str]) -> None:
            for name in names:
                np.copyto(copies[name], arrays[name])

        copies = {name: room_for(name, array) for name, array in arrays.items()}
        by_size = sorted(arrays, key=lambda name: -arrays[name].nbytes)
        threads = min(usable_cores(), _MOST_THREADS)
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, [by_size[first::threads] for first in range(threads)]))
        return copies
