"""The place and label of every record in a split, kept on disk for the next run."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kerasperf.data.images import record_file
from kerasperf.runtime.files import written_whole
from kerasperf.runtime.folders import user_cache
from kerasperf.runtime.notices import notice

CACHE_FROM_BYTES = 2**30  # anything smaller is scanned in a moment
_FORMAT = 1
_SCAN_THREADS = 16  # they wait on the disk, which may be far away


def load_index(paths: Sequence[str]) -> np.ndarray:
    """Returns a row of (number of the file, offset, stored label) for each record."""
    stats = [os.stat(path) for path in paths]
    if sum(status.st_size for status in stats) < CACHE_FROM_BYTES:
        return _scan(paths)
    state = [
        (os.path.realpath(path), status.st_size, status.st_mtime_ns)
        for path, status in zip(paths, stats, strict=True)
    ]
    key = hashlib.sha256(ascii((_FORMAT, state)).encode()).hexdigest()[:32]
    cache = user_cache("tfrecords") / f"{key}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(cache, allow_pickle=False)
    notice(f"indexing {paths[0]} and the rest of its split. Later runs reuse {cache}.")
    index = _scan(paths)
    _store(index, cache)
    return index


def _scan(paths: Sequence[str]) -> np.ndarray:
    with ThreadPoolExecutor(_SCAN_THREADS) as pool:
        scans = pool.map(record_file.scan, paths)
        return np.concatenate([np.insert(rows, 0, n, axis=1) for n, rows in enumerate(scans)])


def _store(index: np.ndarray, cache: Path) -> None:
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(cache) as partial:
            np.save(partial, index)
    except OSError as error:
        notice(
            f"the index cannot be kept in {cache.parent} ({error.strerror}), so the next run will "
            "build it again. XDG_CACHE_HOME chooses another place."
        )
