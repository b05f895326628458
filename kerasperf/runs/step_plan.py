"""The steps that a run has before it, from its start or from its checkpoint."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf.analysis import record
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.callbacks.checkpoint.callback import Checkpoint
from kerasperf.callbacks.checkpoint.files import CheckpointFiles, Position, require_same_run
from kerasperf.callbacks.checkpoint.workers import position_in, workers_to_keep
from kerasperf.distribute import job
from kerasperf.distribute.agreement import from_first
from kerasperf.runs import evaluations, results
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import location
from kerasperf.tasks.task import Task, TrainingData


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """A run's data, and how much of it is to be trained on.

    Attributes:
        data: It begins at batch `first`.
        steps, per_epoch: The steps of the whole run and of an epoch.
        first, end: The batches, counted over all epochs, at which `fit` begins and ends.
        resumed: The position of the checkpoint, if there is one.
    """

    data: TrainingData
    steps: int
    per_epoch: int
    first: int
    end: int
    resumed: Position | None = None

    @property
    def steps_taken(self) -> int:
        return self.resumed.step if self.resumed else 0


def from_start(task: Task[RunConfig]) -> StepPlan:
    data = task.training_data()
    steps, per_epoch = _plan_steps(task.config, data.steps_per_epoch)
    return StepPlan(data, steps, per_epoch, 0, steps)


def from_checkpoint(task: Task[RunConfig]) -> StepPlan:
    """The rest of the run in the results folder, or all of it if that has no checkpoint.

    The task's config gets back the recipe that the run began with, and the job its workers.
    """
    files = CheckpointFiles(location(str(task.config.results_dir), record.CHECKPOINTS))
    if (stored := from_first(files.newest)) is None:
        return from_start(task)
    task.config = config = results.as_begun(task.config, stored["settings"])
    require_same_run(files.folder, stored["settings"], results.deciding_settings(vars(config), {}))
    job.set_virtual(workers_to_keep(stored) or job.virtual())
    now = position_in(stored, stored["position"]["workers"], None)
    first = now.epoch * (now.steps_per_epoch or 0) + now.batch
    data = task.training_data(first)
    require_same_run(files.folder, stored["settings"], results.deciding_settings({}, data.identity))
    steps, per_epoch = _plan_steps(config, data.steps_per_epoch)
    end = steps
    if config.steps is not None:
        end = max(first, _round_up(first + steps - now.step, now.stride))
    return StepPlan(data, steps, per_epoch, first, end, now)


def callbacks_for(
    task: Task[RunConfig], plan: StepPlan, *, saves: bool, under: evaluations.Summary | None = None
) -> list[Any]:
    """What ends the run at its last step and, if it `saves`, what lets it be resumed.

    `under` are the conditions of the evaluations that pick the best checkpoint.
    """
    config, (metric, mode) = task.config, task.quality
    callbacks = [_StopAfter(plan.end - plan.first)]
    if not saves:
        return callbacks
    checkpoint = Checkpoint(
        location(str(config.results_dir), record.CHECKPOINTS),
        config.checkpoint_every,
        keep=config.keep_checkpoints,
        monitor=f"val_{metric}",
        mode=mode,
        monitored_on=evaluations.basis(under) if under else None,
        settings=results.deciding_settings(vars(config), plan.data.identity),
        replay_data=False,
    )
    return [*callbacks, checkpoint]


def _plan_steps(config: RunConfig, steps_per_epoch: int | None) -> tuple[int, int]:
    """The steps of the run and of an epoch, in whole calls and whole updates."""
    if config.steps is None and steps_per_epoch is None:
        raise InputError("Synthetic data has no epochs. Give --steps.")
    whole = math.lcm(config.steps_per_execution, config.accumulation_steps)
    per_epoch = _round_up(steps_per_epoch or config.steps or 1, whole)
    steps = _round_up(config.steps or per_epoch * (config.epochs or 1), whole)
    if config.steps not in (None, steps):
        notice(f"running {steps} steps, so that the last update and the last call are whole.")
    return steps, per_epoch


def _round_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


class _StopAfter(keras.callbacks.Callback):
    """Ends the run within its last epoch."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._left = steps

    def on_train_begin(self, logs: Any = None) -> None:
        self._trained = self.model  # on JAX, `self.model` copies all state
        Adapter.of(self._trained).add_hook(self, self._after_call)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._stop_if_done()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """The hook cannot count: it also sees the call that a resume makes and then undoes."""
        self._left -= self._trained.steps_per_execution

    def on_train_end(self, logs: Any = None) -> None:
        Adapter.of(self._trained).remove_hook(self)

    def _after_call(
        self, run: Callable[[Iterator[Batch]], Logs], iterator: Iterator[Batch]
    ) -> Logs:
        """A hook, since Keras waits for each step whose end a callback looks at."""
        logs = run(iterator)
        self._stop_if_done()
        return logs

    def _stop_if_done(self) -> None:
        if self._left <= 0:
            self._trained.stop_training = True
