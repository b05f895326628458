"""`kp.DistributedOptimizer`: loss scaling, accumulation and the exchange around any optimizer."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops
from keras.optimizers import Optimizer

from kerasperf import backend
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute.exchange.exchange import COMPRESSIONS, ROUTES
from kerasperf.distribute.replicas import name_of
from kerasperf.optimizers.batch.step import Step, is_probing
from kerasperf.optimizers.binding import computes_in_float16, step_of
from kerasperf.optimizers.held import optimizers_of
from kerasperf.optimizers.inner import plain, settings_with
from kerasperf.optimizers.masters.averages import rounding_averages
from kerasperf.optimizers.masters.masters import float32_slots
from kerasperf.optimizers.masters.moving_statistics import build_statistics_wide, widen_statistics
from kerasperf.optimizers.saving import compile_config
from kerasperf.optimizers.saving.storable import OPTIONS as OPTIONS, Storable
from kerasperf.optimizers.shards.shards import wrapper_that_cut
from kerasperf.optimizers.update import scalers
from kerasperf.optimizers.update.driver import Driver
from kerasperf.optimizers.update.loss_scale import SETTINGS, LossScale, StockScale
from kerasperf.optimizers.update.state import State
from kerasperf.optimizers.update.update import Update
from kerasperf.runtime.errors import InputError, check_choice, check_count
from kerasperf.runtime.notices import notice

_as_written = backend.tensors.as_written
_WATCHED = (
    *(*SETTINGS, "accumulation_steps", "shard_optimizer"),
    *("gradient_accumulation_steps", "loss_scale_factor"),
)


# A subclass of Keras's loss scaler, since `compile` would wrap anything else in a second one.
@keras.saving.register_keras_serializable(package="kerasperf")
class DistributedOptimizer(Storable, keras.optimizers.LossScaleOptimizer):
    """Makes a Keras optimizer safe in float16 and correct on many workers.

    An update scales the loss, accumulates, densifies, averages over the workers, unscales, makes
    one finite decision for the whole job, and then lets `optimizer` clip and apply. An update
    that is not finite is skipped whole: weights, slots, schedule and EMA stay as they were. A
    16-bit weight is updated through a float32 master copy, with float32 slots.

        model.compile(kp.DistributedOptimizer(keras.optimizers.Adam(1e-3)), loss="mse")

    Args:
        optimizer: Any Keras optimizer, or its name. Its settings, such as `clipnorm`, can be read
            and set through this one. A `LossScaleOptimizer` passes on its settings and scale.
        loss_scale: "auto" (dynamic if any layer computes in float16, else none), "dynamic",
            "logmax", a fixed number, or None.
        sparse: How sparse gradients travel: "dense", "gather", or "auto" for the route that
            moves fewer bytes. The result is the same.
        compression: "float16" halves the bytes exchanged.
        accumulation_steps: The micro-batches in one update.
        shard_optimizer: With True, each worker of a job keeps and updates only its share of the
            optimizer's state. With "auto", they do so if memory is short.
        min_loss_scale: The floor of a changing scale; 2**-24 by default.
        max_loss_scale: Its ceiling; by default 2**24, and 2**14 for "logmax".
        max_consecutive_skips: This many skipped updates in a row raise
            `NonFiniteGradientsError`. While its loss is finite, `fit` first tries lower scales.
        initial_scale: Where a changing scale starts; by default 2**15, and 1 for "logmax".
        dynamic_growth_steps: The good updates after which "dynamic" doubles; 2,000 by default.
    """

    def __init__(
        self,
        optimizer: Optimizer | str,
        loss_scale: str | float | None = "auto",
        sparse: str = "auto",
        compression: str | None = None,
        accumulation_steps: int = 1,
        *,
        shard_optimizer: bool | str = "auto",
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = None,
        max_consecutive_skips: int = 50,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        name: str | None = None,
    ) -> None:
        check_choice("sparse", sparse, ROUTES)
        check_choice("compression", compression, COMPRESSIONS)
        check_count("accumulation_steps", accumulation_steps)
        _check_sharding(shard_optimizer)
        inner, theirs = _unwrap(optimizer)
        if wrapper_that_cut(inner) is not None:
            raise InputError(
                "`optimizer` has only this worker's shard of its state. To go on with that, "
                "compile with `model.optimizer`. For other options, make a new optimizer."
            )
        loss_scale, accumulation_steps = settings_with(inner, loss_scale, int(accumulation_steps))
        goes_on = theirs is not None and theirs.built and initial_scale is None
        if theirs is not None and loss_scale in ("auto", "dynamic"):
            loss_scale, initial_scale = "dynamic", initial_scale or theirs.initial_scale
            dynamic_growth_steps = dynamic_growth_steps or theirs.dynamic_growth_steps
        scaler = LossScale(
            loss_scale=loss_scale,
            min_loss_scale=min_loss_scale,
            max_loss_scale=max_loss_scale,
            initial_scale=initial_scale,
            dynamic_growth_steps=dynamic_growth_steps,
            max_consecutive_skips=max_consecutive_skips,
        )
        with plain(inner):  # or Keras would clear its `loss_scale_factor` for good
            super().__init__(inner, name=name)
        self._scales = None if loss_scale == "auto" else loss_scale is not None
        self._loss_was_scaled = self._scale_was_read = False
        self._state, self._scaler = State(self, scaler.rule.initial), scaler
        self._update = Update(self, self._state, scaler)
        self._driver = Driver(self._update, self._state, scaler)
        self._bound = lambda: None
        own = {"sparse": sparse, "compression": compression, **scaler.settings}
        self._forward(**own, accumulation_steps=accumulation_steps, shard_optimizer=shard_optimizer)
        if goes_on:
            scale = StockScale(int(theirs.step_counter), float(theirs.dynamic_scale))
            scaler.take_over(self._state, scale)

    def __setattr__(self, name: str, value: Any) -> None:
        """Also acts on those settings that the constructor has made something of."""
        is_change = name in _WATCHED and "_forwards" in vars(self) and value != getattr(self, name)
        if is_change and name in SETTINGS:
            self._scaler.change(**{name: value})
            self.__dict__.update(self._scaler.settings)
            if name == "loss_scale":
                self._scales = None if value == "auto" else value is not None
            if name == "loss_scale" or not self.built:
                self._state.scale.assign(self.initial_scale)
            return
        if is_change and name == "accumulation_steps":
            check_count(name, value)
            if self.built:
                raise InputError("Accumulation cannot change once the optimizer is built.")
        elif is_change and name == "shard_optimizer":
            _check_sharding(value)
            if self.built:
                raise InputError("`shard_optimizer` cannot change once the optimizer is built.")
        elif is_change and name == "gradient_accumulation_steps":
            self.accumulation_steps = value or 1
        elif is_change:
            self.loss_scale = value or "auto"
        super().__setattr__(name, value)

    @property
    def current_loss_scale(self) -> float | Tensor:
        """The factor on the next loss: a float, or a tensor in a step that is being traced."""
        self._scale_was_read = True
        scales = computes_in_float16(None) if self._scales is None else self._scales
        if backend.tensors.is_tracing():
            self._loss_was_scaled = True  # a traced step that reads it multiplies by it
            return self._scale() if scales else ops.convert_to_tensor(1.0, "float32")
        self._driver.sync()
        return float(self._state.scale) if scales else 1.0

    dynamic_scale = current_loss_scale  # its name in Keras's class

    @property
    def skipped_steps(self) -> int | Tensor:
        """How many updates were skipped: an int, or a tensor in a step that is being traced."""
        if backend.tensors.is_tracing():
            return backend.tensors.value_of(self._state.skipped)
        self._driver.sync()
        return int(self._state.skipped)

    @property
    def iterations(self) -> Variable:
        """How many updates were applied."""
        with plain(self.inner_optimizer):
            return self.inner_optimizer.iterations

    @property
    def steps_in_update(self) -> int:
        """The steps that make one update: `accumulation_steps`, times a memory plan's pieces."""
        return self.accumulation_steps * self._state.pieces

    def bind(self, model: keras.Model) -> None:
        build_statistics_wide()
        widen_statistics(model)
        super().bind(model)
        self._driver.bind(model)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        with rounding_averages(self.inner_optimizer):
            super().finalize_variable_values(var_list)

    def exchange_report(self) -> dict[str, Any] | None:
        """What this worker's exchanges have cost, or None if there has been none.

        Returns:
            `exchanges`; `bytes` received; `waiting_seconds` for the slowest worker;
            `transfer_seconds` after that; `sending_seconds`, which adds the time in which waves
            left during the backward pass; and `routes`, how often each sparse variable took each.
            `gathered_bytes` is the part of `bytes` that travelled as rows, and
            `gathered_bytes_if_dense` what the dense route would have sent for those.
        """
        return self._driver.workers.report()

    @_as_written
    def scale_loss(self, loss: Tensor) -> Tensor:
        """Multiplies the loss by the scale. A custom step calls this before it differentiates."""
        self._loss_was_scaled = True
        if not self._decide_scaling(loss):
            return loss
        is_double = keras.backend.standardize_dtype(getattr(loss, "dtype", "float32")) == "float64"
        wide = "float64" if is_double else "float32"
        return ops.cast(loss, wide) * ops.cast(self._scale(), wide)

    @_as_written
    def build(self, var_list: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = list(var_list)
        check_trainable(variables)
        if self._scales is None and (step := step_of(self)) and computes_in_float16(step):
            self._scales = True
        self._state.build(variables, accumulates=self.accumulation_steps > 1)
        inner, shards = self.inner_optimizer, self._update.shards
        # Cutting reads the slots, so none may be left for a trace to create.
        cuts = shards.are_in_use and all(map(backend.tensors.has_value, variables))
        with backend.tensors.untraced() if cuts else contextlib.nullcontext():
            with plain(inner), float32_slots(inner, variables):
                self._build_both(variables)
            if cuts:
                shards.cut(are_alike=False)

    def stateless_apply(
        self,
        optimizer_variables: Sequence[Tensor],
        grads: Sequence[Tensor],
        trainable_variables: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """`apply` on values, for JAX. Keras's loss scaler has one that goes its own way."""
        return Optimizer.stateless_apply(self, optimizer_variables, grads, trainable_variables)

    @_as_written
    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        """Takes one micro-batch's gradients of the scaled loss."""
        if not len(grads) or is_probing():
            return
        if backend.steps.strategy_replicas() is not None:
            raise InputError(
                "DistributedOptimizer does not run under a tf.distribute strategy. Start one "
                "process for each device instead: kerasperf launch --workers=N script.py"
            )
        if trainable_variables is None and not self.built:
            raise ValueError("Pass the variables with the gradients, or call `build` first.")
        given = self._state.trained if trainable_variables is None else trainable_variables
        variables, step = list(given), step_of(self)
        self.build(variables)
        scaled = self._carry_scale(step)
        self._driver.apply(grads, variables, step, scaled=scaled)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Tensor, Any]]) -> Any:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def _decide_scaling(self, loss: Tensor = None) -> bool:
        if self._scales is None:
            self._scales = computes_in_float16(step_of(self), loss)
        return self._scales

    def _scale(self) -> Tensor:
        scale = self._state.scale
        is_fixed = isinstance(self._scaler.rule, scalers.Static)
        if not is_fixed and backend.tensors.is_frozen_in_trace(scale):
            raise InputError(
                "The loss scale would be compiled in as a constant. Pass the optimizer's values "
                "to the jitted function, and scale the loss within keras.StatelessScope("
                "list(zip(optimizer.variables, values)))."
            )
        return backend.tensors.value_of(scale)

    def _carry_scale(self, step: Step | None) -> bool:
        """Whether the gradients that have come are those of a scaled loss."""
        if not self._decide_scaling():
            return False
        cure = "Before the gradients are taken, add: loss = {}optimizer.scale_loss(loss)"
        if not self._loss_was_scaled and step is not None:
            notice(
                f"the train_step of {type(step.model).__name__} does not scale its loss, so small "
                f"float16 gradients may vanish. {cure.format('self.')}"
            )
            return False
        if not (self._loss_was_scaled or self._scale_was_read):
            notice(
                "DistributedOptimizer divides gradients by its loss scale, but no loss has been "
                f"scaled. {cure.format('')}"
            )
        return True


compile_config.install(DistributedOptimizer, DistributedOptimizer._stock_scale)


def driver_of(optimizer: DistributedOptimizer) -> Driver:
    """The optimizer's inner workings, for the rest of this package."""
    return optimizer._driver


def distributed_in(model: keras.Model) -> list[DistributedOptimizer]:
    """Those that the model holds, as a GAN does two."""
    return [one for one in optimizers_of(model) if isinstance(one, DistributedOptimizer)]


def counters_of(optimizer: DistributedOptimizer) -> tuple[State, bool]:
    """The variables that count its steps and skips, and whether it uses their scale so far."""
    return optimizer._state, bool(optimizer._scales)


def check_trainable(variables: Iterable[Variable]) -> None:
    """Refuses weights that cannot be trained safely."""
    for variable in variables:
        if getattr(variable, "overwrite_with_gradient", False):
            raise InputError(
                f"`{name_of(variable)}` is overwritten by its gradient, as in float8 training. "
                "DistributedOptimizer cannot average or unscale such a variable."
            )


def _check_sharding(value: object) -> None:
    if not isinstance(value, bool) and value != "auto":
        raise InputError(f'`shard_optimizer` must be "auto", True or False. Received: {value!r}.')


def _unwrap(optimizer: Optimizer | str) -> tuple[Optimizer, Any]:
    """The optimizer, and Keras's loss scaler if it came in one."""
    found = keras.optimizers.get(optimizer)
    if found is None or isinstance(found, DistributedOptimizer):
        raise InputError(
            f"`optimizer` must be a plain Keras optimizer. Received: {type(found).__name__}."
        )
    is_scaler = isinstance(found, keras.optimizers.LossScaleOptimizer)
    return (found.inner_optimizer, found) if is_scaler else (found, None)
