"""Every private name of Keras that training leans on. test_internals.py fails when one moves."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.random.seed_generator import global_seed_generator
from keras.src.trainers.data_adapters import data_adapter_utils

from kerasperf.backend.interface.tensors import Tensor, Variable

# The method of a model through which each loss that a layer has added goes into the total.
ADDS_UP_LOSS = "_aggregate_additional_loss"
MOMENTS = "_moments"  # the method of BatchNormalization that takes the inputs and their mask
ATTENDS = "_compute_attention"  # the method of MultiHeadAttention between its projections


class CompiledLoss(NamedTuple):
    """One of the losses that a model was compiled with, its weight, and the metric of its value."""

    loss: keras.losses.Loss | None
    weight: float
    tracker: keras.metrics.Mean | None


def compiled_losses(model: keras.Model) -> list[CompiledLoss]:
    """They are known once the loss has begun to be computed."""
    compiled = getattr(model, "_compile_loss", None)
    if compiled is None or not compiled.built:
        return []
    trackers = compiled.metrics or [None] * len(compiled._flat_losses)
    return [
        CompiledLoss(one.loss, 1.0 if one.loss_weights is None else one.loss_weights, tracker)
        for one, tracker in zip(compiled._flat_losses, trackers, strict=True)
    ]


def loss_tracker(model: keras.Model) -> keras.metrics.Mean:
    """The metric that Keras's own steps log as `loss`."""
    return model._loss_tracker


def compiled_metrics(model: keras.Model) -> keras.metrics.Metric | None:
    """Holds, as `metrics`, those that were given to `compile`, after its `build`."""
    return getattr(model, "_compile_metrics", None)


def metric_containers(model: keras.Model) -> list[keras.metrics.Metric | keras.losses.Loss]:
    """What makes more metrics in its `build`, during the first step."""
    found = compiled_metrics(model), getattr(model, "_compile_loss", None)
    return [container for container in found if container is not None]


def function_of(metric: keras.metrics.MeanMetricWrapper) -> Callable[[Tensor, Tensor], Tensor]:
    return functools.partial(metric._fn, **metric._fn_kwargs)


def global_seed() -> Variable:
    """The variable behind the calls of `keras.random` that are given no seed."""
    return global_seed_generator().state


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer within it, however deeply nested."""
    return list(model._flatten_layers())


def accumulator_of(optimizer: keras.optimizers.Adagrad, variable: Variable) -> Variable:
    return optimizer._accumulators[optimizer._get_variable_index(variable)]


def attention_dropout(layer: keras.layers.MultiHeadAttention) -> keras.layers.Dropout:
    return layer._dropout_layer


def note_optimizer(model: keras.Model) -> None:
    """Makes a save store the `optimizer` that the model has been given since its `compile`."""
    if hasattr(model, "_compile_config"):
        model._compile_config.config["optimizer"] = model.optimizer


def mask_of(output: Tensor) -> Tensor | None:
    """The mask that came through the layers with `output`, which Keras's losses apply."""
    return get_keras_mask(output)


def set_mask(tensor: Tensor, mask: Tensor) -> None:
    set_keras_mask(tensor, mask)


@contextlib.contextmanager
def holding(
    values: Sequence[tuple[Variable, Tensor | None]], read_empty: Callable[..., Tensor]
) -> Iterator[None]:
    """On JAX, makes these the variables' own values for a while, which any scope falls back on.

    Reading one that is given None calls `read_empty`.
    """
    earlier = [(variable, variable._value, variable._initializer) for variable, _ in values]
    for variable, value in values:
        variable._value, variable._initializer = value, read_empty
    try:
        yield
    finally:
        for variable, value, initializer in earlier:
            variable._value, variable._initializer = value, initializer


def is_empty(variable: Variable) -> bool:
    """Whether its value is away in the state of JAX's step."""
    return variable._value is None


def unstacked(batches: Sequence[Any]) -> list[Any]:
    """What JAX's `train_function` takes in the place of a stack of batches."""
    return data_adapter_utils.PartialBatchList(batches)


def is_unstacked(element: Any) -> bool:
    return isinstance(element, data_adapter_utils.PartialBatchList)
