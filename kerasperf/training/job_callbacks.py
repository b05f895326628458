"""The two callbacks that `fit` gets in a job: one before the user's, one after."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import derived
from kerasperf.backend.adapter import Adapter, is_stock, replaced
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Variable
from kerasperf.callbacks.checkpoint.timing import GO_ON, Timing
from kerasperf.distribute import job, replicas
from kerasperf.distribute.agreement import poll
from kerasperf.optimizers.distributed import DistributedOptimizer, driver_of
from kerasperf.optimizers.held import optimizers_of
from kerasperf.optimizers.update.statistics import possible_statistics
from kerasperf.runtime.errors import JobError

Run = Callable[[Iterator[Batch]], Logs]
_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_TRACKERS = ("mlflow", "wandb")  # packages whose callbacks all write


def for_this_rank(callbacks: list[Any]) -> list[Any]:
    """Leaves Keras's and the trackers' callbacks that write or show something to rank 0."""
    if job.rank() == 0:
        return callbacks
    return [
        _RestoreOnly(callback)
        if isinstance(callback, keras.callbacks.BackupAndRestore)
        else callback
        for callback in callbacks
        if not _writes(callback)
    ]


def _writes(callback: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(callback).__mro__}
    return isinstance(callback, _WRITERS) or not packages.isdisjoint(_TRACKERS)


def run_alone(run: Callable[..., Any], *given: Any, **named: Any) -> Any:
    with job.alone():
        return run(*given, **named)


@contextlib.contextmanager
def evaluating_alone(model: keras.Model, callbacks: list[Any]) -> Iterator[None]:
    """Within this, a user's subclass of a writer that calls `evaluate` waits for no other rank."""

    def hook(run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with replaced(model, evaluate=functools.partial(run_alone, model.evaluate)):
            return run(*given, **named)

    with contextlib.ExitStack() as stack:
        for callback in (one for one in callbacks if _writes(one)):
            hooks = {n: getattr(callback, n) for n in dir(type(callback)) if n.startswith("on_")}
            own = {
                name: functools.partial(hook, method)
                for name, method in hooks.items()
                if not getattr(method, "__module__", "").startswith("keras.")
            }
            stack.enter_context(replaced(callback, **own))
        yield


class _RestoreOnly(keras.callbacks.Callback):
    def __init__(self, backup: Any) -> None:
        super().__init__()
        self._backup = backup

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._backup.set_model(self.model)
        self._backup.on_train_begin(logs)


class Opening(keras.callbacks.Callback):
    """Notes the state that the user's callbacks find, so that `Closing` can share their changes.

    All workers make it together.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        super().__init__()
        may_change = not all(getattr(callback, "only_watches", False) for callback in callbacks)
        self._may_change = any(poll("callbacks", may_change))
        self._variables: list[Variable] = []
        self._found: list[int] = []

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._note(_rates_of(self.model))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._note([*_rates_of(self.model), *_shared_weights(self.model)])

    def on_train_end(self, logs: Logs | None = None) -> None:
        replicas.require_identical(self.model.trainable_weights)
        self._note(_shared_weights(self.model))

    def share_changes(self) -> None:
        """Gives all workers each value that has changed since, from the first that changed it."""
        if not self._variables:
            return
        now = replicas.checksums(self._variables)
        everyone = job.engine().gather_objects(list(zip(self._found, now, strict=True)), "changes")
        shared = set()
        for variable, pairs in zip(self._variables, zip(*everyone, strict=True), strict=True):
            changed = [rank for rank, (old, new) in enumerate(pairs) if old != new]
            if changed and len({new for _, new in pairs}) > 1:
                own = ops.reshape(backend.tensors.value_of(variable), [-1])
                sent = job.engine().allgather(
                    own if job.rank() == changed[0] else own[:0], "change"
                )
                variable.assign(ops.reshape(sent, variable.shape))
                shared.add(id(variable))
        if shared:
            layers = derived.deriving_layers(self.model)
            derived.refresh(
                self.model, [one for one in layers if shared & set(map(id, one.weights))]
            )

    def _note(self, variables: list[Variable]) -> None:
        self._variables = variables if self._may_change else []
        self._found = replicas.checksums(variables) if self._variables else []


def _rates_of(model: keras.Model) -> list[Variable]:
    found = [v for one in optimizers_of(model) for v in one.variables if v.name == "learning_rate"]
    return list({id(variable): variable for variable in found}.values())


def _shared_weights(model: keras.Model) -> list[Variable]:
    return [*model.trainable_weights, *possible_statistics(model)]


class Closing(keras.callbacks.Callback):
    """Shares what the user's callbacks have done: restored weights, or asked for a stop.

    Args:
        timing: That of a `Checkpoint`. Its question travels with this one, to save a collective.
    """

    def __init__(self, opening: Opening, timing: Timing | None) -> None:
        super().__init__()
        self._opening, self._timing = opening, timing

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._is_first_epoch, self._wants_to_stop = True, False
        model = self._trained = self.model  # reading `self.model` in an epoch would sync the state
        self._watch_steps()
        # Keras may call a model built before its layers are. The first step then does this.
        if not all(poll("built", model.built and all(layer.built for layer in model.layers))):
            return
        if is_stock(model):
            model.optimizer.build(model.trainable_weights)
        ours = [one for one in optimizers_of(model) if isinstance(one, DistributedOptimizer)]
        built = [one for one in ours if all(poll("built", one.built))]
        for optimizer in built:
            driver_of(optimizer).workers.start(model)
        if not built:
            share_weights(model)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if self._is_first_epoch:
            self._is_first_epoch = False
            if len(set(epochs := poll("first epoch", epoch))) > 1:
                raise JobError(
                    f"The workers start at different epochs: {epochs}. Give all the same "
                    "initial_epoch, and BackupAndRestore a folder that all can read."
                )
        self._opening.share_changes()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._opening.share_changes()
        self._agree_on_stopping()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._opening.share_changes()
        poll("ended", True)  # the others wait here for rank 0's files

    def _watch_steps(self) -> None:
        Adapter.of(self._trained).add_hook(self, self._train)

    def _train(self, run: Run, iterator: Iterator[Batch]) -> Logs:
        logs = run(iterator)
        self._agree_on_stopping()
        return logs

    def _agree_on_stopping(self) -> None:
        model = self._trained
        wish = self._timing.wish() if self._timing else GO_ON
        answers = poll("stop", 2 * wish + (self._wants_to_stop or bool(model.stop_training)))
        if self._timing:
            self._timing.heard = max(answers) // 2
        agreed = any(answer % 2 for answer in answers)
        # A signal's handler may have asked while this worker waited. The next poll hears of it.
        self._wants_to_stop, model.stop_training = bool(model.stop_training), agreed


class _ClosingAfterBatches(Closing):
    """For callbacks that may ask for a stop after a batch. Keras then waits for each step."""

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._agree_on_stopping()

    def _watch_steps(self) -> None:
        """Keras calls it."""


def closing_for(callbacks: list[Any], opening: Opening, timing: Timing | None) -> Closing:
    """The callback that comes after these. All workers call it together."""
    stock = keras.callbacks.Callback
    after_batches = any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(stock, name)
        for callback in callbacks
        if not getattr(callback, "only_watches", False)  # so it never asks for a stop
        for name in ("on_train_batch_end", "on_batch_end")
    )
    kind = _ClosingAfterBatches if any(poll("batch ends", after_batches)) else Closing
    return kind(opening, timing)


def share_weights(model: keras.Model) -> None:
    """Gives all workers rank 0's weights, if the model is built."""
    if all(poll("built", model.built)):
        job.require_same("models", replicas.describe(model.weights))
        replicas.copy_from_first(model.weights, model)
