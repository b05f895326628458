"""An L2 penalty that acts on the gradients alone, for recipes that put one in the loss."""

import re
from typing import Any

import keras

from kerasperf.optimizers.wrapper import Wrapper


@keras.saving.register_keras_serializable(package="kerasperf")
class WithL2(Wrapper):
    """Trains as if the loss held `coefficient * sum(weights**2) / 2`, and leaves the loss as it is.

    Args:
        optimizer: What clips and applies the sum.
        coefficient: The penalty's weight.
        exclude: A regular expression. Variables whose path has a match are spared.
    """

    def __init__(
        self, optimizer: Any, coefficient: float, exclude: str, name: str = "WithL2"
    ) -> None:
        super().__init__(optimizer, name, coefficient=coefficient, exclude=exclude)

    def _pass_on(self, gradients: list[Any], variables: list[Any]) -> None:
        pairs = zip(gradients, variables, strict=True)
        summed = [None if g is None else self.with_penalty(g, v) for g, v in pairs]
        self.inner_optimizer.apply(summed, variables)

    def with_penalty(self, gradient: Any, variable: Any) -> Any:
        if re.search(self.exclude, variable.path):
            # In a `tf.cond`, Keras refuses a mix of the branch's tensors and those from outside.
            return keras.ops.copy(gradient)
        return gradient + self.coefficient * variable
