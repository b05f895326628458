"""Lists the files below a user's folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kerasperf.runtime.errors import InputError

_SYSTEM_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__"),
    *("@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"),
}


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """What `folder` holds, sorted by name, less hidden and system files."""
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # such as a link to itself
        return False


def files_below(folder: str, above: Sequence[Path] = ()) -> Iterator[str]:
    """Walks `folder`, following links, but not one that leads back up the way it came."""
    real = Path(folder).resolve()
    if any(earlier.is_relative_to(real) for earlier in above):
        return
    for entry in visible_entries(folder):
        if is_folder(entry):
            yield from files_below(entry.path, [*above, real])
        else:
            yield entry.path
