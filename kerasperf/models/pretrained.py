"""Loads published ResNet v1.5 weights, named as transformers, timm or torchvision name them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kerasperf.models import published_files
from kerasperf.models.published_files import CONFIG, Source
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

if TYPE_CHECKING:
    import keras

__all__ = ["class_names"]

# For each library: a pattern for our layer's name, and its name there. Stages, blocks and units
# count from 1 in ours; `s0`, `b0` and `u0` count from 0.
_BLOCK = r"stage(?P<s>\d+)_block(?P<b>\d+)_"
_TRANSFORMERS_BLOCK = "resnet.encoder.stages.{s0}.layers.{b0}."
_TRANSFORMERS = {
    "stem_conv": "resnet.embedder.embedder.convolution",
    "stem_norm": "resnet.embedder.embedder.normalization",
    _BLOCK + r"unit(?P<u>\d)_conv": _TRANSFORMERS_BLOCK + "layer.{u0}.convolution",
    _BLOCK + r"unit(?P<u>\d)_norm": _TRANSFORMERS_BLOCK + "layer.{u0}.normalization",
    _BLOCK + "shortcut_conv": _TRANSFORMERS_BLOCK + "shortcut.convolution",
    _BLOCK + "shortcut_norm": _TRANSFORMERS_BLOCK + "shortcut.normalization",
    "logits": "classifier.1",
}
_TORCHVISION = {
    "stem_conv": "conv1",
    "stem_norm": "bn1",
    _BLOCK + r"unit(?P<u>\d)_conv": "layer{s}.{b0}.conv{u}",
    _BLOCK + r"unit(?P<u>\d)_norm": "layer{s}.{b0}.bn{u}",
    _BLOCK + "shortcut_conv": "layer{s}.{b0}.downsample.0",
    _BLOCK + "shortcut_norm": "layer{s}.{b0}.downsample.1",
    "logits": "fc",
}
_VARIABLES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# Settings in config.json that change the network and leave the shapes of its weights alone.
_V1_5 = {
    "downsample_in_bottleneck": False,
    "downsample_in_first_stage": False,
    "hidden_act": "relu",
}


def class_names(source: Source) -> list[str]:
    """The labels that were published with `source`, in the order of its logits.

    Args:
        source: A Hugging Face Hub name or a folder.

    Returns:
        The labels, or an empty list if its config.json has none.
    """
    config = published_files.read_config(source)
    labels = config.get("id2label") or config.get("label_names") or []
    if isinstance(labels, dict):
        labels = [labels.get(str(index)) for index in range(len(labels))]
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        raise InputError(f"{source}: {CONFIG} must name every class, counting from 0.")
    return labels


class Checkpoint:
    """A published ResNet. Opening it checks its depth, so that a wrong one fails at once."""

    def __init__(self, source: Source, name: str, depths: Sequence[int]) -> None:
        self._source, self._name = source, name
        self._file = published_files.open_weights(source)
        self._keys = set(self._file.keys())
        for self._naming in (_TRANSFORMERS, _TORCHVISION):
            if self._key("stem_conv", "kernel") in self._keys:
                break
        else:
            raise self._mismatch(
                "it is no ResNet classifier from transformers, timm or torchvision"
            )
        found = [self._depth(stage + 1) for stage in range(len(depths))]
        if found != list(depths):
            raise self._mismatch(f"its stages have {found} bottleneck blocks, not {list(depths)}")
        config = published_files.read_config(source)
        for setting, value in _V1_5.items():
            if config.get(setting, value) != value:
                raise self._mismatch(f"its {CONFIG} has {setting}={config[setting]!r}")

    def load_into(self, model: "keras.Model") -> None:
        """Copies the weights. The head stays new if its number of classes differs."""
        wanted = {
            self._key(layer.name, variable.name): variable
            for layer in model.layers
            for variable in layer.weights
        }
        extra = [key for key in self._keys - set(wanted) if "num_batches_tracked" not in key]
        if extra:
            raise self._mismatch(f"it has weights that {self._name} lacks, such as {min(extra)}")
        kernel, bias = self._key("logits", "kernel"), self._key("logits", "bias")
        classes = wanted[bias].shape[0]
        published = self._read(bias).size if bias in self._keys else 0
        if published != classes:
            del wanted[kernel], wanted[bias]
        for key, variable in wanted.items():
            value = self._read(key)
            if value.shape != tuple(variable.shape):
                raise self._mismatch(f"{key} has the shape {value.shape}, not {variable.shape}")
            variable.assign(value)
        if published != classes:
            notice(
                f"{self._source} has {published} classes and this model {classes}: the pretrained "
                "trunk is kept, and the classifier starts anew."
            )

    def _depth(self, stage: int) -> int:
        blocks = 0
        while self._key(f"stage{stage}_block{blocks + 1}_unit3_conv", "kernel") in self._keys:
            blocks += 1
        return blocks

    def _key(self, layer: str, variable: str) -> str:
        for pattern, theirs in self._naming.items():
            if match := re.fullmatch(pattern, layer):
                numbers = match.groupdict()
                from_zero = {f"{part}0": int(number) - 1 for part, number in numbers.items()}
                return f"{theirs.format(**numbers, **from_zero)}.{_VARIABLES[variable]}"
        raise KeyError(layer)

    def _read(self, key: str) -> Any:
        """One tensor, in float32 and with Keras's order of axes."""
        import numpy as np

        if key not in self._keys:
            raise self._mismatch(f"it lacks {key}")
        dtype = self._file.get_slice(key).get_dtype()
        if dtype not in ("F64", "F32", "F16", "BF16"):
            raise self._mismatch(f"{key} has the type {dtype}, and quantised weights are not read")
        value = self._file.get_tensor(key).astype("float32")
        if not np.isfinite(value).all():
            raise InputError(f"{self._source}: {key} holds values that are not finite.")
        return value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T

    def _mismatch(self, reason: str) -> InputError:
        return InputError(f"{self._source} does not hold {self._name} v1.5 weights: {reason}.")
