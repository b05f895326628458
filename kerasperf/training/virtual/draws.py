"""Gives each virtual worker's step random draws that follow from its place in the run alone."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import wrap_class
from kerasperf.backend.interface.steps import Phase
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job, replicas
from kerasperf.distribute.sharding.draws import mixed
from kerasperf.runtime.errors import InputError

_STRIDES = {"train": 1_640_531_527, "test": 1_013_904_223}  # odd, so that no seed recurs
_drawn_from: contextvars.ContextVar[list[Variable] | None] = contextvars.ContextVar(
    "drawn from", default=None
)


class Draws:
    """Those of one phase's step. It leaves the layers' seeds as it found them."""

    def __init__(self, model: keras.Model, phase: Phase) -> None:
        self._model, self._stride = model, _STRIDES[phase]
        self._unseeded: keras.random.SeedGenerator | None = None

    def prepare(self) -> None:
        """Is called before the step is traced. On JAX no step can draw without a seed."""
        wrap_class(keras.random.SeedGenerator, "next", _noted)
        if backend.steps.ASSIGNS_IN_PLACE and self._unseeded is None:
            self._unseeded = keras.random.SeedGenerator(mixed(internals.global_seed().numpy()[0]))

    @contextlib.contextmanager
    def of_worker(self, index: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Lies around the step. `index` is given any of its tensors, and numbers its batch."""
        seeds = self._seeds()
        bases = list(map(backend.tensors.value_of, seeds))
        number = index(bases[0]) if seeds else None
        for seed, base in zip(seeds, bases, strict=True):
            first = base[0] + ops.cast(number, seed.dtype) * self._stride
            seed.assign(ops.stack([first, ops.zeros_like(first)]))
        used: list[Variable] = []
        with contextlib.ExitStack() as stack:
            stack.callback(_drawn_from.reset, _drawn_from.set(used))
            if self._unseeded is not None:
                stack.enter_context(internals.drawing_from(self._unseeded))
            yield
        for seed, base in zip(seeds, bases, strict=True):
            seed.assign(base)
        if job.is_exact():
            self._refuse_other_sources(used)

    def _seeds(self) -> list[Variable]:
        return replicas.seeds_of(self._model) + ([self._unseeded.state] if self._unseeded else [])

    def _refuse_other_sources(self, used: list[Variable]) -> None:
        is_foreign = not set(map(id, used)) <= set(map(id, self._seeds()))
        source = "a SeedGenerator that no layer holds" if is_foreign else None
        if source := source or backend.steps.stateful_draw():
            raise InputError(
                f"The step of {self._model.name} draws random numbers with {source}, which "
                "virtual workers cannot repeat. Use keras.random, with no seed or with a "
                "SeedGenerator that is an attribute of a layer."
            )


def _noted(draw: Callable[..., Tensor], generator: Any, *given: Any, **named: Any) -> Tensor:
    if (used := _drawn_from.get()) is not None:
        used.append(generator.state)
    return draw(generator, *given, **named)
