"""Learning-rate schedules that Keras lacks."""

from typing import Any

import keras
from keras import ops
from keras.optimizers import schedules

from kerasperf.runtime.errors import check_count


@keras.saving.register_keras_serializable(package="kerasperf")
class WarmUp(schedules.LearningRateSchedule):
    """Rises linearly to a schedule's first value, then follows it, counting from step 0.

        WarmUp(keras.optimizers.schedules.CosineDecay(0.256, 450_000), steps=40_000)

    Args:
        schedule: A Keras schedule, or a constant rate.
        steps: The updates that the rise takes.
    """

    def __init__(self, schedule: Any, steps: int) -> None:
        check_count("steps", steps, minimum=0)
        self.schedule = schedule
        self.steps = steps

    def __call__(self, step: Any) -> Any:
        rising = self._rate(0) * (ops.cast(step, "float32") + 1) / max(self.steps, 1)
        return ops.where(ops.less(step, self.steps), rising, self._rate(step))

    def _rate(self, step: Any) -> Any:
        rate = self.schedule(step) if callable(self.schedule) else self.schedule
        return ops.cast(rate, "float32")

    def get_config(self) -> dict[str, Any]:
        return {"schedule": keras.saving.serialize_keras_object(self.schedule), "steps": self.steps}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "WarmUp":
        return cls(keras.saving.deserialize_keras_object(config["schedule"]), config["steps"])


@keras.saving.register_keras_serializable(package="kerasperf")
class InverseSquareRoot(schedules.LearningRateSchedule):
    """Holds `peak` for `steps` updates, then falls with the square root of the step.

    Inside a `WarmUp` of as many steps, it is the Transformer's schedule.
    """

    def __init__(self, peak: float, steps: int) -> None:
        check_count("steps", steps)
        self.peak = peak
        self.steps = steps

    def __call__(self, step: Any) -> Any:
        return self.peak * ops.rsqrt(ops.maximum((ops.cast(step, "float32") + 1) / self.steps, 1.0))

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps}


@keras.saving.register_keras_serializable(package="kerasperf")
class PolynomialDecay(schedules.LearningRateSchedule):
    """Falls as `(1 - step / decay_steps) ** power` to `end_learning_rate`, and stays there.

    Under XLA, Keras's class of this name can give NaN from its last step on when the power is a
    fraction, since the base is rounded to just below 0.

        WarmUp(PolynomialDecay(0.02, 100_000, end_learning_rate=1e-5, power=2), steps=1000)
    """

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: int,
        end_learning_rate: float = 0.0,
        power: float = 1.0,
    ) -> None:
        check_count("decay_steps", decay_steps)
        self.initial_learning_rate = initial_learning_rate
        self.decay_steps = decay_steps
        self.end_learning_rate = end_learning_rate
        self.power = power

    def __call__(self, step: Any) -> Any:
        left = ops.maximum(self.decay_steps - ops.cast(step, "float32"), 0.0) / self.decay_steps
        span = self.initial_learning_rate - self.end_learning_rate
        return span * ops.power(left, self.power) + self.end_learning_rate

    def get_config(self) -> dict[str, Any]:
        own = ("initial_learning_rate", "decay_steps", "end_learning_rate", "power")
        return {argument: getattr(self, argument) for argument in own}
