"""Keeps a second job out of a folder in a store that has no locks.

The holder keeps rewriting a small object, its claim. A newcomer watches any claim that it finds,
and is refused if that changes. Otherwise it writes its own, numbered one higher, and then lists the
folder: of two that do so together, at least one sees the other. This needs no clock and no
conditional write, only a listing that shows what has been written.

A holder that was cut off may find a higher number on its return, so it looks before each write.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from kerasperf.runtime.errors import InputError, StorageError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.url import Url, guards

BEAT_SECONDS = 3.0
LOOK_SECONDS = 1.0
# Looks are counted, not seconds, so that no claim lapses while the store is away.
LOOKS = 30
_CLAIM = re.compile(r"\.lock-(\d+)-\w+")
_silent: set[str] = set()  # processes whose claim has lapsed, and whose others need no watching


@contextlib.contextmanager
def leased(folder: Url) -> Iterator[None]:
    """Holds `folder`. Once another job has taken it over, each write below it raises `InputError`.

    Raises:
        BlockingIOError: Another job holds it.
    """
    if folder in guards:
        raise BlockingIOError
    claim, ended = _acquire(folder), threading.Event()

    def beat() -> None:
        for count in itertools.count(1):
            if ended.wait(BEAT_SECONDS):
                return
            with contextlib.suppress(InputError, OSError, StorageError):  # a real write will tell
                claim.write_bytes(_content(count), patient=False)

    beating = threading.Thread(target=beat, name="kerasperf-lease", daemon=True)
    guards[folder] = functools.partial(_check, claim)
    beating.start()
    try:
        yield
    finally:
        ended.set()
        beating.join()
        del guards[folder]
        with contextlib.suppress(InputError, OSError, StorageError):  # it will lapse
            claim.unlink(patient=False)


def _acquire(folder: Url) -> Url:
    while True:
        found = _claims(folder)
        for name in found:
            _outwait(folder / name)
        claim = folder / f".lock-{max(found.values(), default=0) + 1}-{uuid.uuid4().hex[:12]}"
        claim.write_bytes(_content(0))
        if _claims(folder).keys() <= {*found, claim.name}:
            for name in found:
                (folder / name).unlink()
            return claim
        claim.unlink()
        time.sleep(random.SystemRandom().uniform(0, LOOK_SECONDS))  # the run's seed is not drawn on


def _outwait(claim: Url) -> None:
    """Returns once the claim is gone or has lapsed."""
    with contextlib.suppress(FileNotFoundError):
        first = claim.read_bytes()
        holder = _holder(first)
        if holder.get("process") in _silent or _has_ended(holder):
            return
        notice(
            f"{claim.parent} was claimed by another job. Waiting up to {LOOKS * LOOK_SECONDS:g} s "
            "to see whether that still runs."
        )
        for _ in range(LOOKS):
            time.sleep(LOOK_SECONDS)
            if claim.read_bytes() != first:
                raise BlockingIOError
        _silent.update(filter(None, [holder.get("process")]))


def _check(claim: Url) -> None:
    found = _claims(claim.parent, patient=False)
    if found.get(claim.name) != max(found.values(), default=0):
        raise InputError(
            f"{claim.parent} was taken over by another job, or emptied, while this one could not "
            "reach it. This one writes nothing more there."
        )


def _claims(folder: Url, *, patient: bool = True) -> dict[str, int]:
    """Each one's number, by its name."""
    try:
        names = folder.listing(patient=patient)
    except FileNotFoundError:
        return {}
    return {name: int(found[1]) for name in names if (found := _CLAIM.fullmatch(name))}


def _content(beat: int) -> bytes:
    pid = os.getpid()
    holder = {"machine": _machine(), "pid": pid, "process": _process(pid), "beat": beat}
    return json.dumps(holder).encode()


def _holder(content: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        found = json.loads(content)
        return {**found, "pid": abs(int(found["pid"])), "process": str(found["process"])}
    return {}


def _has_ended(holder: dict[str, Any]) -> bool:
    """Can be known only of a process of this machine."""
    if not _machine() or holder.get("machine") != _machine():
        return False
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@functools.cache
def _process(pid: int) -> str:
    return uuid.uuid4().hex


@functools.cache
def _machine() -> str:
    """Is the same for processes that see each other's ids, and empty where that cannot be told."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
