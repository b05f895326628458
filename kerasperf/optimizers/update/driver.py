"""Fits the update into whatever runs it: `fit`, `train_on_batch`, or a loop of the user's own."""

import contextvars
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import PHASES, Adapter, is_stock
from kerasperf.backend.derived import own_weights
from kerasperf.backend.interface.steps import Batch, Logs, Phase, Step as StepFunction
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.internals import layers_of
from kerasperf.distribute import job, replicas
from kerasperf.distribute.saves import make_saves_atomic
from kerasperf.optimizers.batch.part import CollectiveInXlaError, examples_in
from kerasperf.optimizers.batch.step import Step
from kerasperf.optimizers.binding import find_sparse_in
from kerasperf.optimizers.update.gradients import Gradients
from kerasperf.optimizers.update.guard import Guard
from kerasperf.optimizers.update.loss_scale import LossScale
from kerasperf.optimizers.update.passes import NoRoomError, of_all_passes
from kerasperf.optimizers.update.state import State
from kerasperf.optimizers.update.statistics import KeptStatistics, settling, statistics_in_place
from kerasperf.optimizers.update.update import Update
from kerasperf.runtime.errors import JobError
from kerasperf.runtime.notices import notice

# Within XLA, the gradients that wait for the exchange.
_deferred: contextvars.ContextVar[list[tuple["Driver", Gradients]] | None] = contextvars.ContextVar(
    "deferred", default=None
)


class Driver:
    """Starts the workers alike, keeps the exchange out of XLA, and has each step guarded."""

    def __init__(self, update: Update, state: State, scaler: LossScale) -> None:
        self._update, self._state = update, state
        self.workers, self.has_open_window = update.workers, update.has_open_window
        self.shards, self.window = update.shards, state.window
        self._guard = Guard(state, scaler, update.workers.values_in_rows)
        self._statistics: KeptStatistics | None = None
        self._model: Callable[[], keras.Model | None] = lambda: None
        self._history: object = None
        self._has_started = self._has_checked = False

    def bind(self, model: keras.Model) -> None:
        """Does from around the model's step what cannot be done from within it."""
        self._model, adapter = weakref.ref(model), Adapter.of(model)
        adapter.wrap("make_train_function", self, functools.partial(self._make, model))
        if not backend.steps.ASSIGNS_IN_PLACE:
            adapter.wrap_step(settling, functools.partial(settling, model))
        if job.size() > 1 or job.has_peers():
            make_room_for_collectives(model)

    def sync(self) -> None:
        """Makes the optimizer's variables current, in the middle of an epoch too."""
        if (model := self._model()) is not None:
            Adapter.of(model).sync()

    def cut_into(self, pieces: int) -> None:
        """From now on each micro-batch comes in this many pieces. The variables must be current."""
        with backend.tensors.untraced():
            if self._state.pieces > 1 and int(self._state.piece):  # an error has cut a batch short
                self._state.piece.assign(0)
                self._update.empty_window()
            self._state.cut_into(pieces)

    @property
    def can_shard(self) -> bool:
        """Whether `shard` would divide the state. An optimizer may show otherwise once built."""
        return self.shards.are_possible

    @property
    def is_sharded(self) -> bool:
        """Whether the state is divided among the workers, or will be as it is built."""
        return self.shards.are_in_use

    def shard(self) -> None:
        """From now on each worker keeps and updates its share of the optimizer's state.

        All workers call this together, between two steps. The variables must be current, and the
        step must then be traced anew.
        """
        self.shards.ask()
        with backend.tensors.untraced():
            self.shards.cut(are_alike=self.workers.started)
            if self.workers.started:
                self.shards.start(self.workers.name)

    def resume(self, *, keep_window: bool) -> None:
        """Catches up with variables that have been loaded in the middle of a `fit`."""
        if not keep_window:
            self._update.empty_window()
        self._state.forget_rows()
        self.shards.forget_loaded()
        self._catch_up()

    def remember_statistics(self) -> None:
        """Is called when they have been assigned to."""
        if self._statistics is not None:
            self._statistics.remember()

    def apply(
        self,
        offered: Sequence[Tensor],
        variables: Sequence[Variable],
        step: Step | None,
        *,
        scaled: bool,
    ) -> None:
        """Is called within the step."""
        is_whole = job.workers() == 1 and not self._state.sums
        shares = (1.0, 1.0) if step is None or is_whole else step.shares
        gradients = self._update.densify(offered, variables, shares, scaled=scaled)
        if backend.steps.is_rehearsing():
            return
        if step is not None:
            gradients = of_all_passes(gradients, step, self._state)
            if step.needs_another_pass:
                return
        self._state.count_piece()
        model = step.model if step else None
        in_place = backend.steps.ASSIGNS_IN_PLACE
        is_hooked = step is not None and step.is_bound and model is self._model()
        is_ours = in_place or not is_hooked  # to prepare and check, and not the hook's
        if is_ours and not self._prepare(model):
            gradients = dataclasses.replace(gradients, shares=(0.0, 0.0), groups=[])
        if (deferred := _deferred.get()) is None:
            self._finish(gradients, 1.0 if step is None else step.examples)
        else:
            deferred.append((self, gradients))
        if in_place and model is not None and model.train_function is not None:
            is_hooked = True
            self._hook(model, is_running=True)
        if is_ours and not (backend.tensors.is_tracing() or job.is_virtual()):
            self._has_checked = True
            self._guard.check(1, lambda: self._weights_of(model), _values_of, lambda: None)
        elif not is_hooked:
            self._guard.require_in_trace()

    def _finish(self, gradients: Gradients, examples: Tensor, *, xla: bool = False) -> None:
        if job.workers() > 1 and backend.tensors.is_compiling():
            raise JobError(
                "Gradients cannot be exchanged inside XLA, so call the optimizer outside any "
                "function that has jit_compile=True."
            )
        if self._statistics is not None:
            self._statistics.settle(f"{self.workers.name}.statistics", examples)
        if job.is_virtual():
            # A step of the user's own may go on to use the new weights.
            model = self._model()
            is_awaited = model is None or not is_stock(model)
            gradients = self.workers.sum_virtual(gradients, is_awaited=is_awaited)
        self._update.take(gradients, xla=xla)

    def _prepare(self, model: keras.Model | None) -> bool:
        """Does what the first step needs. False: its gradients belong to weights now replaced."""
        tensors = backend.tensors
        is_eager, is_valid = not tensors.is_tracing(), True
        statistics = statistics_in_place(model)
        known = [] if self._statistics is None else self._statistics.variables
        is_new = list(map(id, statistics)) != list(map(id, known))
        starts = job.workers() > 1 and not self.workers.started
        with tensors.untraced():
            if is_new and model is not None:
                self._statistics = KeptStatistics(model, statistics) if statistics else None
            if is_eager and self._has_started and not (is_new or starts):
                return True
            is_ready = all(map(tensors.has_value, model.weights if model else self._state.trained))
            if starts and len(set(job.engine().gather_objects(is_ready, "ready"))) > 1:
                raise JobError(
                    "The model is built on some ranks only. Build it on all before training; "
                    "weights may still be loaded on rank 0 alone."
                )
            if not is_ready:
                return True
            if starts:
                before = replicas.checksums(self._state.trained) if is_eager else None
                self.workers.start(model)
                is_valid = not is_eager or before == replicas.checksums(self._state.trained)
            self._catch_up()
            if is_eager and self._statistics is not None:
                self._statistics.guess()
        return is_valid

    def _catch_up(self) -> None:
        self._has_started = True
        self._update.start()
        self._guard.start()
        self.remember_statistics()

    def _weights_of(self, model: keras.Model | None) -> list[Variable]:
        return self._state.trained if model is None else model.trainable_weights

    def _make(self, model: keras.Model, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        is_made = model.train_function is not None and not (any(given) or any(named.values()))
        has_tables = not is_made and any(map(self._update.takes_rows, _possible_tables(model)))
        if has_tables and backend.steps.CUTS_AT_COLLECTIVES:  # which also reads their rows
            find_sparse_in(model)
            Adapter.of(model).compile_step_with(backend.steps.cut, "train")
        elif has_tables:
            wrapper = functools.partial(backend.rows.looking_up, model)
            for phase in PHASES:
                Adapter.of(model).wrap_step(backend.rows.looking_up, wrapper, phase)
        made = run(*given, **named)
        self._hook(model, is_running=False)
        return made

    def _hook(self, model: keras.Model, *, is_running: bool) -> None:
        self._history = getattr(model, "history", None) if is_running else self
        if job.workers() > 1:
            make_saves_atomic(model)
        Adapter.of(model).add_hook(self, functools.partial(self._guarded, model))

    def _guarded(
        self, model: keras.Model, run: Callable[[Iterator[Batch]], Logs], iterator: Iterator[Batch]
    ) -> Logs:
        adapter, history = Adapter.of(model), getattr(model, "history", None)
        # Each `fit` gives the model a new History, and `train_on_batch` passes a generator.
        if history is not self._history or _is_one_batch(iterator):
            self._history = history
            adapter.sync()
            if job.workers() > 1 and not (self.workers.started or backend.steps.ASSIGNS_IN_PLACE):
                self.workers.start(model)
            self._catch_up()
        self._has_checked = False
        may_grow = self._state.sums and not backend.steps.ASSIGNS_IN_PLACE
        step = functools.partial(self._with_room, model, run) if may_grow else run
        logs = self.shards.around_step(functools.partial(step, iterator), adapter.read)
        if not self._has_checked:
            steps = model.steps_per_execution
            self._guard.check(
                steps, lambda: model.trainable_weights, adapter.read, adapter.sync, logs
            )
        return logs

    def _with_room(
        self, model: keras.Model, run: Callable[[Iterator[Batch]], Logs], iterator: Iterator[Batch]
    ) -> Logs:
        """A step that is handed its state cannot add to it. It says so, and is traced again."""
        first, again = itertools.tee(iterator)
        try:
            return run(first)
        except NoRoomError as error:
            Adapter.of(model).sync()
            self._state.grow(error.groups)
        return run(again)


def make_room_for_collectives(model: keras.Model) -> None:
    """Has the model's steps compiled on either side of them, from when they are next made."""
    find_sparse_in(model)
    for phase in PHASES:
        cuts = backend.steps.CUTS_AT_COLLECTIVES
        compiler = backend.steps.cut if cuts else functools.partial(_in_xla, model, phase)
        Adapter.of(model).compile_step_with(compiler, phase)


def _in_xla(model: keras.Model, phase: Phase, step: StepFunction) -> StepFunction:
    """Compiles the forward and backward pass, which only collects its gradients."""
    if phase == "train" and not is_stock(model):
        notice(
            f"{type(model).__name__} has its own train_step, which runs without XLA in a job "
            "because the exchange cannot be compiled. To keep XLA, override compute_loss instead."
        )
        return step

    def whole(batch: Batch) -> Logs:
        collected: list[tuple[Driver, Gradients]] = []

        def forward_and_backward(batch: Batch) -> tuple[Logs, list[Any]]:
            collected.clear()
            token = _deferred.set(collected)
            try:
                return step(batch), [_tensors_of(one) for _, one in collected]
            finally:
                _deferred.reset(token)

        try:
            logs, results = backend.tensors.traced(forward_and_backward, xla=True)(batch)
        except CollectiveInXlaError:
            notice(
                f"{model.name} runs without XLA in a job: its losses or its synchronized batch "
                "norm need the other workers in the middle of the step."
            )
            return step(batch)
        for (driver, gradients), tensors in zip(collected, results, strict=True):
            outside = dataclasses.replace(gradients, **tensors)
            driver._finish(outside, examples_in(batch), xla=True)
        return logs

    return whole


def _possible_tables(model: keras.Model) -> list[Variable]:
    """Of Keras's own layers, only embeddings look rows up."""
    return [
        weight
        for layer in layers_of(model)
        if isinstance(layer, keras.layers.Embedding)
        or not type(layer).__module__.startswith("keras.")
        for weight in own_weights(layer)
        if weight.trainable
    ]


def _tensors_of(gradients: Gradients) -> dict[str, Any]:
    return {name: getattr(gradients, name) for name in ("dense", "shares", "groups", "indices")}


def _is_one_batch(iterator: Iterator[Batch]) -> bool:
    return inspect.isgenerator(iterator) and ".train_on_batch." in iterator.__qualname__


def _values_of(variables: Sequence[Variable]) -> list[Tensor]:
    return [backend.tensors.value_of(variable) for variable in variables]
