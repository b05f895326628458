"""Adam that leaves alone the rows of a table that a step did not look up."""

import types
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops

from kerasperf.runtime.errors import InputError


@keras.saving.register_keras_serializable(package="kerasperf")
class LazyAdam(keras.optimizers.Optimizer):
    """Adam in which a sparse gradient updates only its own rows, and only their moments.

    Under plain Adam a rare token's row drifts on for many steps after each use. A dense gradient
    gets plain Adam. The arguments and results are those of `tfa.optimizers.LazyAdam`.

        model.compile(kp.optimizers.LazyAdam(1e-3), loss=...)

    Inside a `DistributedOptimizer` the rows of a sparse gradient are those that are not all
    zero after the exchange, whichever route it took.

    Args:
        learning_rate: A number or a schedule.
        beta_1: The decay of the gradient's mean.
        beta_2: The decay of its square's mean.
        epsilon: Added to the root of that mean.
        amsgrad: Whether to divide by the largest such mean so far.
        lr: The older name of `learning_rate`, which it overrides.
        decay: Divides the rate by `1 + decay * iterations`.
        **kwargs: What every Keras optimizer takes. `weight_decay` acts on all rows.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        *,
        lr: Any = None,
        decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if not 0 <= decay < float("inf"):
            raise InputError(f"`decay` must be at least 0 and finite. Received: {decay}.")
        learning_rate = learning_rate if lr is None else lr
        super().__init__(learning_rate=learning_rate, name=name, **kwargs)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.amsgrad = amsgrad
        self.decay = float(decay)
        # In a list attribute, Keras would take the model's variables for the optimizer's own.
        self._model_variables = types.SimpleNamespace(all=[], marked=[], sliced=[])

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._model_variables.all = list(variables)
        self._momentums, self._velocities = self.add_optimizer_variables(
            variables, ["momentum", "velocity"]
        )
        if self.amsgrad:
            self._velocity_hats = self.add_optimizer_variables(variables, "velocity_hat")

    def mark_sparse(self, variables: Iterable[Any]) -> None:
        """Names the variables whose gradients were sparse before they were made dense.

        Until the next call, their all-zero rows are left alone.
        """
        self._model_variables.marked = list(variables)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        # Keras's own clipping and accumulation may make a gradient dense on its way to us.
        known = self._model_variables
        variables = known.all if trainable_variables is None else list(trainable_variables)
        known.sliced = [v for g, v in zip(grads, variables, strict=False) if _is_slices(g)]
        super().apply(grads, None if trainable_variables is None else variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        state = [variable, self._momentums[index], self._velocities[index]]
        if self.amsgrad:
            state.append(self._velocity_hats[index])
        rate = ops.cast(learning_rate, variable.dtype)
        if self.decay:
            rate = rate / (1 + self.decay * ops.cast(self.iterations, variable.dtype))
        sparse = [*self._model_variables.marked, *self._model_variables.sliced]
        is_lazy = index in map(self._get_variable_index, sparse)
        if _is_slices(gradient):
            self._update_slices(state, gradient, rate)
        elif is_lazy or self.amsgrad or keras.backend.backend() != "tensorflow":
            self._update_dense(state, ops.cast(gradient, variable.dtype), rate, is_lazy)
        else:
            self._update_fused(state, ops.cast(gradient, variable.dtype), rate)

    def _powers(self, dtype: Any) -> list[Any]:
        step = ops.cast(self.iterations + 1, dtype)
        betas = (ops.convert_to_tensor(beta, dtype) for beta in (self.beta_1, self.beta_2))
        return [ops.power(beta, step) for beta in betas]

    def _advanced(self, state: list[Any], gradient: Any, rate: Any) -> list[Any]:
        """The weights and moments after one step of Adam."""
        weights, momentum, velocity, *largest = state
        power_1, power_2 = self._powers(gradient.dtype)
        momentum = momentum + (gradient - momentum) * (1 - self.beta_1)
        velocity = velocity + (gradient * gradient - velocity) * (1 - self.beta_2)
        largest = [ops.maximum(so_far, velocity) for so_far in largest]
        divisor = ops.sqrt(largest[0] if largest else velocity) + self.epsilon
        rate = rate * ops.sqrt(1 - power_2) / (1 - power_1)
        return [weights - rate * momentum / divisor, momentum, velocity, *largest]

    def _update_dense(self, state: list[Any], gradient: Any, rate: Any, is_lazy: bool) -> None:
        old = [ops.convert_to_tensor(part) for part in state]
        new = self._advanced(old, gradient, rate)
        if is_lazy:
            row_axes = tuple(range(1, len(gradient.shape)))
            used = ops.not_equal(gradient, 0)
            used = ops.any(used, axis=row_axes, keepdims=True) if row_axes else used
            new = [ops.where(used, *pair) for pair in zip(new, old, strict=True)]
        for part, value in zip(state, new, strict=True):
            self.assign(part, value)

    def _update_fused(self, state: list[Any], gradient: Any, rate: Any) -> None:
        """Plain Adam in one kernel, which passes over memory once."""
        import tensorflow as tf

        power_1, power_2 = self._powers(gradient.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=state[0].handle,
            m=state[1].handle,
            v=state[2].handle,
            beta1_power=power_1,
            beta2_power=power_2,
            lr=rate,
            beta1=tf.constant(self.beta_1, gradient.dtype),
            beta2=tf.constant(self.beta_2, gradient.dtype),
            epsilon=tf.constant(self.epsilon, gradient.dtype),
            grad=gradient,
        )

    def _update_slices(self, state: list[Any], gradient: Any, rate: Any) -> None:
        """Updates the named rows alone.

        Every copy of a repeated row gets the copies' sum, and writes the same result. Dropping
        the copies instead would make shapes depend on the data.
        """
        import tensorflow as tf

        order = tf.argsort(gradient.indices, stable=True)
        rows = tf.gather(gradient.indices, order)
        groups = tf.cumsum(tf.cast(rows != tf.concat([rows[:1], rows[:-1]], 0), "int32"))
        values = tf.cast(tf.gather(gradient.values, order), state[0].dtype)
        sums = tf.gather(tf.math.unsorted_segment_sum(values, groups, tf.size(rows)), groups)
        old = [tf.gather(ops.convert_to_tensor(part), rows) for part in state]
        for part, value in zip(state, self._advanced(old, sums, rate), strict=True):
            self.assign(part, tf.IndexedSlices(value, rows))

    def get_config(self) -> dict[str, Any]:
        own = ("beta_1", "beta_2", "epsilon", "amsgrad", "decay")
        return super().get_config() | {argument: getattr(self, argument) for argument in own}


def _is_slices(gradient: Any) -> bool:
    if keras.backend.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return isinstance(gradient, tf.IndexedSlices)
