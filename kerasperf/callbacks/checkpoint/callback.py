"""`kp.callbacks.Checkpoint`: a killed `fit` goes on as if it had never stopped."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.backend.interface.steps import Logs
from kerasperf.callbacks.checkpoint import state
from kerasperf.callbacks.checkpoint.data_order import DataOrder, before_reading, stored_order
from kerasperf.callbacks.checkpoint.files import (
    CheckpointFiles,
    Manifest,
    Position,
    claimed,
    require_same_run,
)
from kerasperf.callbacks.checkpoint.fit_loop import FitLoop, as_numbers
from kerasperf.callbacks.checkpoint.paths import KnownPaths, optimizers_of
from kerasperf.callbacks.checkpoint.ranks import Arrays, collect, layout_of
from kerasperf.callbacks.checkpoint.restore import (
    Values,
    has_open_window,
    read_arrays,
    restore,
    restore_weights,
)
from kerasperf.callbacks.checkpoint.timing import GO_ON, TIME_IS_UP, TO_GROW, Timing
from kerasperf.callbacks.checkpoint.workers import position_in
from kerasperf.callbacks.checkpoint.writer import Writer
from kerasperf.distribute import job
from kerasperf.distribute.agreement import from_first
from kerasperf.distribute.sharding import parts
from kerasperf.runtime.errors import InputError, StorageError, check_choice, check_count
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, PathLike, is_url, location

MONITORED_ON = "monitored on"  # beside the best value
# What each folder's `fit` holds. One that raised between epochs is closed by the next.
_held: dict[Location, contextlib.ExitStack] = {}


class Checkpoint(keras.callbacks.Callback):
    """Saves all that the next step depends on, and makes `fit` go on from the newest checkpoint.

    That is the weights, the optimizers, the random state, the open epoch's metrics, the place in
    the data, and the state of Keras's callbacks and of any with `get_state` and `set_state`.
    SIGTERM or Ctrl-C saves after the running step, and then exits. In a job, give every rank one;
    only rank 0 needs the folder. A step waits only for a copy of the state, which is then written
    in the background; `fit` does not end before that write does.

        model.fit(dataset, epochs=90, callbacks=[kp.callbacks.Checkpoint("checkpoints")])

    Args:
        directory: A folder or a URL for this run alone.
        every: The steps between checkpoints, or a time such as "30s", "10m" or "2h".
        keep: How many of the latest are kept, beside the best.
        monitor: The entry of an epoch's logs that picks the best checkpoint.
        mode: Whether its "min" or its "max" is best.
        monitored_on: Names the data that `monitor` is measured on. After a resume with another
            name, the best is chosen anew, since the values cannot be compared.
        settings: JSON values that the run depends on. A resume with others is refused.
        replay_data: Whether to find the place in the data by reading it again. With False, you
            make the data begin at `first_step`.
    """

    _position: Position
    _best: dict[str, Any]  # the monitored entry's best value, under its name
    _order: DataOrder | None
    _logs: Logs  # of the open epoch's latest step
    _mid_epoch: Values  # what `restore` returned, until a step has run

    def __init__(
        self,
        directory: PathLike,
        every: int | str = "10m",
        *,
        keep: int = 3,
        monitor: str = "val_loss",
        mode: str = "min",
        monitored_on: str | None = None,
        settings: Mapping[str, Any] | None = None,
        replay_data: bool = True,
    ) -> None:
        super().__init__()
        check_count("keep", keep)
        check_choice("mode", mode, ("min", "max"))
        self._settings = dict(settings or {})
        try:
            json.dumps(self._settings)
        except (TypeError, ValueError) as error:
            raise InputError(f"`settings` must hold JSON values: {error}.") from error
        self._files = CheckpointFiles(location(directory).resolve())
        self._timing = Timing(every)
        self._keep, self._monitor, self._replay = keep, monitor, replay_data
        self._counted_whole: bool | None = None  # whether `first_step` has, for `kp.shard`
        self._basis = {} if monitored_on is None else {MONITORED_ON: monitored_on}
        self._sign = 1 if mode == "min" else -1

    def first_step(self, steps_per_epoch: int) -> int:
        """The batch, counted over all epochs, that `fit` will go on with. All ranks call it."""
        check_count("steps_per_epoch", steps_per_epoch)
        stored = from_first(self._files.newest)
        if stored is None:
            return 0
        was = Position(**stored["position"])
        if math.ceil(steps_per_epoch / was.workers) == was.steps_per_epoch:
            # Each process has all the batches, and a step takes one for each worker.
            return was.epoch * steps_per_epoch + min(was.batch * was.workers, steps_per_epoch)
        steps = was.epoch * (was.steps_per_epoch or steps_per_epoch) + was.batch
        self._counted_whole = parts.has_stood_aside()
        return steps * was.workers // (1 if self._counted_whole else job.virtual_size())

    def load_best(self, model: keras.Model) -> None:
        """Gives a built model the weights of the best checkpoint. All ranks call it."""
        stored = from_first(lambda: self._files.newest(best=True))
        if stored is None:
            raise InputError(
                f"{self._files.folder} has no best checkpoint: no epoch has logged the metric "
                "that picks one."
            )
        restore_weights(model, self._files, stored)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._close()
        self._trained = self.model  # on JAX, reading `self.model` in an epoch copies all state
        self._loop = FitLoop(self._trained)
        first = keras.callbacks.LambdaCallback(
            on_epoch_end=self._complete_logs,
            on_train_end=lambda _: self._writer.close(),  # other callbacks may copy the folder
        )
        self._loop.surround(first, self, then=self._begin)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        for variable, value in self._mid_epoch:  # this epoch has begun before
            variable.assign(value)
        self._position = dataclasses.replace(self._position, epoch=epoch)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self._is_cut_short:  # the last step's checkpoint lets the rest of the epoch be run
            return
        self._position = dataclasses.replace(self._position, epoch=epoch + 1, batch=0)
        self._logs, self._mid_epoch = {}, []
        # Without kp.compile, each rank has its own logs.
        value, self._best = from_first(
            lambda: (float(logs.get(self._monitor, math.nan)), self._writer.best_of(self._best))
        )
        is_comparable = all(self._best.get(key, now) == now for key, now in self._basis.items())
        best = (self._best if is_comparable else {}).get(self._monitor, self._sign * math.inf)
        is_best = self._sign * value < self._sign * best
        if is_best:
            self._best = {self._monitor: value, **self._basis}
        is_last = epoch + 1 >= self.params["epochs"] or self._trained.stop_training
        self._save_if(is_best or is_last, is_best=is_best, may_slip=not (is_best or is_last))

    def on_train_end(self, logs: Logs | None = None) -> None:
        try:
            is_stored = from_first(self._writer.finish)  # no rank exits while rank 0 writes
        finally:
            self._close()
        self._timing.pass_signal_on()
        if not is_stored and is_url(self._files.folder):  # the machine may now be taken away
            raise StorageError(
                f"The last checkpoint is not stored in {self._files.folder}. Run the same command "
                "again to go on from the one before."
            )

    def _after_step(self, batch: int, logs: Logs) -> None:
        was = self._position
        done = int(min(batch + 1, self.params["steps"] or math.inf))
        self._position = dataclasses.replace(was, step=was.step + done - was.batch, batch=done)
        self._logs, self._mid_epoch, self._is_saved = dict(logs), [], False
        self._has_stepped = True
        self._save_if(self._timing.steps_are_up(self._position.step))

    def _after_steps(self) -> None:
        has_more = self._position.batch < (self.params["steps"] or math.inf)
        self._is_cut_short = self._has_stepped and has_more and bool(self._trained.stop_training)
        self._has_stepped = False
        if self._is_cut_short and not (self._is_saved and from_first(self._writer.finish)):
            self._save(is_best=False)

    def _begin(self) -> None:
        folder = self._files.folder
        stride = math.lcm(self._trained.steps_per_execution, self._accumulation_steps())
        self._position = Position(0, 0, 0, self.params["steps"], stride, job.virtual_size())
        self._best = {}
        self._logs = {}
        self._mid_epoch = []
        self._has_stepped = self._is_saved = self._is_cut_short = False
        with contextlib.ExitStack() as stack:
            stack.callback(self._loop.release)
            if not self._replay:
                self._loop.check_endless()
                self._check_first_step()
            from_first(lambda: stack.enter_context(claimed(folder)))
            self._writer, self._paths = Writer(self._files, self._keep), KnownPaths(self._trained)
            stack.enter_context(replaced(Adapter.of(self._trained), is_copied=job.rank() == 0))
            stack.callback(self._paths.forget)
            self._order = None
            if stored := from_first(lambda: self._files.newest(set_aside=True)):
                self._resume(stored, stack)
            else:
                self._keep_order(None, {}, stack)
            stack.callback(self._timing.release_signals)
            self._timing.catch_signals(self._loop.is_running)
            stack.callback(self._writer.close)  # first, while the folder and the signals are held
            self._timing.restart(self._position.step)
            self._loop.after_each_step(self, self._after_step)
            self._loop.around_steps(self._after_steps, on_error=self._close)
            self._loop.after_failed_epoch(self._writer.close)
            _held[folder] = stack.pop_all()

    def _check_first_step(self) -> None:
        notes = self._loop.epochs.notes
        if job.is_exact() and notes.get("has uneven epochs"):
            raise InputError(
                "With `replay_data=False`, make `steps_per_epoch` a multiple of the "
                f"{job.virtual_size()} virtual workers, so that each epoch begins with the first."
            )
        if self._counted_whole is False and notes.get("is left whole"):
            raise InputError("With virtual workers, call `first_step` after `kp.shard`.")

    def _newest(self) -> Manifest | None:
        with contextlib.suppress(InputError, OSError):  # `_begin` will say what is wrong
            return self._files.newest()
        return None

    def _close(self) -> None:
        _held.pop(self._files.folder, contextlib.ExitStack()).close()

    def _accumulation_steps(self) -> int:
        return getattr(self._trained.optimizer, "accumulation_steps", 1)

    def _all_settings(self) -> dict[str, Any]:
        found = [optimizer for _, optimizer in optimizers_of(self._trained)]
        workers = job.virtual_size() if job.is_exact() else job.size()
        return {
            "the optimizer": " ".join(type(optimizer).__name__ for optimizer in found),
            "accumulation_steps": self._accumulation_steps(),
            "steps_per_execution": self._trained.steps_per_execution,
            f"the length of an epoch on {_workers(workers)}": self.params["steps"],
            **self._settings,
        }

    def _keep_order(
        self, stored: Manifest | None, arrays: Arrays, stack: contextlib.ExitStack
    ) -> None:
        if self._replay:
            self._order = DataOrder(self, self._loop.epochs, self._loop.first_epoch, stored, arrays)
            stack.enter_context(self._order.watching())
            stack.callback(setattr, self, "_order", None)

    def _resume(self, stored: Manifest, stack: contextlib.ExitStack) -> None:
        folder, was = self._files.folder, Position(**stored["position"])
        require_same_run(folder, stored["settings"], self._all_settings())
        self._position = now = position_in(stored, job.virtual_size(), self.params["steps"])
        self._best, self._logs = stored["best"], stored["logs"]
        self._writer.stored_best = self._best
        arrays = read_arrays(self._files, stored)
        if is_finished := stored["stopped_early"] or now.epoch >= self.params["epochs"]:
            notice(f"training ended at step {now.step}; restoring it from {folder}.")
            batches = self._loop.go_to(max(now.epoch, self.params["epochs"]), 0, replay=False)
        else:
            notice(f"resuming after step {now.step}, from {folder / stored['file']}.")
            self._keep_order(stored, arrays, stack)
            batches = self._loop.go_to(
                now.epoch,
                now.batch,
                replay=self._replay,
                draws_at_start=self._order is None or self._order.draws_at_start,
            )
        fragile = restore(self._trained, self._loop.callbacks, self._files, stored, arrays, batches)
        self._mid_epoch = fragile if was.batch else []
        if was.workers != now.workers and not is_finished:
            notice(
                f"the checkpoint is of {_workers(was.workers)}, and this run has {now.workers}. "
                f"Epoch {now.epoch + 1} goes on after its step {now.batch}, not {was.batch}."
            )
        elif now.workers != job.size() and not is_finished:
            notice(
                f"the run has {_workers(now.workers)}, and this job {job.size()} "
                f"process{'es' * (job.size() > 1)}. The global batch and the schedule stay."
            )

    def _complete_logs(self, epoch: int, logs: Logs) -> None:
        """Keras has no logs for an epoch that was resumed after its last step."""
        for name, value in self._logs.items() if self._mid_epoch else ():
            logs.setdefault(name, value)

    def _save_if(self, is_due: bool, *, is_best: bool = False, may_slip: bool = True) -> None:
        """A save that `may_slip` stays due while the one before it is slow to be written."""
        wish = self._timing.agreed_wish()
        if wish == TO_GROW and (not may_slip or has_open_window(self._trained)):
            wish = GO_ON  # it is asked again after the next step, if there is one
        # An open window holds a sum for each worker, so the clock waits for it to close.
        is_time = wish == TIME_IS_UP and not has_open_window(self._trained)
        if not (is_due or is_time or wish > TIME_IS_UP):
            return
        if may_slip and wish <= TIME_IS_UP and from_first(self._writer.is_behind):
            notice(f"writing to {self._files.folder} is slow, so checkpoints come later than due.")
            return
        self._save(is_best)
        answer = self._timing.launcher.answer
        if wish == TO_GROW and not from_first(lambda: answer(self._writer.finish())):
            return
        if wish > TIME_IS_UP:
            if wish != TO_GROW and from_first(self._writer.finish):
                step, folder = self._position.step, self._files.folder
                notice(f"saved step {step} in {folder}. Run the same command again to go on.")
            try:
                self._timing.leave(wish)
            finally:
                self._close()

    def _save(self, is_best: bool) -> None:
        self._loop.wait_for_callbacks()
        Adapter.of(self._trained).sync()
        order, places = self._order.capture() if self._order else (None, {})
        own, arrays = state.capture(self._trained, self._paths.variables(), self._loop.callbacks)
        arrays |= places
        own["traces"] = [] if job.is_virtual() else backend.steps.traced_shapes(self._trained)
        own["order"], arrays = order, collect(arrays)
        early = [c for c in self._loop.callbacks if isinstance(c, keras.callbacks.EarlyStopping)]
        manifest = {
            "position": dataclasses.asdict(self._position),
            "virtual": job.is_virtual(),
            "exact": job.is_exact(),
            "settings": self._all_settings(),
            "best": self._best,
            "kept": {key: get() for key, (get, _) in Adapter.of(self._trained).kept.items()},
            "stopped_early": any(callback.stopped_epoch for callback in early),
            "logs": as_numbers(self._logs),
            "ranks": job.engine().gather_objects(own, "checkpoint state"),
            "arrays": layout_of(arrays),
        }
        from_first(lambda: self._writer.start(manifest, arrays, is_best=is_best))
        self._is_saved = True
        self._timing.restart(self._position.step)


def timings_of(callbacks: list[Any]) -> list[Timing]:
    """Those of the `Checkpoint`s among `callbacks`, for a poll to carry their wishes."""
    return [callback._timing for callback in callbacks if isinstance(callback, Checkpoint)]


def newest_of(callbacks: list[Any]) -> Manifest | None:
    """What a `Checkpoint` among rank 0's `callbacks` will resume. All ranks call it."""
    found = (one._newest() for one in callbacks if isinstance(one, Checkpoint))
    return from_first(lambda: next(filter(None, found), None))


def before_reading_generator(callbacks: list[Any], generator: Any) -> None:
    """Lets a `Checkpoint` among `callbacks` know of training data that has only one pass."""
    for callback in callbacks:
        if isinstance(callback, Checkpoint) and callback._replay:
            before_reading(callback, generator, stored_order(from_first(callback._newest)))


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"
