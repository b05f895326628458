"""`kp.compile`: `model.compile`, for float16 and for a job."""

from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer, Optimizer

from kerasperf import backend
from kerasperf.backend.internals import note_optimizer
from kerasperf.optimizers.distributed import OPTIONS, DistributedOptimizer
from kerasperf.optimizers.shards.shards import wrapper_that_cut
from kerasperf.runtime.errors import InputError, check_choice
from kerasperf.runtime.memory import parse_budget
from kerasperf.training.adapting import adapt
from kerasperf.training.compile_arguments import CompileArguments

# Arguments of Keras's `compile` that can be set afterwards, where a model's own does not take them.
_ATTRIBUTES = ("run_eagerly", "steps_per_execution", "jit_compile")


def compile(
    model: keras.Model,
    *arguments: Any,
    memory_budget: str | int | None = "auto",
    on_overflow: str = "promote",
    **options: Any,
) -> None:
    """Calls `model.compile` with each optimizer in a `DistributedOptimizer`, and readies a job.

    In a job, metrics are those of all workers, a stop on one stops all, and rank 0 alone shows
    progress and runs the callbacks that write.

        kp.compile(model, keras.optimizers.SGD(0.1), "mse", accumulation_steps=4)
        kp.compile(gan, d_optimizer=Adam(), g_optimizer=Adam(), loss_fn=loss)

    Args:
        model: Any Keras model, also one with a `compile` of its own.
        *arguments: Those of `model.compile`. The metrics may also come third, after the loss. If
            the loss has a method `batch_weight(y_true)`, batches count by that, such as their
            real tokens.
        memory_budget: What training must fit into: bytes, a size such as "2GiB", "auto" for the
            device's memory, or None to plan nothing. See docs/memory.md.
        on_overflow: What `fit` does about layers that leave float16's range: "promote" them to
            float32, or "raise". See docs/overflow.md.
        **options: Those of `model.compile`, and those of `DistributedOptimizer`.
            `jit_compile="auto"` uses XLA on JAX, and on a GPU.
    """
    check_choice("on_overflow", on_overflow, ("promote", "raise"))
    budget = parse_budget(memory_budget)
    given = CompileArguments(model, arguments, options)
    named = given.named
    wrap = _Wrapping({n: named.pop(n) for n in OPTIONS if n in named and not given.names(n)})
    wrap.may_scale = bool(named.get("auto_scale_loss", True))
    if not given.takes("auto_scale_loss"):
        named.pop("auto_scale_loss", None)
    makes_its_own = "optimizer" not in named or type(model).compile is not keras.Model.compile
    if (default := given.default_of("optimizer")) is not None:
        named.setdefault("optimizer", default)
    for name, value in named.items():
        is_one = name.endswith("optimizer") and _names_an_optimizer(value)
        named[name] = wrap(keras.optimizers.get(value) if is_one else value)
    given.unnamed = [wrap(value) for value in given.unnamed]
    is_auto = named.get("jit_compile", given.default_of("jit_compile")) == "auto"
    if is_auto and not backend.setup.prefers_xla(backend.setup.current_device()):
        named["jit_compile"] = False
    later = {
        name: named.pop(name) for name in _ATTRIBUTES if name in named and not given.takes(name)
    }
    given.call()
    for name, value in later.items():
        if value != "auto":
            setattr(model, name, value)
    if later.get("run_eagerly"):
        model.jit_compile = False
    if makes_its_own:
        _wrap_held(model, wrap)
    adapt(model, budget, on_overflow)


class _Wrapping:
    """Gives each optimizer one `DistributedOptimizer`, however often it is met."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.may_scale = options, True
        self._made: dict[Optimizer, DistributedOptimizer] = {}

    def __call__(self, value: Any) -> Any:
        """An optimizer, or a list or dict of them, wrapped. Anything else is returned as it is."""
        if isinstance(value, Optimizer):
            return self._wrapped(value)
        if not isinstance(value, list | tuple | dict):
            return value
        members = list(value.values() if isinstance(value, dict) else value)
        wrapped = [self(member) for member in members]
        if all(new is old for new, old in zip(wrapped, members, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, wrapped, strict=True))
        return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(wrapped)

    def _wrapped(self, optimizer: Optimizer) -> DistributedOptimizer:
        if isinstance(optimizer, DistributedOptimizer):
            if self._options:
                raise InputError(
                    "`optimizer` is a DistributedOptimizer already. Give it "
                    f"{', '.join(self._options)} itself."
                )
            return optimizer
        earlier = wrapper_that_cut(optimizer)
        if earlier is not None and all(getattr(earlier, n) == v for n, v in self._options.items()):
            return earlier
        if optimizer not in self._made:
            options = self._options
            scales = isinstance(optimizer, LossScaleOptimizer) or optimizer.loss_scale_factor
            if not (self.may_scale or scales) and options.get("loss_scale", "auto") == "auto":
                options = {**options, "loss_scale": None}
            self._made[optimizer] = DistributedOptimizer(optimizer, **options)
        return self._made[optimizer]

    def held(self, value: Any) -> Any:
        """The same, for an attribute of a model, which may have been wrapped before."""
        is_ours = any(isinstance(leaf, DistributedOptimizer) for leaf in _leaves(value))
        return value if is_ours else self(value)


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict):
        return [value]
    members = value.values() if isinstance(value, dict) else value
    return [leaf for member in members for leaf in _leaves(member)]


def _wrap_held(model: keras.Model, wrap: _Wrapping) -> None:
    """Wraps the optimizers that the model has made itself, in its constructor or its `compile`."""
    for name, value in list(vars(model).items()):
        if not name.startswith("_self_") and (wrapped := wrap.held(value)) is not value:
            setattr(model, name, wrapped)
    note_optimizer(model)


def _names_an_optimizer(value: Any) -> bool:
    return isinstance(value, str | type) or (isinstance(value, dict) and "class_name" in value)
