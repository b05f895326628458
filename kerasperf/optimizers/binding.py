"""Tells an optimizer whose step is calling it.

Keras tells an optimizer nothing about its model. Yet frozen weights must start from rank 0's,
statistics must survive an overflow, per-layer float16 needs scaling and batches must count by their
size. So a model that holds one of ours is bound to it before Keras makes its step. For a loop of
the user's own, `find_step` looks on the call stack.
"""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasperf import backend
from kerasperf.backend.adapter import AROUND_STEP, PHASES, Adapter, wrap_class
from kerasperf.backend.interface.steps import Phase
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.internals import layers_of
from kerasperf.optimizers.batch.step import Step, announced, running
from kerasperf.optimizers.held import optimizers_in, optimizers_of


class Bindable(Optimizer):
    """An optimizer that has work to do around its model's step."""

    def bind(self, model: keras.Model) -> None:
        """Wraps the model's step. Keras must not have made its `train_function` yet."""
        for phase in PHASES:
            count = functools.partial(micro_batches_of, model, phase)
            wrapper = functools.partial(announced, model, phase, count)
            Adapter.of(model).wrap_step(Step, wrapper, phase, AROUND_STEP)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        super().finalize_variable_values(var_list)
        self._part_from_averages(var_list)

    def _part_from_averages(self, variables: Sequence[Variable]) -> None:
        """On JAX a weight now shares its average's buffer, which `evaluate` would use up."""
        if any(optimizer.use_ema for optimizer in optimizers_in(self)):
            for variable in () if backend.steps.ASSIGNS_IN_PLACE else variables:
                variable.assign(keras.ops.copy(variable))


def find_sparse_in(model: keras.Model) -> None:
    """Makes `tensors.are_sparse` work in the step of a bound model."""
    Adapter.of(model).change_step("sparse", backend.steps.finding_sparse)


def step_of(optimizer: Optimizer) -> Step | None:
    """That of the model which holds `optimizer`, or else the `train_step` that is running."""
    step = running()
    if step is not None and holds(step.model, optimizer):
        return step
    found = find_step(optimizer)
    return step if step and (found is None or found.model is step.model) else found


def bind_optimizers(model: keras.Model) -> None:
    """Binds all of ours that the model holds, as a GAN does two."""
    for optimizer in optimizers_of(model):
        if isinstance(optimizer, Bindable):
            optimizer.bind(model)


def micro_batches_of(model: keras.Model, phase: Phase = "train") -> int:
    """How many of its steps make one update, or one batch of an evaluation."""
    if phase == "test":
        return Adapter.of(model).test_pieces
    return max((getattr(one, "steps_in_update", 1) for one in optimizers_of(model)), default=1)


def _bound_first(make: Callable[..., Any], model: keras.Model, *given: Any, **named: Any) -> Any:
    """Binds a model that a plain `model.compile` gave one of ours."""
    adapter = Adapter.of(model)
    if adapter.wraps_step(Step) or not any(isinstance(o, Bindable) for o in optimizers_of(model)):
        return make(model, *given, **named)
    bind_optimizers(model)
    return Adapter.of(model).call("make_train_function", make, *given, **named)


wrap_class(keras.Model, "make_train_function", _bound_first)


def holds(model: keras.Model, optimizer: Optimizer) -> bool:
    """Whether it is an attribute of the model, or within one."""
    return any(found is optimizer for found in optimizers_of(model))


def find_step(optimizer: Optimizer) -> Step | None:
    """`step_of`, from the call stack. A model that merely has a method running does not count."""
    frames = [(frame, model) for frame in _frames() if (model := _model_of(frame)) is not None]
    stepping = [(frame, model) for frame, model in frames if frame.f_code.co_name in _STEPS]
    holders = (model for _, model in frames if holds(model, optimizer))
    model = next(holders, stepping[0][1] if stepping else None)
    if model is None:
        return None
    step = Step(model)
    for frame in (frame for frame, owner in stepping if owner is model):
        code, names = frame.f_code, frame.f_locals
        arguments = [name for name in code.co_varnames[: code.co_argcount] if name != "self"]
        if arguments:
            step.batch = names.get(arguments[0])
            break
    return step


# The second calls the first, and is all that names the model if that was set on the instance.
_STEPS = ("train_step", "one_step_on_data")


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _model_of(frame: FrameType) -> keras.Model | None:
    has_self = frame.f_code.co_varnames[:1] == ("self",) or "self" in frame.f_code.co_freevars
    owner = frame.f_locals.get("self") if has_self else None
    return owner if isinstance(owner, keras.Model) else None


def computes_in_float16(step: Step | None, loss: Tensor = None) -> bool:
    """Whether the model does, or else the global policy, or anything that `loss` may come from."""
    if step is None:
        known = keras.config.dtype_policy().compute_dtype == "float16"
    else:
        known = any(layer.compute_dtype == "float16" for layer in layers_of(step.model))
    if known or loss is None:
        return known
    seen = backend.tensors.came_through_float16(loss)
    if seen is None and step is None and _any_float16_layer():
        gc.collect()
        return _any_float16_layer()
    return bool(seen)


def _any_float16_layer() -> bool:
    """Scaling a loss that does not need it costs nothing, so in doubt any layer counts."""
    layers = (found for found in gc.get_objects() if issubclass(type(found), keras.Layer))
    return any(getattr(layer, "compute_dtype", None) == "float16" for layer in layers)
