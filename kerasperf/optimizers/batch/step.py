"""The step that is running, and the wrapper that announces it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import is_stock, wrap_class
from kerasperf.backend.interface.steps import Batch, Logs, Phase, is_filler, without_mark
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job
from kerasperf.optimizers.batch.layers import guarding_states, synchronizing
from kerasperf.optimizers.batch.own_losses import weigh_own_step, weighing_own_losses
from kerasperf.optimizers.batch.part import Part, examples_in
from kerasperf.optimizers.batch.terms import Terms
from kerasperf.runtime.errors import JobError


@dataclasses.dataclass
class Step:
    """A model at work.

    Attributes:
        batch: What its `train_step` was given, if that is running.
        part, terms: Only if it runs within the adapter's wrappers.
        earlier: What the optimizer has kept from earlier passes over the same batch.
        has_applied: Whether an optimizer of ours has been given gradients.
        needs_another_pass: Whether that has only kept them.
    """

    model: keras.Model
    batch: Batch = None
    part: Part | None = None
    terms: Terms | None = None
    earlier: list[Any] = dataclasses.field(default_factory=list)
    has_applied: bool = False
    needs_another_pass: bool = False

    @property
    def is_bound(self) -> bool:
        return self.part is not None

    @property
    def is_filler(self) -> bool:
        return self.part is not None and self.part.is_filler

    @property
    def examples(self) -> Tensor:
        return examples_in(self.batch) if self.part is None else self.part.examples

    @property
    def shares(self) -> tuple[Tensor, Tensor]:
        """m and w, where an update is Σ m·gradient / Σ w over its workers and micro-batches."""
        return (self.examples, self.examples) if self.terms is None else self.terms.shares


_running: contextvars.ContextVar[Step | None] = contextvars.ContextVar("step", default=None)


def running() -> Step | None:
    """The step of a bound model that is being run or traced."""
    return _running.get()


def is_probing() -> bool:
    """Whether the running code is being traced only to be read."""
    step = running()
    return step is not None and step.terms is not None and step.terms.is_probing


def announced(
    model: keras.Model,
    phase: Phase,
    micro_batches: Callable[[], int],
    run: Callable[[Batch], Logs],
    batch: Batch,
) -> Logs:
    """Wraps a step. It runs it again for as long as the optimizer asks for other gradients."""
    part = Part(phase, backend.tensors.in_trace(examples_in(batch)), is_filler(batch))
    step, count = Step(model, without_mark(batch), part), micro_batches()
    if phase == "train" and job.rank():
        backend.steps.draw_apart(job.rank())
    changing = model.non_trainable_variables if count > 1 else []
    before = [(variable, backend.tensors.value_of(variable)) for variable in changing]
    with _as_running(step), synchronizing(model, part), guarding_states(model, part):
        while True:
            step.terms = Terms(model, part, count, len(step.earlier))
            step.needs_another_pass = False
            if phase == "train" and not is_stock(model):
                weigh_own_step(model, step.terms, step.batch)
            with (
                backend.steps.traced_apart((part.is_filler, len(step.earlier))),
                weighing_own_losses(model, step.terms),
            ):
                logs = run(step.batch)
            if not step.needs_another_pass:
                break
            for variable, value in before:
                variable.assign(value)
    if part.is_filler and phase == "train" and not step.has_applied:
        raise JobError(
            f"This worker has no batch for a step, and the train_step of {model.name} cannot be "
            "told so, since it applies its gradients in a tf.function of its own. Remove that "
            "decorator: fit traces the whole step anyway."
        )
    return logs


@contextlib.contextmanager
def _as_running(step: Step) -> Iterator[None]:
    token = _running.set(step)
    try:
        yield
    finally:
        _running.reset(token)


def _watched(
    call: Callable[..., Tensor], loss: keras.losses.Loss, *given: Any, **named: Any
) -> Any:
    step = running()
    if step is None or step.terms is None or backend.steps.is_rehearsing():
        return call(loss, *given, **named)
    return step.terms.watch(call, loss, *given, **named)


wrap_class(keras.losses.Loss, "__call__", _watched)
