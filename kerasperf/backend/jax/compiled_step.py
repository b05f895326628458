"""`interface.measuring.CompiledStep`, for JAX. `step_of` is its one look into Keras."""

import functools
import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import keras
from jax.extend import core

from kerasperf.backend.interface.measuring import Product
from kerasperf.backend.interface.steps import Batch, Step
from kerasperf.backend.jax import products, staging
from kerasperf.backend.jax.batches import batches_in
from kerasperf.backend.jax.steps import state_of

_COMPILED = "/jax/core/compile/backend_compile_duration"


class CompiledStep:
    def __init__(self, model: keras.Model) -> None:
        self._model, self._compilations = model, _compilations()
        self._call = getattr(model.train_function, "function", model.train_function)  # unhooked
        self._step = step_of(model)

    def compilations(self) -> int:
        return self._compilations.count

    def products(self, batch: Batch) -> tuple[list[Product], float]:
        trace = self._trace(batch)
        found = [] if trace is None else list(products.in_trace(trace))
        if trace is None or not math.isfinite(sum(product.flops for product in found)):
            return [], math.nan
        return found, sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(batch))

    def rerun(self, element: Batch) -> Callable[[], None] | None:
        trace = self._trace(batches_in(self._model, element, values=False)[0])
        if trace is None or trace.effects or staging.has_outside(trace):
            return None
        state = jax.tree.map(jnp.copy, state_of(self._model))

        def run() -> None:
            nonlocal state
            _, state = jax.block_until_ready(self._call(state, iter([element])))

        return run

    def _trace(self, batch: Batch) -> core.ClosedJaxpr | None:
        """The trace that the step has made for such a batch. JAX has kept it."""
        if isinstance(self._step, jax.stages.Wrapped):
            return self._step.trace(state_of(self._model), batch).jaxpr
        return getattr(self._step, "traces", {}).get(staging.signature_of((batch,)))


def step_of(model: keras.Model) -> Step | None:
    """The step on one batch that Keras's `train_function` calls, unless it has moved."""
    function = getattr(model.train_function, "function", model.train_function)  # unhooked
    if not inspect.isfunction(function):
        return None
    return inspect.getclosurevars(function).nonlocals.get("step_function")


class _Compilations:
    """Counts those of the whole process: a step may be many programs, or run op by op."""

    count = 0

    def __call__(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == _COMPILED


@functools.cache
def _compilations() -> _Compilations:
    jax.monitoring.register_event_duration_secs_listener(counter := _Compilations())
    return counter
