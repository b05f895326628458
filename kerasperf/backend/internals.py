"""Every private name of Keras that training leans on. test_internals.py fails when one moves."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.random.seed_generator import global_seed_generator
from keras.src.saving import saving_lib
from keras.src.trainers.data_adapters import data_adapter_utils

from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.runtime.precision import NARROW

# The method of a model through which each loss that a layer has added goes into the total.
ADDS_UP_LOSS = "_aggregate_additional_loss"
MOMENTS = "_moments"  # the method of BatchNormalization that takes the inputs and their mask
ATTENDS = "_compute_attention"  # the method of MultiHeadAttention between its projections
EPOCH_LOGS = "_get_metrics_result_or_logs"  # a model's method: from the last step's, an epoch's
# Where, and under which names: `model -> (config, metadata)` and `(config, ...) -> model`, in JSON.
MODEL_FILES: Any = saving_lib
WRITES_CONFIG, READS_CONFIG = "_serialize_model_as_json", "_model_from_config"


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


@contextlib.contextmanager
def drawing_from(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Within this, it serves this thread's calls of `keras.random` that are given no seed."""
    earlier = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", earlier)


def used_global_seed() -> list[Variable]:
    """That variable, if it exists. Making it would draw from Python's generator."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer within it, however deeply nested."""
    return list(model._flatten_layers())


def compute_in_float32(layer: keras.Layer) -> Callable[[], None]:
    """Makes a layer do so, whatever its weights are kept in. Returns what undoes that."""
    policy = keras.DTypePolicy(layer.variable_dtype)
    policy._compute_dtype = "float32"
    changes: list[tuple[object, str, Any]] = [(layer, "_dtype_policy", policy)]
    # A Sequential that has made its own input has given that its first layer's type.
    for tensor in getattr(layer, "inputs", ()) if isinstance(layer, keras.Model) else ():
        if getattr(tensor, "dtype", None) in NARROW:
            owners = tensor, tensor._keras_history.operation
            changes += [(owner, "_dtype", "float32") for owner in owners]
    earlier = [(owner, name, vars(owner)[name]) for owner, name, _ in changes]

    def make(values: list[tuple[object, str, Any]]) -> None:
        for owner, name, value in values:
            vars(owner)[name] = value
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            _cast_moments(layer)

    make(changes)
    return functools.partial(make, earlier)


def _cast_moments(layer: keras.layers.Normalization) -> None:
    """It holds them as constants of the type that it computes in."""
    if layer.input_mean is None:
        layer.finalize_state()
    else:
        keras.layers.Normalization.build(layer, layer._build_input_shape)


@contextlib.contextmanager
def before_casts(see: Callable[[keras.Layer, Any], None]) -> Iterator[None]:
    """Within this, each layer that this thread calls first has `see(layer, its arguments)` run."""
    call, thread = keras.Layer.__call__, threading.current_thread()

    def seen(layer: keras.Layer, /, *given: Any, **named: Any) -> Any:
        if threading.current_thread() is thread:
            see(layer, (given, named))
        return call(layer, *given, **named)

    keras.Layer.__call__ = seen
    try:
        yield
    finally:
        keras.Layer.__call__ = call


def carries_logits(output: Tensor) -> bool:
    """Whether a cross-entropy would look behind this very tensor."""
    return hasattr(output, "_keras_logits")


def training_loss(model: keras.Model, batch: Any) -> Tensor:
    """The forward pass of TensorFlow's `train_step`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    predicted = model(x, training=True) if model._call_has_training_arg else model(x)
    return model._compute_loss(x, y, predicted, sample_weight, training=True)


def forget_losses(model: keras.Model) -> None:
    """Those that the last forward pass has added, even if an error has cut it short."""
    model._losses_override.clear()
    model._clear_losses()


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
