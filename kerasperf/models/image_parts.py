"""What every image classifier has: its input, and the head that turns features into logits."""

from typing import Any

import keras

from kerasperf.runtime.errors import InputError, check_choice, check_count

HEAD = "logits"


def image_input(image_size: int, data_format: str, smallest: int = 1) -> Any:
    """The input of a model that takes square RGB images of at least `smallest` pixels a side."""
    check_count("image_size", image_size, minimum=smallest)
    check_choice("data_format", data_format, ["channels_last", "channels_first"])
    side = int(image_size)
    shape = (side, side, 3) if data_format == "channels_last" else (3, side, side)
    return keras.Input(shape, name="images")


def channel_axis(data_format: str) -> int:
    return -1 if data_format == "channels_last" else 1


def logits(features: Any, classes: int, data_format: str) -> Any:
    """Averages `features` over the image and classifies them, in float32 under every policy."""
    check_count("classes", classes)
    pool = keras.layers.GlobalAveragePooling2D(data_format, dtype="float32", name="average")
    return keras.layers.Dense(
        int(classes),
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
        dtype="float32",
        name=HEAD,
    )(pool(features))


def refuse_pretrained(name: str, pretrained: object) -> None:
    """Raises `InputError` if weights were asked of a model that cannot load any."""
    if pretrained is not None:
        raise InputError(
            f"`pretrained` works with resnet50, resnet101 and resnet152, not with {name}. "
            f"Received: pretrained={str(pretrained)!r}."
        )
