"""Adam that leaves alone the rows of a table that a step did not look up."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Rule
from kerasperf.optimizers.lazy import LazyOptimizer, checked, checked_epsilon


@keras.saving.register_keras_serializable(package="kerasperf")
class LazyAdam(LazyOptimizer):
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
        super().__init__(learning_rate, lr, decay, name=name, **kwargs)
        self.beta_1 = checked("beta_1", beta_1, below=1)
        self.beta_2 = checked("beta_2", beta_2, below=1)
        self.epsilon = checked_epsilon(epsilon)
        self.amsgrad = amsgrad

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._momentums, self._velocities = self.add_optimizer_variables(
            variables, ["momentum", "velocity"]
        )
        if self.amsgrad:
            self._velocity_hats = self.add_optimizer_variables(variables, "velocity_hat")

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if not (self._is_lazy(variable) or self.amsgrad):
            rate = self._rate(learning_rate, variable.dtype)
            if backend.tensors.fused_adam(self, gradient, variable, rate):
                return
        state, rule = self.step_of(variable, learning_rate)
        self._update(state, gradient, rule)

    def step_of(self, variable: Any, learning_rate: Any) -> tuple[list[Any], Rule]:
        """The variable with its slots, and the rule that takes any of their rows a step on."""
        index = self._get_variable_index(variable)
        state = [variable, self._momentums[index], self._velocities[index]]
        if self.amsgrad:
            state.append(self._velocity_hats[index])
        rate = self._rate(learning_rate, variable.dtype)
        return state, functools.partial(self._advanced, rate=rate)

    def _advanced(self, state: list[Any], gradient: Any, rate: Any) -> list[Any]:
        """The weights and moments after one step of Adam."""
        weights, momentum, velocity, *largest = state
        step = ops.cast(self.iterations + 1, gradient.dtype)
        betas = (ops.convert_to_tensor(beta, gradient.dtype) for beta in (self.beta_1, self.beta_2))
        power_1, power_2 = (ops.power(beta, step) for beta in betas)
        momentum = momentum + (gradient - momentum) * (1 - self.beta_1)
        velocity = velocity + (gradient * gradient - velocity) * (1 - self.beta_2)
        largest = [ops.maximum(so_far, velocity) for so_far in largest]
        divisor = ops.sqrt(largest[0] if largest else velocity) + self.epsilon
        rate = rate * ops.sqrt(1 - power_2) / (1 - power_1)
        return [weights - rate * momentum / divisor, momentum, velocity, *largest]

    def get_config(self) -> dict[str, Any]:
        own = ("beta_1", "beta_2", "epsilon", "amsgrad", "decay")
        return super().get_config() | {argument: getattr(self, argument) for argument in own}
