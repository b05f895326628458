"""Keeps count of the examples that cannot be read, and decides when they are too many."""

import dataclasses
import threading
from collections.abc import Collection

from kerasperf.data.tolerance import MAX_BROKEN_SHARE, most_broken
from kerasperf.runtime.errors import InputError, StorageError
from kerasperf.runtime.notices import notice


class BrokenImage(Exception):
    """One example cannot be used. The message is the cause, without the example's name."""


@dataclasses.dataclass(frozen=True)
class Tally:
    """What a process knows so far of a split's examples.

    Attributes:
        used: How many are not known to be broken.
        skipped: The names of the broken ones, sorted.
    """

    used: int
    skipped: list[str]


class BrokenLog:
    """The broken examples of one split. tf.data's threads share it."""

    def __init__(self, where: str, examples: int) -> None:
        self._where = where
        self._examples = examples
        self._causes: dict[str, str] = {}
        self._lock = threading.Lock()
        self.stop_reason: str | None = None
        self._error: type[Exception] = InputError

    def add(self, name: str, cause: str, *, every_rank: bool = True) -> None:
        """Names and counts an example, unless it is known or the run has been stopped."""
        with self._lock:
            if name in self._causes or self.stop_reason:
                return
            self._causes[name] = cause
            notice(f"skipping {name}: {cause}.", every_rank=every_rank)
            self.check_share(self._causes)

    def check_share(self, names: Collection[str]) -> None:
        """Stops the run if `names` are too many."""
        if len(names) > most_broken(self._examples):
            self.stop(
                f"at least {len(names):,} of its {self._examples:,} images cannot be read, and "
                f"the limit is {MAX_BROKEN_SHARE:.0%}"
            )

    def stop(self, why: str) -> None:
        first = next(iter(self._causes.items()), None)
        example = f" The first was {first[0]}: {first[1]}." if first else ""
        self.stop_reason = self.stop_reason or (
            f"{self._where}: {why}.{example} Repair or remove the files named."
        )

    def fail(self, error: StorageError) -> None:
        """Stops the run for what is no example's fault."""
        self.stop_reason, self._error = str(error), StorageError

    def raise_if_stopped(self) -> None:
        if self.stop_reason:
            raise self._error(self.stop_reason) from None

    def tally(self) -> Tally:
        with self._lock:
            return Tally(self._examples - len(self._causes), sorted(self._causes))
