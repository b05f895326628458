"""The one place where kerasperf attaches itself to a model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.interface.steps import (
    Hook,
    Hooked,
    Phase,
    Step,
    StepWrapper,
    Wrapper,
    nested,
)
from kerasperf.backend.interface.tensors import Tensor, Variable

_ATTRIBUTE = "_kerasperf_adapter"
_MISSING = object()
PHASES: tuple[Phase, ...] = ("train", "test")
# How far from the model's own step a wrapper lies. Only the last may hold collectives under XLA.
WITHIN_STEP, AROUND_STEP, OUTSIDE_XLA = range(3)
_class_wrappers: dict[tuple[type, str], list[Wrapper]] = {}


class Adapter:
    """Wraps a model's methods and steps. They still run whatever the class or instance defines.

    Everything is taken off again when the model is next compiled. A `key` tells one owner's
    wrapper from another's, and a second one under the same key is ignored.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._wrappers: dict[str, dict[Hashable, Wrapper]] = {}
        self._undo: list[Callable[[], None]] = []
        self._step_wrappers: dict[Phase, dict[Hashable, tuple[int, StepWrapper]]] = {
            phase: {} for phase in PHASES
        }
        self._step_changes: dict[Hashable, Callable[[Step], Step]] = {}
        self.rewrite: Callable[[Step], Step] | None = None
        self._compilers: dict[Phase, Callable[[Step], Step]] = {}
        self.test_pieces = 1  # into which a memory plan cuts each batch of an evaluation
        self.batch_specs: dict[Phase, Any] = dict.fromkeys(PHASES)  # of virtual workers' data
        self.first_rows: int | None = None  # of a generator that `fit` was given
        self.is_copied = False  # whether this process keeps a copy of the state, for checkpoints
        self.kept: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {}

    @classmethod
    def of(cls, model: keras.Model) -> "Adapter":
        """The model's adapter. Until something is wrapped, the model has no trace of it."""
        return vars(model).get(_ATTRIBUTE) or cls(model)

    def wrap(self, method: str, key: Hashable, wrapper: Wrapper) -> None:
        """Makes `model.method(...)` call `wrapper(the method as it was, ...)`."""
        self._attach()
        self._intercept(method).setdefault(key, wrapper)

    def wraps(self, method: str, key: Hashable) -> bool:
        return key in self._wrappers.get(method, {})

    def call(self, method: str, inner: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`inner(model, ...)` within the method's wrappers, for a call that began before them."""
        wrappers = self._wrappers.get(method, {}).values()
        return nested(functools.partial(inner, self._model), wrappers)(*arguments, **options)

    def wraps_step(self, key: Hashable) -> bool:
        return key in self._step_wrappers["train"]

    def wrap_step(
        self, key: Hashable, wrapper: StepWrapper, phase: Phase = "train", place: int = WITHIN_STEP
    ) -> None:
        """Makes `wrapper(run, batch) -> logs` a part of the step, and so of its trace.

        It takes effect when Keras next makes the function for that phase.
        """
        self._attach()
        self._step_wrappers[phase].setdefault(key, (place, wrapper))

    def change_step(self, key: Hashable, change: Callable[[Step], Step]) -> None:
        """Replaces the `train_step` within its wrappers, in the backend's own signature."""
        self._attach()
        self._step_changes.setdefault(key, change)

    def rewrite_step(self, rewrite: Callable[[Step], Step]) -> None:
        """As `change_step`, for all that is compiled as one. A memory plan does it."""
        self._attach()
        self.rewrite = rewrite

    def compile_step_with(self, compiler: Callable[[Step], Step], phase: Phase) -> None:
        """Where Keras would give XLA the whole step, it runs `compiler(step)` instead."""
        self._attach()
        self._compilers[phase] = compiler

    def keep(
        self, key: str, get_state: Callable[[], Any], set_state: Callable[[Any], None]
    ) -> None:
        """Has checkpoints store JSON that all workers share, and give it back before the rest."""
        self._attach()
        self.kept[key] = get_state, set_state

    def add_hook(self, key: Hashable, hook: Hook, phase: Phase = "train") -> None:
        """Runs `hook(run, iterator) -> logs`, in Python, around each call and the earlier hooks.

        Callbacks see neither the batch nor the moment that a step really ends, and an optimizer
        has no callback at all. A hook lasts as long as the function that Keras has made.
        """
        name = f"{phase}_function"
        if not isinstance(function := getattr(self._model, name), Hooked):
            setattr(self._model, name, function := backend.steps.hooked(self._model, function))
        function.hooks.setdefault(key, hook)

    def remove_hook(self, key: Hashable, phase: Phase = "train") -> None:
        """Takes the hook of `key` away, if it is there."""
        name = f"{phase}_function"
        if isinstance(hooked := getattr(self._model, name), Hooked):
            hooked.hooks.pop(key, None)
            if not hooked.hooks:
                setattr(self._model, name, hooked.function)

    def remake(self) -> None:
        """Makes the functions that Keras has made anew, so that they trace again. Hooks stay."""
        for name in ("train_function", "test_function", "predict_function"):
            if (old := getattr(self._model, name)) is None:
                continue
            getattr(self._model, f"make_{name}")(force=True)
            if isinstance(old, Hooked):
                new = getattr(self._model, name)
                if isinstance(new, Hooked):
                    old.hooks, new = new.hooks | old.hooks, new.function
                old.function = new
                setattr(self._model, name, old)

    def read(self, variables: Sequence[Variable]) -> list[Tensor]:
        """Their values, which hold until the next step. In a hook this is cheap: no sync."""
        for phase in PHASES:
            hooked = getattr(self._model, f"{phase}_function")
            if isinstance(hooked, Hooked) and (values := hooked.read(variables)) is not None:
                return values
        self.sync()
        return [backend.tensors.value_of(variable) for variable in variables]

    def write(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        """Assigns to them. In a hook this is cheap: no sync."""
        for phase in PHASES:
            hooked = getattr(self._model, f"{phase}_function")
            if isinstance(hooked, Hooked) and hooked.write(variables, values):
                return
        self.sync()
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    def sync(self) -> None:
        """Makes the variables current, to be read or assigned, in a hook or a callback."""
        backend.steps.sync(self._model)

    def _attach(self) -> None:
        if _ATTRIBUTE in vars(self._model):
            return
        vars(self._model)[_ATTRIBUTE] = self
        self._intercept("compile")[self] = self._compile
        for phase in PHASES:
            self._intercept(f"make_{phase}_function")[self] = functools.partial(self._make, phase)

    def _intercept(self, method: str) -> dict[Hashable, Wrapper]:
        if method in self._wrappers:
            return self._wrappers[method]
        attributes, inner = vars(self._model), getattr(self._model, method)
        earlier = attributes.get(method, _MISSING)
        wrappers = self._wrappers[method] = {}

        @functools.wraps(inner)
        def outer(*arguments: Any, **options: Any) -> Any:
            return nested(inner, wrappers.values())(*arguments, **options)

        def undo() -> None:
            wrappers.clear()  # which is all, if the user has since wrapped `outer` in turn
            if attributes.get(method) is outer:
                _restore(attributes, method, earlier)

        attributes[method] = outer
        self._undo.append(undo)
        return wrappers

    def _compile(self, run: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        for undo in self._undo:
            undo()
        del vars(self._model)[_ATTRIBUTE]
        return run(*arguments, **options)

    def _make(self, phase: Phase, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
        force = any(given[:1]) or named.get("force")
        model, wrappers = self._model, sorted(self._step_wrappers[phase].values(), key=_first)
        if not wrappers or (getattr(model, f"{phase}_function") is not None and not force):
            return run(*given, **named)
        step = getattr(model, f"{phase}_step")
        for change in self._step_changes.values() if phase == "train" else ():
            step = change(step)
        compiles = model.jit_compile
        compiler = self._compilers.get(phase) if compiles and not model.run_eagerly else None
        is_split = compiler is not None and not backend.steps.CUTS_AT_COLLECTIVES
        inner = [wrapper for place, wrapper in wrappers if place < OUTSIDE_XLA or not is_split]
        step = backend.steps.wrapped(model, step, inner)
        step = self.rewrite(step) if self.rewrite and phase == "train" else step
        if compiler is not None:
            step = nested(compiler(step), [wrapper for _, wrapper in wrappers[len(inner) :]])
            model.jit_compile = False
        try:
            with replaced(model, **{f"{phase}_step": step}):
                return run(*given, **named)
        finally:
            model.jit_compile = compiles


def wrap_class(owner: type, method: str, wrapper: Wrapper) -> None:
    """Makes that method of every instance call `wrapper(the method as it was, instance, ...)`.

    This is for what must be seen before anyone has handed it to us. It lasts for the process, so
    `wrapper` must pass on untouched whatever is none of kerasperf's business.
    """
    wrappers = _class_wrappers.setdefault((owner, method), [])
    if not wrappers:
        inner = getattr(owner, method)

        @functools.wraps(inner)
        def outer(*arguments: Any, **options: Any) -> Any:
            return nested(inner, wrappers)(*arguments, **options)

        vars(outer)["__signature__"] = inspect.signature(inner)  # Keras reads a layer's arguments
        setattr(owner, method, backend.tensors.as_written(outer))
    if wrapper not in wrappers:
        wrappers.append(wrapper)


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Within this, the instance has these attributes. Keras does not track them."""
    own = vars(owner)
    earlier = {name: own.get(name, _MISSING) for name in attributes}
    own.update(attributes)
    try:
        yield
    finally:
        for name, value in earlier.items():
            _restore(own, name, value)


def is_stock(model: keras.Model, name: str = "train_step") -> bool:
    """Whether neither the class nor the instance replaces that method or property of Keras's."""
    return name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)


def _first(pair: tuple[int, object]) -> int:
    return pair[0]


def _restore(attributes: dict[str, Any], name: str, value: object) -> None:
    if value is _MISSING:
        del attributes[name]
    else:
        attributes[name] = value
