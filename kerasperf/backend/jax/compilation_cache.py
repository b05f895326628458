"""Has JAX keep its compiled programs on disk, so that a second run need not compile them."""

import contextlib
import os
from pathlib import Path

from kerasperf.runtime.folders import user_cache

_FOLDER, _LEAST_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
MOST_BYTES = 2 * 2**30
_CHECKED = "checked"  # an empty file, as old as the last check


def keep_compiled(is_wanted: bool) -> str | None:
    """A folder that the user has given JAX is left as it is."""
    import jax

    own, chosen = user_cache("jax"), getattr(jax.config, _FOLDER)
    if chosen not in (None, str(own)):
        return chosen
    if not (is_wanted and jax.config.jax_enable_compilation_cache and _is_private(own)):
        jax.config.update(_FOLDER, None)
        return None
    with contextlib.suppress(OSError):  # another process is at it
        _tidy(own)
    jax.config.update(_FOLDER, str(own))
    if _LEAST_SECONDS.upper() not in os.environ:  # building a model runs hundreds of small programs
        jax.config.update(_LEAST_SECONDS, 0)
    return str(own)


def _is_private(folder: Path) -> bool:
    """Whoever can write to it can have this process run their code."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return (
        status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK)
    )


def _tidy(folder: Path) -> None:
    """Drops the oldest. JAX's own limit would lock the folder, and list it for every program.

    It also drops what a kill has cut short, which JAX would warn of for ever and never replace.
    """
    mark, total = folder / _CHECKED, 0
    checked = mark.stat().st_mtime if mark.exists() else 0
    mark.touch()
    files = [(path.stat(), path) for path in folder.glob("*-cache")]
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES or (status.st_mtime >= checked and not _is_whole(path)):
            path.unlink()


def _is_whole(path: Path) -> bool:
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(path.read_bytes()))
    except Exception:  # of whichever library JAX compresses with
        return False
