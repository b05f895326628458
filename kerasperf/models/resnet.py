"""Residual networks (He et al., 2015): v1.5 for ImageNet, and the small one for CIFAR."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from kerasperf import layers
from kerasperf.models import image_parts
from kerasperf.models.pretrained import Checkpoint


def resnet(
    name: str,
    depths: Sequence[int],
    classes: int,
    image_size: int,
    data_format: str,
    pretrained: str | os.PathLike[str] | None,
) -> keras.Model:
    """A bottleneck ResNet v1.5: a block's stride is on its 3x3 convolution."""
    images = image_parts.image_input(image_size, data_format)
    checkpoint = None if pretrained is None else Checkpoint(pretrained, name, depths)
    x = _unit(images, 64, 7, 2, data_format, "stem")
    x = layers.MaxPooling2D(3, 2, margin=1, data_format=data_format, name="stem_pool")(x)
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            units = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            x = _block(x, units, data_format, f"stage{stage + 1}_block{block + 1}")
    model = keras.Model(images, image_parts.logits(x, classes, data_format), name=name)
    if checkpoint:
        checkpoint.load_into(model)
    return model


def cifar_resnet(
    name: str,
    depths: Sequence[int],
    classes: int,
    image_size: int,
    data_format: str,
    pretrained: None,
) -> keras.Model:
    """A narrow ResNet of two-layer blocks, for small images."""
    image_parts.refuse_pretrained(name, pretrained)
    images = image_parts.image_input(image_size, data_format)
    x = _unit(images, 16, 3, 1, data_format, "stem")
    for stage, depth in enumerate(depths):
        width = 16 * 2**stage
        for block in range(depth):
            units = [(width, 3, 2 if stage and not block else 1), (width, 3, 1)]
            x = _block(x, units, data_format, f"stage{stage + 1}_block{block + 1}")
    return keras.Model(images, image_parts.logits(x, classes, data_format), name=name)


def _block(x: Any, units: Sequence[tuple[int, int, int]], data_format: str, name: str) -> Any:
    """`units`, each (filters, size, stride), beside a shortcut that is projected if need be."""
    filters, stride = units[-1][0], max(stride for _, _, stride in units)
    shortcut = x
    if stride > 1 or x.shape[image_parts.channel_axis(data_format)] != filters:
        shortcut = _unit(x, filters, 1, stride, data_format, f"{name}_shortcut", relu=False)
    for number, unit in enumerate(units, 1):
        residual = shortcut if number == len(units) else None
        x = _unit(x, *unit, data_format, f"{name}_unit{number}", residual=residual)
    return x


def _unit(
    x: Any,
    filters: int,
    size: int,
    stride: int,
    data_format: str,
    name: str,
    *,
    relu: bool = True,
    residual: Any = None,
) -> Any:
    """A convolution with symmetric padding, then batch normalization."""
    x = layers.Conv2D(
        filters,
        size,
        stride,
        # At stride 2 "same" would pad an even side at its end only.
        padding="same" if stride == 1 else "valid",
        margin=0 if stride == 1 else size // 2,
        data_format=data_format,
        use_bias=False,
        kernel_initializer="he_normal",
        name=f"{name}_conv",
    )(x)
    norm = layers.BatchNormalization(
        image_parts.channel_axis(data_format), 0.9, 1e-5, relu=relu, name=f"{name}_norm"
    )
    return norm(x) if residual is None else norm(x, residual=residual)
