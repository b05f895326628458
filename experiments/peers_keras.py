"""The two peers that train with Keras's `fit`: kerasperf, and stock Keras."""

import importlib.metadata
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
from peers_workloads import LEARNING_RATE, MOMENTUM, SMOOTHING, Trace, Trial, Workload

import kerasperf as kp
from kerasperf import backend
from kerasperf.runtime import memory

if TYPE_CHECKING:
    import keras

ModelAndLoss = tuple["keras.Model", Callable[..., object]]


def build_kerasperf(trial: Trial, memory_budget: str | int | None = "auto") -> "keras.Model":
    kp.init(precision=trial.precision, gpu_paths=trial.gpu_paths)
    if trial.workload.in_zoo:
        model, loss = _zoo_model(trial)
    else:
        stock, loss = _stock_model(trial)
        model = kp.accelerate(stock)
    kp.compile(model, _optimizer(trial), loss, memory_budget=memory_budget)
    return model


def build_stock(trial: Trial, jit_compile: bool | str = "auto") -> "keras.Model":
    import keras

    keras.config.set_dtype_policy(trial.precision)
    model, loss = _stock_model(trial)
    model.compile(_optimizer(trial), loss, jit_compile=jit_compile)
    return model


def _zoo_model(trial: Trial) -> ModelAndLoss:
    import keras

    workload = trial.workload
    overrides = {"image_size": trial.size} if workload.family == "resnet" else {}
    if workload.is_toy:
        model = _toy_model(workload, trial.size)
    else:
        model = kp.models.create(trial.model, **overrides)
    if workload.family == "resnet":
        return model, keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    is_speech = workload.family == "speech"
    return model, kp.models.CTCLoss() if is_speech else kp.models.TokenCrossentropy(SMOOTHING)


def _toy_model(workload: Workload, size: int) -> "keras.Model":
    from kerasperf.models import jasper, registry, resnet, transformer

    shape = workload.shape
    if workload.family == "resnet":
        arguments = {**registry.entry("resnet50").defaults, **shape, "image_size": size}
        return resnet.resnet("toy", **arguments)
    if workload.family == "transformer":
        width = shape["width"]
        return transformer.Transformer(
            shape["vocabulary"], width, 4 * width, width // 64, shape["depth"], shape["dropout"]
        )
    full = registry.entry("wave2letter_plus").shape
    first, *_, wide, last = full["blocks"]
    blocks = (first, *((*group, 3) for group in shape["groups"]), wide, last)
    return jasper.Jasper(**{**full, "blocks": blocks}, width=1 / shape["narrowing"])


def _stock_model(trial: Trial) -> ModelAndLoss:
    import peers_keras_models

    build = getattr(peers_keras_models, trial.workload.family)
    return build(trial.size, **trial.workload.shape)


def _optimizer(trial: Trial) -> "keras.optimizers.Optimizer":
    import keras

    if trial.workload.optimizer == "SGD":
        return keras.optimizers.SGD(LEARNING_RATE, MOMENTUM)
    return getattr(keras.optimizers, trial.workload.optimizer)(LEARNING_RATE)


def new_trace(model: "keras.Model") -> Trace:
    import keras

    name = keras.config.backend()
    return Trace(
        sum(int(np.prod(weight.shape)) for weight in model.trainable_weights),
        f"Keras {keras.__version__} on {name} {importlib.metadata.version(name)}",
        backend.setup.current_device().name,
    )


def batches(trial: Trial) -> Iterable[object]:
    """The trial's one batch, for ever. On JAX it stays on the device, as PyTorch's does."""
    import keras

    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        return tf.data.Dataset.from_tensors(trial.batch()).repeat()
    batch = keras.tree.map_structure(keras.ops.convert_to_tensor, trial.batch())
    return (batch for _ in itertools.count())


def peak_bytes() -> int | None:
    return backend.setup.peak_gpu_bytes() or memory.peak_host_bytes()


def train(model: "keras.Model", trial: Trial) -> Trace:
    import keras

    trace, updates = new_trace(model), [0]
    # On JAX, reading the optimizer would copy all state back in each step, so skips go uncounted.
    counts = keras.config.backend() == "tensorflow"

    def record(_: int, logs: dict[str, float]) -> None:
        updates.append(int(model.optimizer.iterations.numpy()) if counts else len(updates))
        trace.end_step(float(logs["loss"]), updates[-1] > updates[-2], trial)

    model.fit(
        batches(trial),
        steps_per_epoch=trial.steps,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=record)],
        shuffle=False,
        verbose=0,
    )
    trace.peak_bytes = peak_bytes()
    return trace
