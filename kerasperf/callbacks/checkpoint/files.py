"""A folder of checkpoints. Imports no backend.

A checkpoint is one zip file: `manifest.json`, and a `.npy` file for each array. Zip keeps a CRC-32
of every member.
"""

import contextlib
import dataclasses
import errno
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kerasperf.analysis import record
from kerasperf.runtime import background
from kerasperf.runtime.errors import InputError, StorageError
from kerasperf.runtime.files import check_writable, locked, remove_partials, written_whole
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.lease import leased
from kerasperf.runtime.storage.paths import Location, names_in, rename
from kerasperf.runtime.storage.url import Url
from kerasperf.runtime.version import VERSION

FORMAT = 2
LOCK = ".lock"
Manifest = dict[str, Any]
_MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)-epoch-(\d+)(-best)?\.npz")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# What zipfile, JSON and NumPy raise for bytes that have changed.
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, EOFError, LookupError, ValueError, RuntimeError)


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come.

    Attributes:
        step: The steps so far.
        epoch, batch: The epochs that have ended, and the steps of the open one.
        steps_per_epoch: None where Keras does not know it.
        stride: The fewest steps that make whole calls and whole updates.
        workers: How many batches make one step, whatever the number of processes.
    """

    step: int
    epoch: int
    batch: int
    steps_per_epoch: int | None
    stride: int
    workers: int


class CheckpointFiles:
    """Reads and writes the checkpoints in `folder`. In a job, rank 0 alone uses it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def paths(self) -> list[Location]:
        """The checkpoints, from the oldest."""
        found = [self.folder / name for name in self._names() if _NAME.fullmatch(name)]
        return sorted(found, key=_order)

    def _names(self) -> list[str]:
        try:
            return names_in(self.folder)
        except OSError as error:
            raise InputError(f"{self.folder} cannot be listed: {error.strerror}.") from error

    def newest(self, *, best: bool = False, set_aside: bool = False) -> Manifest | None:
        """The manifest, with its `file`, of the newest sound checkpoint; None in an empty folder.

        Args:
            best: Whether to look only at those that were the best so far.
            set_aside: Whether to rename newer, damaged ones, so that they are not kept as good.
        """
        background.finish()  # this process may be writing a newer one
        paths = [path for path in self.paths() if _is_best(path) or not best]
        for count, path in enumerate(reversed(paths)):
            if (manifest := _read_if_sound(path)) is None:
                continue
            for damaged in paths[len(paths) - count :]:
                notice(f"{damaged} is damaged. Using the last good checkpoint, {path.name}.")
                if set_aside:
                    rename(damaged, damaged.name.replace(".npz", ".damaged"))
            return {**manifest, "file": path.name}
        if paths:
            raise InputError(
                f"{paths[-1]} is damaged, and there is no good checkpoint before it. To start "
                f"anew, delete {self.folder}."
            )
        return None

    def sound(self, name: str) -> Manifest:
        """The manifest, with its `file`, of the checkpoint of this name."""
        if (manifest := _read_if_sound(self.folder / name)) is None:
            raise InputError(f"{self.folder / name} is damaged. Choose another checkpoint.")
        return {**manifest, "file": name}

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        """The arrays of a checkpoint that has been found sound."""
        try:
            with (
                local_copy(self.folder / name) as file,
                np.load(file, allow_pickle=False) as archive,
            ):
                return {key: archive[key] for key in archive.files if key != _MANIFEST}
        except StorageError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{self.folder / name} cannot be read: {error}") from error

    def write(
        self, manifest: Manifest, arrays: Mapping[str, np.ndarray], *, is_best: bool, keep: int
    ) -> None:
        """Adds a checkpoint, then deletes all but those of the last `keep` steps and the best."""
        name = "step-{step:08d}-epoch-{epoch:04d}".format(**manifest["position"])
        path = self.folder / f"{name}{'-best' * is_best}.npz"
        text = json.dumps({"format": FORMAT, "kerasperf": VERSION, **manifest})
        self.with_room(lambda: _write(path, text, arrays))
        with contextlib.suppress(InputError, StorageError):  # the next write will try again
            self._prune(keep)

    def with_room(self, write: Callable[[], None]) -> None:
        """Calls `write`. For as long as the disk is full, it deletes a checkpoint and calls again.

        The oldest goes first. The newest and the best never do, so a kill loses no more than ever.
        """
        while True:
            try:
                return write()
            except OSError as error:
                paths = self.paths() if error.errno in _NO_ROOM else []
                spare = [path for path in paths[:-1] if [path] != _best_of(paths)]
                if not spare:
                    raise
            spare[0].unlink()
            notice(
                f"the disk is full, so old checkpoints in {self.folder} make room for new files."
            )

    def _prune(self, keep: int) -> None:
        paths = self.paths()
        last_of_each_step = list({step_of(path): path for path in paths}.values())
        kept = [*last_of_each_step[-keep:], *_best_of(paths)]
        for old in set(paths) - set(kept):
            with contextlib.suppress(OSError):
                old.unlink()


@contextlib.contextmanager
def claimed(folder: Location) -> Iterator[None]:
    """Creates `folder`, makes sure that it can be written, and keeps other jobs out of it."""
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(folder, Url):
                stack.enter_context(leased(folder))
            else:
                check_writable(folder)
                stack.enter_context(locked(folder / LOCK, wait=False))
        except BlockingIOError:
            raise InputError(f"{folder} is in use by another job. Give each its own.") from None
        except OSError as error:
            raise InputError(f"{folder}: cannot write there: {error.strerror}.") from error
        if isinstance(folder, Path) and remove_partials(folder):
            notice(f"a write to {folder} was cut short. What was stored before it is whole.")
        yield


def require_same_run(folder: Location, stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuses to go on from checkpoints that were made with other settings."""
    if difference := changes(stored, now):
        raise InputError(
            f"{folder} holds the checkpoints of another run: {difference}. Go back to those "
            "settings, or give another folder."
        )


def changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Words the differences, or is empty. A setting that one side lacks is of another release."""
    now = json.loads(json.dumps(now))
    return "; ".join(
        f"{name} was {_shown(value)} and is {_shown(now[name])}"
        for name, value in stored.items()
        if now.get(name, value) != value
    )


def step_of(path: Location) -> int:
    """The steps before the checkpoint at `path`."""
    return _order(path)[0]


def _write(path: Location, manifest: str, arrays: Mapping[str, np.ndarray]) -> None:
    with written_whole(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr(_MANIFEST, manifest, zipfile.ZIP_DEFLATED)
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)


def _order(path: Location) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", path.name)))


def _is_best(path: Location) -> bool:
    return path.name.endswith("-best.npz")


def _best_of(paths: list[Location]) -> list[Location]:
    """The best of them, if there is one: the last that was the best so far."""
    return list(filter(_is_best, paths))[-1:]


def _read_if_sound(path: Location) -> Manifest | None:
    try:
        with local_copy(path) as file, zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            record.check_format(path, manifest, FORMAT)
            # A checksum covers a member's content. Only the manifest shows that none is lost.
            members = {_MANIFEST, *(f"{key}.npy" for key in manifest["arrays"])}
            return (
                manifest if set(archive.namelist()) == members and not archive.testzip() else None
            )
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (InputError, StorageError):
        raise
    except _DAMAGE:
        return None
