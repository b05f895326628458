"""Tells a URL from a local name, and does for both what `os.path` does for the second."""

import io
import os
import re
import stat
from pathlib import Path
from typing import Any, TypeAlias

from kerasperf.runtime.credentials import without_logins
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage import drivers
from kerasperf.runtime.storage.url import Status, Url

Location: TypeAlias = Path | Url
PathLike: TypeAlias = str | os.PathLike[str] | Url

_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9_+.-]+://")
_CHAIN = re.compile(r"\w+::|.*::\w+://")
# What `pathlib` leaves of a URL.
_FOLDED = re.compile(
    r"(?:^|(?<=/))(s3a?|gs|gcs|az|abfss?|adl|oci|oss|dbfs|lakefs|(?:web)?hdfs|hf|https?|s?ftp|ssh"
    r"|smb|webdav|file|memory):/(?!/)",
    re.IGNORECASE,
)
_LOCAL = re.compile(r"(?:file|local)://(?:localhost(?=/))?", re.IGNORECASE)


def is_url(path: object) -> bool:
    return isinstance(path, Url) or (isinstance(path, str) and bool(_URL.match(path)))


def checked(path: PathLike) -> str:
    """What a user gave, as a local name with `~` expanded, or as a URL that can be opened."""
    if getattr(path, "storage_options", None):  # universal-pathlib's
        raise InputError("Give a URL as text, and its options in fsspec's configuration.")
    is_named = hasattr(path, "protocol") or is_url(str(path).lstrip())
    text = str(path).lstrip() if isinstance(path, Url) or is_named else os.fsdecode(path)
    folded = None if is_url(text) else _FOLDED.search(text)
    # Below a folder, as `absolute` puts it, it may be one that exists.
    if folded and not (folded.start() and os.path.isdir(text[: folded.end()])):
        meant = without_logins(text[folded.start() :].replace(":/", "://", 1))
        raise InputError(
            f"{folded[0]}... is a URL that has lost a slash, as it does in a `pathlib.Path`. "
            f"Give it as text: {meant}"
        )
    if local := _LOCAL.match(text):
        text = text[local.end() :]
    if not is_url(text):
        return os.path.expanduser(text)
    unbroken = re.sub(r"\s", "%20", text)  # in a message, a space ends a URL
    if (shown := without_logins(unbroken)) != unbroken:
        raise InputError(
            f"{shown}: a URL may have no password and no query string, since it is printed and "
            "stored. Give credentials in the driver's variables, such as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or in fsspec's configuration."
        )
    if _CHAIN.match(text):
        raise InputError(f"{text}: URLs cannot be chained with `::`. Give the store's own URL.")
    scheme, _, rest = text.partition("://")
    if not rest.strip("/"):
        raise InputError(f"{text} names no bucket or host.")
    text = f"{scheme.lower()}://{rest.rstrip('/')}"
    drivers.driver_for(text)
    return text


def location(path: PathLike, *names: str) -> Location:
    """What a user gave, and any names below it, as a `Path` or a `Url`."""
    if isinstance(path, Url):
        return Url(os.path.join(path.text, *names))
    text = checked(path)
    return Url(os.path.join(text, *names)) if is_url(text) else Path(text, *names)


def absolute(path: PathLike) -> str:
    """What a user gave, as it reads from any working folder."""
    return text if is_url(text := checked(path)) else os.path.abspath(text)


def exists(path: PathLike) -> bool:
    return url.exists() if (url := _url(path)) else os.path.exists(str(path))


def is_dir(path: PathLike) -> bool:
    return url.is_dir() if (url := _url(path)) else os.path.isdir(str(path))


def is_file(path: PathLike) -> bool:
    if isinstance(path, Listed):
        return stat.S_ISREG(path.status.st_mode)
    return url.is_file() if (url := _url(path)) else os.path.isfile(str(path))


def status(path: PathLike) -> os.stat_result | Status:
    if isinstance(path, Listed):
        return path.status
    return url.stat() if (url := _url(path)) else os.stat(str(path))


def open_bytes(path: PathLike, **options: Any) -> io.BufferedReader:
    """`options` are those of `Url.open`."""
    return url.open(**options) if (url := _url(path)) else open(str(path), "rb")


def names_in(folder: Location) -> list[str]:
    """Those in a folder, or none if there is no folder."""
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def rename(file: Location, name: str) -> None:
    """Gives a file another name in its folder, in the place of any that has it."""
    if isinstance(file, Url):
        file.move_to(file.parent / name)
    else:
        file.replace(file.parent / name)


class Listed(str):
    """A URL that came with its status, which spares a request for each file of a folder."""

    status: Status


def _url(path: PathLike) -> Url | None:
    return Url(str(path)) if is_url(path) else None
