"""Lists the files below a user's folder, and finds those that a list names."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Listed, checked, is_url
from kerasperf.runtime.storage.url import Url

_SYSTEM_NAMES = {
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__"),
    *("@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"),
}


class _InStore(NamedTuple):
    """As much of `os.DirEntry` as is used."""

    name: str
    path: Listed

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.path.status.st_mode)


Entry = os.DirEntry[str] | _InStore


def visible_entries(folder: str) -> list[Entry]:
    """What `folder` holds, sorted by name, less hidden and system files."""
    try:
        kept = [
            e for e in _entries(folder) if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES
        ]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def _entries(folder: str) -> Iterator[Entry]:
    if is_url(folder):
        for name, status in Url(folder).listing().items():
            path = Listed(f"{folder}/{name}")
            path.status = status
            yield _InStore(name, path)
    else:
        with os.scandir(folder) as entries:
            yield from entries


def is_folder(entry: Entry) -> bool:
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


def located(folder: str, name: str) -> str:
    """The path of a file that a list in `folder` names, perhaps with backslashes."""
    name = name.strip()
    if is_url(name):
        return checked(name)
    if is_url(folder) and not name.startswith(("/", "~/")):  # a store knows no `..`
        scheme, _, path = os.path.join(folder, name.replace("\\", "/")).partition("://")
        return f"{scheme}://{os.path.normpath(path)}"
    path = os.path.join(folder, os.path.expanduser(name) if name.startswith("~/") else name)
    if "\\" in name and not os.path.exists(path):
        return os.path.join(folder, name.replace("\\", "/"))
    return path
