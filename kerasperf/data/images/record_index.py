"""The place and label of every record in a split, kept on disk for the next run."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kerasperf.data.images import record_file
from kerasperf.data.images.record_file import IMAGENET, Keys
from kerasperf.runtime.files import written_whole
from kerasperf.runtime.folders import user_cache
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import status
from kerasperf.runtime.storage.url import Status

CACHE_FROM_BYTES = 2**30  # anything smaller is scanned in a moment
_FORMAT = 1
_SCAN_THREADS = 16  # they wait on the disk, which may be far away


def load_index(
    paths: Sequence[str], copies: Sequence[str] = (), keys: Keys = IMAGENET
) -> np.ndarray:
    """Returns a row of (number of the file, offset, stored label) for each record.

    Any `copies` are read in the place of `paths`.
    """
    stats = [status(path) for path in paths]
    is_small = sum(found.st_size for found in stats) < CACHE_FROM_BYTES
    if is_small or any(isinstance(found, Status) and not found.version for found in stats):
        return _scan(paths, copies, keys)
    state = [
        (path, found.st_size, found.version)
        if isinstance(found, Status)
        else (os.path.realpath(path), found.st_size, found.st_mtime_ns)
        for path, found in zip(paths, stats, strict=True)
    ]
    key = hashlib.sha256(ascii((_FORMAT, state, *keys)).encode()).hexdigest()[:32]
    cache = user_cache("tfrecords") / f"{key}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(cache, allow_pickle=False)
    notice(f"indexing {paths[0]} and the rest of its split. Later runs reuse {cache}.")
    index = _scan(paths, copies, keys)
    _store(index, cache)
    return index


def _scan(paths: Sequence[str], copies: Sequence[str], keys: Keys) -> np.ndarray:
    with ThreadPoolExecutor(_SCAN_THREADS) as pool:
        scans = pool.map(record_file.scan, copies or paths, paths, [keys] * len(paths))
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
