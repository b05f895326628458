"""What `kp.compile` adds to a model's train and test steps: weights, and XLA in a job."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kerasperf.distribute import job
from kerasperf.optimizers.distributed import DistributedOptimizer, update_of
from kerasperf.optimizers.update import Gradients
from kerasperf.runtime.notices import notice

Logs = dict[str, Any]


class Steps:
    """Wraps the steps of one model. They still run the model's own code."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._around_exchange = False

    def install(self) -> None:
        self._model.train_step = self.train_step
        self._model.test_step = self.test_step
        self._model.make_train_function = self.make_train_function

    def make_train_function(self, force: bool = False) -> Any:
        """In a job, moves XLA from around the whole step to either side of the exchange."""
        model = self._model
        compiled = model.jit_compile
        exchanges = job.size() > 1 and isinstance(model.optimizer, DistributedOptimizer)
        self._around_exchange = bool(compiled and exchanges and self._is_stock("train_step"))
        if not (compiled and exchanges):
            return type(model).make_train_function(model, force)
        if not self._around_exchange:
            notice(
                f"{type(model).__name__} has its own train_step, which runs without XLA in a job "
                "because the exchange cannot be compiled. To keep XLA, override compute_loss "
                "instead."
            )
        model.jit_compile = False
        try:
            return type(model).make_train_function(model, force)
        finally:
            model.jit_compile = compiled

    def train_step(self, data: Any) -> Logs:
        optimizer = self._model.optimizer
        if not isinstance(optimizer, DistributedOptimizer):  # the user has compiled it anew
            return self._run("train_step", data)
        update = update_of(optimizer)
        with update.weighted(self._weight_of(data, "train_step")):
            if not self._around_exchange:
                return self._run("train_step", data)
            collected: list[Gradients] = []

            def forward_and_backward(data: Any) -> tuple[Logs, list[Any]]:
                with update.deferred() as found:
                    logs = self._run("train_step", data)
                collected[:] = found
                return logs, [gradients.dense for gradients in found]

            compiled = tf.function(forward_and_backward, jit_compile=True, autograph=False)
            logs, tensors = compiled(data)
            for gradients, dense in zip(collected, tensors, strict=True):
                update.finish(dataclasses.replace(gradients, dense=dense), xla=True)
            return logs

    def test_step(self, data: Any) -> Logs:
        return self._run("test_step", data)

    def _run(self, name: str, data: Any) -> Logs:
        step = getattr(type(self._model), name)
        if self._weigher(name) is None:
            return step(self._model, data)
        # Keras weighs each batch's loss by its examples. This loss has a weight of its own.
        tracker = self._model.metrics[0]
        total, count = (tf.identity(variable.value) for variable in (tracker.total, tracker.count))
        tracker.reset_state()
        logs = step(self._model, data)
        weight = tf.cast(self._weight_of(data, name), total.dtype)
        tracker.total.assign(total + tracker.result() * weight)
        tracker.count.assign(count + weight)
        return {**logs, tracker.name: tracker.result()}

    def _weight_of(self, data: Any, step: str) -> Any:
        """What the batch's loss is a mean over: its examples, unless the loss says otherwise."""
        weigher = self._weigher(step)
        if weigher is not None:
            return weigher(keras.utils.unpack_x_y_sample_weight(data)[1])
        first = next(leaf for leaf in keras.tree.flatten(data) if leaf is not None)
        return 1 if len(first.shape) == 0 else tf.shape(first)[0]

    def _weigher(self, step: str) -> Callable[[Any], Any] | None:
        return getattr(self._model.loss, "batch_weight", None) if self._is_stock(step) else None

    def _is_stock(self, step: str) -> bool:
        return getattr(type(self._model), step) is getattr(keras.Model, step)
