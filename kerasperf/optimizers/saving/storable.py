"""The side of `DistributedOptimizer` that saves and loads, as stock Keras's optimizers do."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.optimizers.binding import Step, computes_in_float16
from kerasperf.optimizers.forwarding import Forwarding
from kerasperf.optimizers.inner import innermost
from kerasperf.optimizers.saving import weights_file
from kerasperf.optimizers.update.loss_scale import SETTINGS, LossScale, StockScale
from kerasperf.optimizers.update.state import State
from kerasperf.optimizers.update.update import Update
from kerasperf.runtime.notices import notice

OPTIONS = (*SETTINGS, "sparse", "compression", "accumulation_steps", "shard_optimizer")


class Storable(Forwarding):
    """Its subclass sets these attributes."""

    _state: State
    _scaler: LossScale
    _update: Update
    _scales: bool | None  # whether it scales the loss; None until "auto" has decided
    _bound: Callable[[], keras.Model | None]

    def bind(self, model: keras.Model) -> None:
        super().bind(model)
        self._bound = weakref.ref(model)
        if getattr(model, "optimizer", None) is self:
            Adapter.of(model).wrap("save", Storable, functools.partial(_save, model))

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the values of its `variables`, or of those that stock Keras would have."""
        inner = self.inner_optimizer
        extra = len(weights) - len(inner.variables)
        is_stock, shards = extra in (0, weights_file.SCALER_VARIABLES), self._update.shards
        if is_stock and shards.layout is None:
            inner.set_weights(weights[extra:])
        else:
            variables = inner.variables if is_stock else self.variables
            with shards.loading():
                for variable, weight in zip(variables, weights[extra * is_stock :], strict=True):
                    variable.assign(weight)
        if is_stock:
            self._start_from_stock(StockScale(*weights[2:4]) if extra else None)

    def save_own_variables(self, store: Any) -> None:
        scale = self._stock_scale()
        scale = scale if isinstance(scale, StockScale) else None
        with self._update.shards.saving():
            weights_file.save(store, self, innermost(self), self._state, scale)

    def load_own_variables(self, store: Any) -> None:
        with self._update.shards.loading():
            weights_file.load(store, self, innermost(self), self._state, self._start_from_stock)

    def get_config(self) -> dict[str, Any]:
        model = self._bound()
        is_for_all = not self.built and model and getattr(model, "optimizer", None) is self
        trained = model.trainable_variables if model and is_for_all else self._state.trained
        return self._config_for(trained, {option: getattr(self, option) for option in OPTIONS})

    def _stock_scale(self) -> StockScale | float | None:
        """The loss scale as stock Keras would have it: changing, fixed or none."""
        model, scales = self._bound(), self._scales
        if scales is None:
            scales = computes_in_float16(None if model is None else Step(model))
        return self._scaler.as_stock(self._state) if scales else None

    def _start_from_stock(self, scale: StockScale | None) -> None:
        """Makes its own state suit an inner optimizer that has been given stock Keras's."""
        self._update.empty_window()
        self._state.skipped_in_a_row.assign(0)
        self._state.steps.assign(int(self.iterations) * self.accumulation_steps)
        if scale is not None:
            self._scaler.take_over(self._state, scale)


def _save(
    model: keras.Model, run: Callable[..., Any], filepath: Any, *given: Any, **named: Any
) -> Any:
    """The legacy format names the optimizer's class, and has no room for ours beside it."""
    if not str(filepath).endswith((".h5", ".hdf5")):
        return run(filepath, *given, **named)
    if model.optimizer._update.shards.layout is not None:
        notice(f"{filepath} has no room for a sharded optimizer's state. A .keras file has.")
        named = {**named, "include_optimizer": False}
    with replaced(model, optimizer=model.optimizer.inner_optimizer):
        return run(filepath, *given, **named)
