"""Where kerasperf keeps what it can make again."""

import os
from pathlib import Path


def user_cache(name: str) -> Path:
    """The folder for one kind of cached file, under `XDG_CACHE_HOME` or `~/.cache`."""
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kerasperf", name
    )
