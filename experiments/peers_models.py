"""The workloads of peers.py: for each, a training step on every peer.

Each builder runs in a process of its own and imports its own framework. To add a model, add a
`Workload`; to add a peer, add a builder to each workload's `peers`.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

LEARNING_RATE, MOMENTUM = 0.01, 0.9
_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one process is asked to do."""

    precision: str
    batch_size: int
    image_size: int
    steps: int


@dataclasses.dataclass(frozen=True)
class Trace:
    """What it did: the clock (`time.time`) and the loss after each step, and the model's size."""

    step_ends: list[float]
    losses: list[float]
    parameters: int


@dataclasses.dataclass(frozen=True)
class Workload:
    batch_size: int
    peers: Mapping[str, Callable[[Trial], Trace]]


def _images(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    shape = (trial.batch_size, trial.image_size, trial.image_size, 3)
    return random.standard_normal(shape, np.float32), random.integers(1000, size=trial.batch_size)


def _fit(model: Any, batch: Any, steps: int) -> Trace:
    import keras
    import tensorflow as tf

    trace = Trace([], [], sum(int(np.prod(weight.shape)) for weight in model.trainable_weights))

    def record(_: int, logs: dict[str, float]) -> None:
        trace.losses.append(float(logs["loss"]))
        trace.step_ends.append(time.time())

    model.fit(
        tf.data.Dataset.from_tensors(batch).repeat(),
        steps_per_epoch=steps,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=record)],
        shuffle=False,
        verbose=0,
    )
    return trace


def _kerasperf_resnet50(trial: Trial) -> Trace:
    import kerasperf as kp

    kp.init(precision=trial.precision)
    import keras

    model = kp.models.create("resnet50", image_size=trial.image_size)
    kp.compile(
        model,
        keras.optimizers.SGD(LEARNING_RATE, MOMENTUM),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return _fit(model, _images(trial), trial.steps)


def _keras_resnet50(trial: Trial) -> Trace:
    import keras
    from keras import layers

    keras.config.set_dtype_policy(trial.precision)

    def unit(x: Any, filters: int, size: int, stride: int = 1) -> Any:
        if size > 1 and stride > 1:
            x = layers.ZeroPadding2D(size // 2)(x)
        padding = "same" if stride == 1 else "valid"
        x = layers.Conv2D(
            filters, size, stride, padding, use_bias=False, kernel_initializer="he_normal"
        )(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    images = keras.Input((trial.image_size, trial.image_size, 3))
    x = layers.ReLU()(unit(images, 64, 7, 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, (width, depth) in enumerate(_STAGES):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            shortcut = x if block else unit(x, 4 * width, 1, stride)
            x = layers.ReLU()(unit(x, width, 1))
            x = layers.ReLU()(unit(x, width, 3, stride))
            x = layers.ReLU()(layers.Add()([unit(x, 4 * width, 1), shortcut]))
    logits = layers.Dense(1000, dtype="float32")(layers.GlobalAveragePooling2D()(x))
    model = keras.Model(images, logits)
    model.compile(
        keras.optimizers.SGD(LEARNING_RATE, MOMENTUM),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    return _fit(model, _images(trial), trial.steps)


def _torch_resnet50(trial: Trial) -> Trace:
    import torch
    from torch import nn

    def unit(inputs: int, filters: int, size: int, stride: int = 1) -> list[Any]:
        convolution = nn.Conv2d(inputs, filters, size, stride, size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(filters)]

    class Block(nn.Module):
        def __init__(self, inputs: int, width: int, stride: int) -> None:
            super().__init__()
            self.main = nn.Sequential(
                *unit(inputs, width, 1),
                nn.ReLU(inplace=True),
                *unit(width, width, 3, stride),
                nn.ReLU(inplace=True),
                *unit(width, 4 * width, 1),
            )
            projection = unit(inputs, 4 * width, 1, stride) if inputs != 4 * width else []
            self.shortcut = nn.Sequential(*projection)

        def forward(self, x: Any) -> Any:
            return self.main(x).add_(self.shortcut(x)).relu_()

    model = nn.Sequential(*unit(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    channels = 64
    for stage, (width, depth) in enumerate(_STAGES):
        for block in range(depth):
            model.append(Block(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)])
    images, labels = map(torch.from_numpy, _images(trial))
    model.to(memory_format=torch.channels_last)
    return _torch_fit(model, images.permute(0, 3, 1, 2), labels, trial)


def _torch_fit(model: Any, inputs: Any, labels: Any, trial: Trial) -> Trace:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model.to(device)
    mixed = trial.precision != "float32"
    dtype = getattr(torch, trial.precision.removeprefix("mixed_"))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    trace = Trace([], [], sum(weight.numel() for weight in model.parameters()))
    for _ in range(trial.steps):
        optimizer.zero_grad()
        with torch.autocast(device, dtype if mixed else None, enabled=mixed):
            loss = torch.nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        trace.losses.append(loss.item())
        trace.step_ends.append(time.time())
    return trace


WORKLOADS = {
    "resnet50": Workload(
        batch_size=16,
        peers={
            "kerasperf": _kerasperf_resnet50,
            "keras": _keras_resnet50,
            "pytorch": _torch_resnet50,
        },
    ),
}
