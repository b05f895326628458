"""Decides which workers an elastic job starts with, each time that it has ended early.

A slot is the place of one worker: its GPU, if there are any, and its share of the cores. A fault of
the machine stays with its slot. A fault of the program shows on whichever slot runs that code.
"""

import collections
import dataclasses
import math
import time
from collections.abc import Sequence

from kerasperf.distribute.launch import gpus
from kerasperf.distribute.launch.growth import Absent
from kerasperf.distribute.launch.supervisor import Ending
from kerasperf.runtime.errors import JobError
from kerasperf.runtime.notices import notice

_SUSPECT_SECONDS = 600.0  # after a slot's worker has died, or has come back
_TRIES = 2  # in a row that save nothing, before a worker is left out or the job ends


@dataclasses.dataclass
class _Slot:
    gpu: str
    is_used: bool = True
    suspect_until: float = -math.inf
    relapses: int = -1  # 0 once it has been left out


class Roster:
    """The slots of a job that needs `least` workers. `names` are their GPUs, or empty."""

    def __init__(self, names: Sequence[str], least: int) -> None:
        is_told = gpus.lost(names) != set(names)  # or nvidia-smi is what does not work
        self._slots, self._least = [_Slot(name if is_told else "") for name in names], least
        self._starts, self._most_steps = 1, 0
        self._forget_failures()
        if lost := self._leave_out_lost_gpus():
            notice(f"starting without {', '.join(lost)}, which nvidia-smi does not list.")

    def used(self) -> list[int]:
        """The slots that get a worker, in the order of their ranks."""
        return [number for number, slot in enumerate(self._slots) if slot.is_used]

    def absent(self) -> list[Absent]:
        slots = enumerate(self._slots)
        return [Absent(n, slot.gpu, slot.relapses) for n, slot in slots if not slot.is_used]

    def goes_on(self, ending: Ending) -> bool:
        """Takes in how the job ended. Returns whether another start can be expected to help.

        Raises:
            JobError: Too few GPUs are left.
        """
        if ending.saved_steps > self._most_steps:
            self._most_steps = ending.saved_steps
            self._forget_failures()
        if ending.returning:
            for number in ending.returning:
                self._take_back(self._slots[number])
            return self._announce("the job has saved its work, to grow")
        used = self.used()
        if lost := self._leave_out_lost_gpus():
            return self._announce(f"{', '.join(lost)} no longer answer{'s' * (len(lost) == 1)}")
        if ending.rank is None:
            return False
        if ending.error:
            self._errors[ending.error].add(used[ending.rank])
            # Ranks that cannot start, and that the smallest job lacks, are cheap to try without.
            if ending.has_trained or ending.rank < self._least:
                self._lasting.add(ending.error)
            if len(self._errors[ending.error]) > 1 and ending.error in self._lasting:
                notice("two workers failed with the same error, so fewer workers would not help.")
                return False
        return self._after_death(self._slots[used[ending.rank]], f"rank {ending.rank}")

    def _after_death(self, slot: _Slot, name: str) -> bool:
        now = time.monotonic()
        is_suspect, slot.suspect_until = now < slot.suspect_until, now + _SUSPECT_SECONDS
        self._failures += 1
        if len(self.used()) <= self._least:
            self._failures_at_least += 1
            if self._failures_at_least >= _TRIES:
                notice(f"the job keeps failing with {_workers(self._least)}, its --min_workers.")
                return False
        elif is_suspect or self._failures >= _TRIES:
            self._leave_out(slot)
            return self._announce(f"{name} is left out, since the job has failed again")
        if not is_suspect:
            slot.relapses = -1
        return self._announce(f"{name} was lost")

    def _leave_out_lost_gpus(self) -> list[str]:
        lost = gpus.lost([slot.gpu for slot in self._slots])
        hit = [slot for slot in self._slots if slot.is_used and slot.gpu in lost]
        for slot in hit:
            self._leave_out(slot)
        for slot in self._slots:  # one that was given up is better than none
            if len(self.used()) < self._least and not slot.is_used and slot.gpu not in lost:
                self._take_back(slot)
        names = [f"GPU {slot.gpu}" if slot.gpu.isdecimal() else slot.gpu for slot in hit]
        if len(self.used()) < self._least:
            raise JobError(
                f"nvidia-smi no longer lists {', '.join(names)}, which leaves "
                f"{_workers(len(self.used()))}, and --min_workers is {self._least}. Run the same "
                "command again when the GPUs are back."
            )
        return names

    def _leave_out(self, slot: _Slot) -> None:
        slot.is_used, slot.relapses = False, slot.relapses + 1

    def _take_back(self, slot: _Slot) -> None:
        slot.is_used, slot.suspect_until = True, time.monotonic() + _SUSPECT_SECONDS

    def _forget_failures(self) -> None:
        self._failures = self._failures_at_least = 0
        self._errors: dict[str, set[int]] = collections.defaultdict(set)  # the slots that had each
        self._lasting: set[str] = set()  # those that a smaller job would have too

    def _announce(self, cause: str) -> bool:
        self._starts += 1
        notice(
            f"{cause}. Going on with {len(self.used())} of {_workers(len(self._slots))} "
            f"(start {self._starts})."
        )
        return True


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"
