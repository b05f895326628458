"""The table of models: a name, where its builder is, and the arguments that it is built with."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kerasperf.runtime.errors import InputError, check_choice, suggestion

if TYPE_CHECKING:
    import keras

CONV_LAYOUTS = ("BTFC", "BFTC", "BCTF", "BCFT")  # DeepSpeech2's: batch, time, frequency, channel


@dataclasses.dataclass(frozen=True)
class Entry:
    """One model of the zoo.

    Attributes:
        builder: "module.function" below `kerasperf.models`. It takes `name`, `shape` and
            `defaults` as keyword arguments.
        task: The task that trains it.
        parameters: Its trainable parameters, with the defaults.
        defaults: The arguments that a user may override.
        shape: The arguments that make it this member of its family.
        smallest_image: The least side of an image that its layers can take.
    """

    builder: str
    task: str
    parameters: int
    defaults: Mapping[str, Any]
    shape: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    smallest_image: int = 1


def _classifier(
    builder: str,
    parameters: int,
    image_size: int,
    classes: int = 1000,
    smallest: int = 1,
    **shape: Any,
) -> Entry:
    defaults = {
        "classes": classes,
        "image_size": image_size,
        "data_format": "channels_last",
        "pretrained": None,
    }
    return Entry(builder, "classification", parameters, defaults, shape, smallest)


def _transformer(parameters: int, vocabulary_size: int, dropout: float, **shape: Any) -> Entry:
    defaults = {
        "vocabulary_size": vocabulary_size,
        "sharing": "all",
        "dropout": dropout,
        "attention_dropout": 0.1,
        "relu_dropout": dropout,
    }
    return Entry("transformer.Transformer", "translation", parameters, defaults, shape)


def _gnmt(parameters: int, vocabulary_size: int, dropout: float, **shape: Any) -> Entry:
    defaults = {"vocabulary_size": vocabulary_size, "sharing": "all", "dropout": dropout}
    return Entry("gnmt.GNMT", "translation", parameters, defaults, shape)


def _speech(builder: str, parameters: int, features: int, **shape: Any) -> Entry:
    defaults: dict[str, Any] = {"classes": 29, "features": features, "width": 1.0, "dropout": None}
    if builder == _DEEPSPEECH:
        defaults["conv_layout"] = "BTFC"
    return Entry(builder, "speech", parameters, defaults, shape)


def _time_blocks(copies: int, repeats: int) -> tuple[tuple[Any, ...], ...]:
    """Each block's window, channels, dropout, repeats and dilation."""
    body = ((11, 256, 0.2), (13, 384, 0.2), (17, 512, 0.2), (21, 640, 0.3), (25, 768, 0.3))
    repeated = [(*block, repeats) for block in body for _ in range(copies)]
    return ((11, 256, 0.2), *repeated, (29, 896, 0.4, 1, 2), (1, 1024, 0.4))


_JASPER, _DEEPSPEECH = "jasper.Jasper", "deepspeech.DeepSpeech2"
_TINY_BLOCKS = ((11, 96, 0.1), (11, 96, 0.1, 2), (13, 96, 0.1, 2), (1, 192, 0.1))

MODELS: Mapping[str, Entry] = {
    "resnet20": _classifier("resnet.cifar_resnet", 272_474, 32, classes=10, depths=(3, 3, 3)),
    "resnet50": _classifier("resnet.resnet", 25_557_032, 224, depths=(3, 4, 6, 3)),
    "resnet101": _classifier("resnet.resnet", 44_549_160, 224, depths=(3, 4, 23, 3)),
    "resnet152": _classifier("resnet.resnet", 60_192_808, 224, depths=(3, 8, 36, 3)),
    "inception3": _classifier("inception.inception3", 23_817_352, 299, smallest=75),
    "transformer_tiny": _transformer(
        1_171_968, 4000, 0.1, width=128, hidden_width=256, heads=4, depth=2
    ),
    "transformer_base": _transformer(
        60_880_896, 32768, 0.1, width=512, hidden_width=2048, heads=8, depth=6
    ),
    "transformer_big": _transformer(
        209_842_176, 32768, 0.3, width=1024, hidden_width=4096, heads=16, depth=6
    ),
    "gnmt_tiny": _gnmt(1_334_016, 4000, 0.1, width=128, depth=2),
    "gnmt": _gnmt(127_965_184, 32768, 0.2, width=1024, depth=4),
    "jasper_tiny": _speech(_JASPER, 563_549, 64, blocks=_TINY_BLOCKS),
    "jasper10x5": _speech(_JASPER, 332_632_349, 64, blocks=_time_blocks(2, 5)),
    "wave2letter_plus": _speech(
        _JASPER, 106_496_285, 64, blocks=_time_blocks(1, 3), residuals=False, relu_cap=20.0
    ),
    "deepspeech2_small": _speech(_DEEPSPEECH, 9_993_469, 96, depth=2, units=512),
    "deepspeech2_large": _speech(_DEEPSPEECH, 58_971_133, 160, depth=5, units=800),
}


def names() -> list[str]:
    """The names that `create` takes."""
    return list(MODELS)


def modules_of_classes() -> list[str]:
    """Those whose builder is a class of its own, which Keras must know to load it."""
    builders = (found.builder.split(".") for found in MODELS.values())
    return sorted({module for module, name in builders if name[0].isupper()})


def entry(name: str) -> Entry:
    """What is known of model `name` without building it."""
    check_choice("model", name, MODELS)
    return MODELS[name]


def create(name: str, **overrides: Any) -> "keras.Model":
    """Builds model `name` under the global dtype policy.

    An image model takes normalised RGB images and returns float32 logits. A speech model takes
    `(features, frames)` and returns float32 logits for `CTCLoss` and `ctc_decode`.

    Args:
        name: One of `names()`.
        **overrides: For an image model: `classes`; `image_size`, the side of its square input;
            `data_format`, "channels_last" or "channels_first"; and `pretrained`, a Hugging Face
            Hub name or a folder with published weights. For a `Transformer`: `vocabulary_size`,
            `sharing`, `dropout`, `attention_dropout` and `relu_dropout`; for `GNMT` the first
            three. For a speech model: `classes`, with the blank; `features` in a frame; `width`,
            a factor on its channels; `dropout`; and for DeepSpeech2 `conv_layout`.

    Raises:
        InputError: The name or an override is unknown, or a value does not suit the model.
    """
    found = entry(name)
    for argument in overrides:
        if argument not in found.defaults:
            raise InputError(
                f"{name} takes the overrides {', '.join(found.defaults)}. "
                f"Received: {argument!r}.{suggestion(argument, found.defaults)}"
            )
    module, function = found.builder.split(".")
    build = getattr(importlib.import_module(f"kerasperf.models.{module}"), function)
    return build(name=name, **found.shape, **{**found.defaults, **overrides})
