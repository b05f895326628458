"""Stops training that cannot succeed: gradients that stay non-finite, or workers that drift."""

from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.steps import Logs
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.distribute.replicas import name_of, require_same_checksums
from kerasperf.optimizers.update.loss_scale import LossScale
from kerasperf.optimizers.update.state import State
from kerasperf.runtime.errors import NonFiniteGradientsError

FIRST_CHECKSUM, CHECKSUM_STEPS = 10, 200
_TABLE_VALUES = 2**22  # a checksum reads all of a table, so each so many make it rarer
_CHECKSUM_LAG = 2  # steps that keep the device busy while the host reads an older result
_ADVICE = (
    "Those updates were skipped, so the weights are those of the last good one. Look for NaN or "
    "infinity in the data and the loss, or lower the learning rate. If you have set loss_scale or "
    "min_loss_scale, it may be too high."
)
Reader = Callable[[Sequence[Variable]], list[Tensor]]


class Guard:
    """Checks between steps, in Python, where an error can be raised even under XLA.

    Reading a variable would wait for the device. So the guard takes a snapshot, and reads it some
    steps later. Only when that leaves the limit within reach does it read the present count.
    """

    def __init__(self, state: State, scaler: LossScale, in_rows: Callable[[], int]) -> None:
        """`in_rows` gives the size of the tables that are updated by rows, on all workers alike."""
        self._state, self._scaler, self._in_rows = state, scaler, in_rows
        self._most_skips = 0  # in a row, that there can have been by now
        self._skips: Tensor | None = None
        self._since_snapshot = 0
        self._until_checksum = FIRST_CHECKSUM
        self._checksums: Tensor | None = None

    def start(self) -> None:
        """Reads the count of skips, which may have been loaded."""
        self._most_skips, self._skips = int(self._state.skipped_in_a_row), None

    def check(
        self,
        steps: int,
        weights: Callable[[], Sequence[Variable]],
        read: Reader,
        sync: Callable[[], None],
        logs: Logs | None = None,
    ) -> None:
        """Is called after `steps` more steps.

        Args:
            weights: Gives those that must be the same on all workers.
            read: Gives the values of variables.
            sync: Makes the variables themselves current.
            logs: Those of the last step, if it is a model's.
        """
        if self._has_reached_limit(steps, read) and not self._may_be_the_scale(read, logs):
            sync()
            self._scaler.recover(self._state)
            self._most_skips, skipped = 0, int(self._state.skipped_in_a_row)
            self._state.skipped_in_a_row.assign(0)
            variable = self._state.trained[int(self._state.first_not_finite)]
            raise NonFiniteGradientsError(_message(skipped, variable, self._advice()))
        if not job.has_peers() or job.size() == 1:  # outside a job, `size` reads the environment
            return
        self._until_checksum -= steps
        if self._checksums is not None and self._until_checksum <= 0:
            checksums, self._checksums = self._checksums, None
            self._until_checksum = CHECKSUM_STEPS * (1 + self._in_rows() // _TABLE_VALUES)
            require_same_checksums(weights(), checksums)
        elif self._checksums is None and self._until_checksum <= _CHECKSUM_LAG:
            self._checksums = backend.tensors.checksums(read(weights()))

    def require_in_trace(self) -> None:
        """For a traced loop of the user's own, in which no Python runs between the steps."""
        state = self._state
        backend.tensors.require(
            ops.less(state.skipped_in_a_row, self._limit),
            [_message(self._limit, variable, _ADVICE) for variable in state.trained],
            backend.tensors.value_of(state.first_not_finite),
        )

    @property
    def _limit(self) -> int:
        return self._scaler.skip_limit

    def _has_reached_limit(self, steps: int, read: Reader) -> bool:
        self._most_skips += steps
        self._since_snapshot += steps
        if self._most_skips >= self._limit and self._skips is not None:
            self._most_skips, self._skips = int(self._skips) + self._since_snapshot, None
        if self._most_skips >= self._limit:
            self._most_skips = int(read([self._state.skipped_in_a_row])[0])
            return self._most_skips >= self._limit
        if self._skips is None and 2 * self._most_skips >= self._limit:
            self._skips = backend.tensors.snapshot(read([self._state.skipped_in_a_row])[0])
            self._since_snapshot = 0
        return False

    def _may_be_the_scale(self, read: Reader, logs: Logs | None) -> bool:
        """Whether a lower scale may yet end the skips. None mends a loss that is not finite."""
        losses = keras.tree.flatten([v for name, v in (logs or {}).items() if "loss" in name])
        is_finite = bool(losses) and all(np.isfinite(loss).all() for loss in losses)
        return is_finite and self._scaler.can_fall(float(read([self._state.scale])[0]))

    def _advice(self) -> str:
        for variable in self._state.trained:
            if not ops.all(ops.isfinite(variable)):
                return (
                    f"The weight `{name_of(variable)}` is not finite itself. It was loaded so, or "
                    "the optimizer made it so, as a huge learning rate or an epsilon of 0 can."
                )
        return _ADVICE


def _message(skipped: int, variable: Variable, advice: str) -> str:
    return (
        f"The gradients were not finite in {skipped} updates in a row, first that of "
        f"`{name_of(variable)}`. {advice}"
    )
