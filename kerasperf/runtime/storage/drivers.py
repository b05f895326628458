"""Calls fsspec's drivers: finds them, waits out an outage, and words their errors."""

import errno
import math
import os
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kerasperf.runtime.credentials import scrubbed
from kerasperf.runtime.errors import InputError, StorageError
from kerasperf.runtime.notices import notice

T = TypeVar("T")

TIMEOUT = "KERASPERF_STORAGE_TIMEOUT"
_DEFAULT_SECONDS = 300.0  # less than a job waits for one of its ranks
_LONGEST_PAUSE_SECONDS = 2.0
_HICCUP_SECONDS = 0.5  # a shorter one is not worth a notice
_PACKAGES = {"http": "aiohttp requests", "https": "aiohttp requests"}
_PACKAGES |= {"sftp": "paramiko", "ssh": "paramiko", "hdfs": "pyarrow", "smb": "smbprotocol"}
_ISOLATED = " This process has no network; if it is a worker of a local job, give --noisolate."
_ANSWERS = (
    *(FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError),
    *(NotImplementedError, ValueError, TypeError, ImportError),
)
_FINAL_CODES = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
# The drivers share no base class for these.
_FINAL_NAMES = ("Credential", "Authentication", "Validation", "ProfileNotFound", "Cert")


class Refusal(OSError, InputError):
    """The store has answered no. It may be handled as a disk's error, or shown as it is."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}."


def driver_for(url: str) -> Any:
    """The class of the file system. Raises `InputError` with the command that installs it."""
    import fsspec
    from fsspec.registry import known_implementations

    scheme = url.partition("://")[0]
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError:
        module = known_implementations[scheme]["class"].partition(".")[0]
        package = _PACKAGES.get(scheme, f'"fsspec[{scheme}]"' if module == "fsspec" else module)
        raise InputError(
            f"{url}: {scheme}:// needs a driver. Install it with: pip install {package}"
        ) from None
    except ValueError:
        raise InputError(
            f"{url}: fsspec knows no {scheme}://. Common schemes are s3://, gs:// and az://."
        ) from None


def call(url: str, request: Callable[[Any, str], T], *, patient: bool = True) -> T:
    """Returns `request(file system, path)`, which must be safe to repeat.

    Raises:
        FileNotFoundError: The store says that there is no such thing.
        Refusal: It says no for another reason.
        StorageError: It has not answered for `TIMEOUT` seconds, or once if not `patient`.
    """
    import fsspec

    # Listings must not be cached, since other jobs write too. Only these drivers take the option.
    options = {"use_listings_cache": False} if driver_for(url).async_impl else {}
    began, pause, patience = time.monotonic(), 0.1, _patience()
    while True:
        system = None
        try:
            system, path = fsspec.url_to_fs(url, **options)
            system.invalidate_cache()
            if type(system).__name__ == "S3FileSystem":
                system.retries = 1  # or it would nest two rounds of its own within each of ours
            return request(system, path)
        except InputError:
            raise
        except Exception as error:
            cause = _cause_of(error, getattr(system, "storage_options", {}))
            is_final, is_missing = _is_an_answer(error), isinstance(error, FileNotFoundError)
        # Outside the handler, so that the driver's own error is in no traceback.
        if is_final and is_missing:
            raise FileNotFoundError(errno.ENOENT, cause, url)
        if is_final:
            raise Refusal(errno.EACCES, cause, url)
        if not patient:
            raise StorageError(cause)
        if time.monotonic() - began >= patience:
            raise StorageError(
                f"{url} could not be reached for {patience:g} s: {cause}. Run the same command "
                f"again when it is back. {TIMEOUT} sets how long to wait."
            )
        if time.monotonic() - began >= _HICCUP_SECONDS:
            store = "/".join(url.split("/")[:3])
            hint = _ISOLATED if len(socket.if_nameindex()) == 1 else ""
            notice(
                f"{store} does not answer. Trying for up to {patience:g} s.{hint}", every_rank=True
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _patience() -> float:
    text = os.environ.get(TIMEOUT) or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise InputError(f"{TIMEOUT} must be a number of seconds. Received: {text!r}.")
    return seconds


def _is_an_answer(error: BaseException) -> bool:
    """Whether asking again would change nothing."""
    # fsspec's HTTP driver calls a file missing whatever kept it away.
    if isinstance(error, FileNotFoundError) and "aiohttp" in type(error.__cause__).__module__:
        return _is_an_answer(error.__cause__ or ValueError())
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return (
        isinstance(error, _ANSWERS)
        or getattr(error, "errno", None) in _FINAL_CODES
        or any(word in type(error).__name__ for word in _FINAL_NAMES)
        or (isinstance(status, int) and 400 <= status < 500 and status not in (408, 429))
    )


def _cause_of(error: Exception, settings: dict[str, Any]) -> str:
    text = str(getattr(error, "strerror", None) or error)
    if isinstance(error, FileNotFoundError):
        text = text if " bucket " in text else os.strerror(errno.ENOENT)
    elif isinstance(error, NotImplementedError):
        text = "its driver cannot do that; it may be for reading only"
    first_line = scrubbed(text, settings).strip().partition("\n")[0]
    return first_line[:300].rstrip(". ") or type(error).__name__
