"""Tells when updates keep being skipped for a reason that the loss scale may not be.

Reading a count would wait for the device. So while all seems well, only a snapshot is read now and
then, some steps after it was taken. Once that gives grounds, each step is checked as it ends. All
that is read is the same on every worker, so they all conclude the same at the same step.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.steps import Logs
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.optimizers.update.state import State
from kerasperf.training.logs.spoiled import is_spoiled

# In steps. Looks grow rarer as a run goes on, and fall on steps in which the guard reads anyway.
FIRST_LOOK, _LOOK_EVERY, _RAREST = 50, 25, 200
_LAG = 4  # steps that keep the device busy while the host reads
_FALL = 16  # skips that take the usual scale below 1
# In updates: so many suspect ones in a row are grounds, and so are so many within the horizon.
_IN_A_ROW, _SCATTERED, _HORIZON = 3, 5, 200
_FIRST_REST = 8  # steps, after a diagnosis that has led to nothing


class _Counts(NamedTuple):
    skipped: int
    scale: float


class Skips:
    """Follows one `fit`. A skip is suspect if the loss was not finite, or the scale has run out.

    Args:
        micro_batches: The steps in an update.

    Attributes:
        steps: So far.
        latest: The logs of the last calls in this epoch.
    """

    def __init__(self, model: keras.Model, states: Sequence[State], micro_batches: int) -> None:
        self._model, self._micro_batches = model, micro_batches
        self._variables = [state.skipped for state in states] + [state.scale for state in states]
        self.steps = self._skipped_before = 0
        self.latest: collections.deque[Logs] = collections.deque(maxlen=FIRST_LOOK)
        self._unseen = 0  # calls since the counts were taken
        self._counts: _Counts | None = None
        self._snapshot: tuple[list[Tensor], int] | None = None  # and `_unseen` as of then
        self._look_at = FIRST_LOOK
        self._suspects: collections.deque[int] = collections.deque(maxlen=_SCATTERED)
        self._alert_until = self._rest_until = 0
        self._rest = _FIRST_REST

    @property
    def is_alert(self) -> bool:
        """Whether the batches are to be kept, as a failure is likely."""
        return self.steps < self._alert_until

    @property
    def calm_until(self) -> int:
        """Before this step, `passed` only counts."""
        return self._look_at - _LAG - 1

    @property
    def is_resting(self) -> bool:
        return self.steps < self._rest_until

    @property
    def has_grounds(self) -> bool:
        """Whether a diagnosis is due."""
        is_run = self._recent(_IN_A_ROW) >= _IN_A_ROW
        return not self.is_resting and (is_run or self._recent(_HORIZON) >= _SCATTERED)

    @property
    def applied(self) -> int:
        """At least so many updates have been, as of the last look."""
        skipped = 0 if self._counts is None else self._counts.skipped - self._skipped_before
        steps = self.steps - self._unseen * self._model.steps_per_execution
        return steps // self._micro_batches - skipped

    def passed(self, steps: int, logs: Logs) -> bool:
        """Is called after a call that is not checked. Returns whether it has taken a look."""
        self.steps += steps
        self._unseen += 1
        self.latest.append(logs)
        if self.steps < self._look_at - _LAG:
            return False
        if self._snapshot is None:
            self._snapshot = list(map(backend.tensors.snapshot, self._read())), self._unseen
        elif self.steps >= self._look_at:
            self._look(*self._snapshot)
        return self._snapshot is None

    def catch_up(self) -> None:
        """Reads the present counts. It is called before a checked call, and after an epoch."""
        if self._unseen or self._counts is None:
            self._look(self._read(), self._unseen)

    def checked(self, steps: int, logs: Logs) -> bool:
        """Is called after a checked call. Returns whether that was suspect."""
        assert self._counts is not None
        self.steps += steps
        self.latest.append(logs)
        before, self._counts = self._counts, _counts_in(self._read())
        skipped, scale = self._counts.skipped - before.skipped, self._counts.scale
        if is_spoiled(logs, self._model) or (skipped and not 1 <= scale < before.scale):
            self._suspect(max(skipped, 1))
            self.be_alert(_IN_A_ROW)
            return True
        if skipped:  # the scale has so many more to find its level
            self._look_at = min(self._look_at, self.steps + _FALL * self._micro_batches + _LAG)
        return False

    def be_alert(self, updates: int) -> None:
        calls = max(updates * self._micro_batches, self._model.steps_per_execution + 1)
        self._alert_until = max(self._alert_until, self.steps + calls)

    def rest(self) -> None:
        """After a diagnosis that has led to nothing. Each rest is longer than the last."""
        self._rest_until, self._rest = self.steps + self._rest, 4 * self._rest

    def forget(self) -> None:
        """After a repair, which may also have changed the counts."""
        self._suspects.clear()
        self._counts, self._alert_until, self._rest_until = None, 0, 0
        self.be_alert(_IN_A_ROW)

    def _read(self) -> list[Tensor]:
        return Adapter.of(self._model).read(self._variables)

    def _look(self, values: list[Tensor], calls: int) -> None:
        """At the counts from after the first so many of the unseen calls."""
        before, self._counts = self._counts, _counts_in(values)
        logs = list(self.latest)[-self._unseen :][:calls] if self._unseen else []
        self._snapshot, self._unseen = None, self._unseen - calls
        while self._look_at <= self.steps:
            self._look_at += min(_LOOK_EVERY * (1 + self._look_at // 100), _RAREST)
        if not self.steps:
            self._skipped_before = self._counts.skipped
        if before is not None and (skipped := self._counts.skipped - before.skipped) > 0:
            is_falling = 1 < self._counts.scale < before.scale
            spoiled = (is_spoiled(one, self._model) for one in logs)
            self._suspect(sum(spoiled) if is_falling else skipped)

    def _suspect(self, count: int) -> None:
        """They are taken to be as recent as they can be."""
        ages = reversed(range(min(count, _SCATTERED)))
        self._suspects.extend(self.steps - age * self._micro_batches for age in ages)
        if count and self._recent(_HORIZON) > 1:
            self.be_alert(_HORIZON)

    def _recent(self, updates: int) -> int:
        return sum(self.steps - step < updates * self._micro_batches for step in self._suspects)


def _counts_in(values: Sequence[Tensor]) -> _Counts:
    half = len(values) // 2
    return _Counts(sum(map(int, values[:half])), min(map(float, values[half:]), default=1.0))
