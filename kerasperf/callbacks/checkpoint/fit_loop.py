"""Steers a running `fit` to the middle of an epoch.

Keras offers a callback neither its fellow callbacks, nor the data, nor a first step. Every look
behind the public API that checkpoints take is in this file.
"""

import contextlib
import inspect
import numbers
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.utils.python_utils import pythonify_logs

from kerasperf import backend
from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.backend.epochs import Calls, Epochs, call_of
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Variable
from kerasperf.distribute.sharding import is_dataset
from kerasperf.runtime.errors import InputError

# What Keras's own callbacks remember from one step or epoch to the next.
REMEMBERED = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    keras.callbacks.History: ("epoch", "history"),
    keras.callbacks.ModelCheckpoint: (
        "best",
        "_batches_seen_since_last_saving",
        "_last_batch_seen",
    ),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    keras.callbacks.SwapEMAWeights: ("_ema_weights_in_model",),
}
# Keras's lists of all that a layer or an optimizer holds, in the order in which it came.
BOOKKEEPING = (
    *("_layers", "_operations", "_operations_by_depth", "_seed_generators"),
    *("_variables", "_trainable_variables", "_non_trainable_variables"),
)


def attributes_of(owner: object) -> dict[str, Any]:
    """Those that the code of a layer's or an optimizer's own class has set."""
    own = (name for name in vars(owner) if not name.startswith("_self_"))  # not TensorFlow's
    return {name: vars(owner)[name] for name in own if name not in BOOKKEEPING}


def inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that it holds itself."""
    return layer._flatten_layers(include_self=False, recursive=False)


def trained_by(optimizer: keras.optimizers.Optimizer) -> list[Variable]:
    """The variables that it was built for, in the order of its slots."""
    return list(optimizer._trainable_variables)


def as_numbers(logs: Logs) -> dict[str, float]:
    """The scalars among a step's logs. It waits for that step."""
    return {k: float(v) for k, v in pythonify_logs(logs).items() if isinstance(v, numbers.Real)}


def has_global_seed() -> bool:
    """Creating it draws from Python's generator, which saving must leave as it is."""
    return global_state.get_global_attribute("global_seed_generator") is not None


class FitLoop:
    """The call of `model.fit` whose `on_train_begin` is running.

    Attributes:
        callbacks: All its callbacks, as Keras listed them.
        first_epoch: The one that it was told to begin with.
    """

    def __init__(self, model: keras.Model) -> None:
        found = (f for f in _stack(inspect.currentframe()) if f.f_code.co_name == "fit")
        frame = next((f for f in found if "epoch_iterator" in f.f_locals), None)
        if frame is None or backend.name() not in backend.NAMES:
            raise InputError("Checkpoint works within Keras's `fit`, on TensorFlow or JAX.")
        self._model, self._frame = model, frame
        self._list, self._epochs = frame.f_locals["callbacks"], frame.f_locals["epoch_iterator"]
        self.first_epoch = frame.f_locals["initial_epoch"]
        self._changes = contextlib.ExitStack()
        self.callbacks = list(self._list.callbacks)

    @property
    def epochs(self) -> Epochs:
        return Epochs(self._epochs)

    def is_running(self, frame: FrameType | None) -> bool:
        """Whether the code at `frame` runs within this `fit`."""
        return self._frame in _stack(frame)

    def surround(self, first: Any, last: Any, then: Callable[[], None]) -> None:
        """Moves two callbacks to the ends, and calls `then` after every `on_train_begin`."""
        self._list.callbacks.append(keras.callbacks.LambdaCallback(on_train_begin=lambda _: then()))
        others = [callback for callback in self.callbacks if callback is not last]
        self._list.callbacks = [first, *others, last]

    def after_each_step(self, last: keras.callbacks.Callback, then: Callable[..., None]) -> None:
        """Has `then(batch, logs)` called by the loop's own thread, without a wait for the device.

        A callback that defined `on_train_batch_end` would make Keras read every step's logs. If no
        callback does, Keras leaves that to other threads, and `logs` holds tensors.
        """
        owner = self._list if self._list._async_train else last
        own = owner.on_train_batch_end

        def both(batch: int, logs: Logs) -> None:
            own(batch, logs)
            then(batch, logs)

        self._changes.enter_context(replaced(owner, on_train_batch_end=both))

    def wait_for_callbacks(self) -> None:
        """Until those that run on other threads have seen every step so far."""
        self._list._flush_futures()

    def around_steps(self, then: Callable[[], None], on_error: Callable[[], None]) -> None:
        """Calls `then` after an epoch's steps, before its validation.

        If a step raises, Keras calls no callback, and this calls `on_error`.
        """
        catch = self._epochs.catch_stop_iteration

        @contextlib.contextmanager
        def around() -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                stack.callback(on_error)
                with catch():
                    yield
                then()
                stack.pop_all()

        self._changes.enter_context(replaced(self._epochs, catch_stop_iteration=around))

    def after_failed_epoch(self, then: Callable[[], None]) -> None:
        """Calls `then` if a callback raises at the end of an epoch."""
        own = self._list.on_epoch_end

        def on_epoch_end(epoch: int, logs: Logs | None = None) -> None:
            with contextlib.ExitStack() as stack:
                stack.callback(then)
                own(epoch, logs)
                stack.pop_all()

        self._changes.enter_context(replaced(self._list, on_epoch_end=on_epoch_end))

    def release(self) -> None:
        """Leaves the model and the list of callbacks as they were."""
        self._changes.close()
        self._list.callbacks = self.callbacks
        self._model._initial_epoch = None
        del self._frame, self._epochs  # or the data's iterator would live as long as the callback

    def check_endless(self) -> None:
        """Refuses data that cannot begin at any step."""
        epochs = self.epochs
        if not ((is_dataset(epochs.data) or epochs.peeked()) and epochs.steps):
            raise InputError(
                "With `replay_data=False`, give `fit` an endless generator or tf.data.Dataset that "
                "begins at `first_step`, and `steps_per_epoch`."
            )

    def go_to(
        self, epoch: int, batch: int, *, replay: bool, draws_at_start: bool = True
    ) -> list[Batch]:
        """Makes the loop begin there. Returns the batches for a call, which no step will miss."""
        epochs = self._epochs
        passed: list[Batch] = []
        self._model._initial_epoch = epoch
        # A fresh pass of known length draws its order at its start, so one batch stands for all.
        is_fresh = draws_at_start and not epochs.steps_per_epoch and epochs.num_batches
        for _ in range(self.first_epoch, epoch if replay else 0):
            with epochs.catch_stop_iteration():
                for begin, _, iterator in epochs._enumerate_iterator():
                    passed = passed if begin and is_fresh else self._read(iterator)

        calls = epochs._enumerate_iterator()
        with contextlib.suppress(StopIteration):  # the loop will meet the data's end itself
            for _ in range(0, batch, self._model.steps_per_execution):
                iterator = next(calls)[2]
                passed = self._read(iterator) if replay else []

        rest = self._changes.enter_context(contextlib.ExitStack())
        rest.enter_context(
            replaced(epochs, _enumerate_iterator=lambda: self._rest_of_epoch(calls, rest))
        )
        if passed:
            return passed
        if in_job := self.epochs.notes.get("any call"):
            return in_job()
        first = self.epochs.peeked()[:1] * self._model.steps_per_execution
        return first or self._read(self.epochs.spare_pass())

    def _rest_of_epoch(self, calls: Calls, once: contextlib.ExitStack) -> Calls:
        """Begins with a call that does nothing, and that no callback sees.

        After it Keras looks whether it is to stop. And on JAX it fails in an epoch with no call.
        """
        once.close()
        self._model._initial_epoch = None
        adapter = Adapter.of(self._model)

        def end(*_: object) -> None:
            idle.close()

        idle = self._changes.enter_context(contextlib.ExitStack())
        idle.enter_context(
            replaced(self._list, on_train_batch_begin=lambda *_: None, on_train_batch_end=end)
        )
        adapter.add_hook(self, lambda run, iterator: {})
        idle.callback(adapter.remove_hook, self)
        yield 0, 0, iter(())
        yield from calls

    def _read(self, iterator: Iterator[Batch]) -> list[Batch]:
        batches, call = backend.steps.take(self._model, iterator), call_of(iterator)
        if not (batches := call.complete(batches) if call else batches):
            raise StopIteration
        return batches


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
