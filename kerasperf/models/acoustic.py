"""What every speech model has: its inputs, its stride and its logits."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kerasperf.layers.convolution import Conv1D
from kerasperf.layers.speech import real_frames
from kerasperf.models.ctc import mark_padding
from kerasperf.models.serving import SequenceModel
from kerasperf.runtime.errors import InputError, check_count

STRIDE = 2  # input frames to an output frame, in every model


class AcousticModel(SequenceModel):
    """Gives CTC logits for every second frame of a batch of clips.

    Its input is `(features, frames)`: (batch, time, features), padded at the end, and each clip's
    real frames. The logits are float32, (batch, ceil(time / 2), classes), with the blank last.
    Past a clip's end they are a certain blank, which is how its length reaches `CTCLoss` and
    `ctc_decode`.

        model = kp.models.create("jasper_tiny")
        model.compile("adam", kp.models.CTCLoss())
        model.fit((features, frames), labels)

    Args:
        classes: The alphabet's characters, and one more for the blank.
        features: The numbers in a frame.
        width: A factor on the number of channels or units in each layer.
        dropout: One rate in place of the model's own.
    """

    def __init__(
        self, classes: int, features: int, width: float, dropout: float | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_count("classes", classes, 2)
        check_count("features", features)
        if not (isinstance(width, numbers.Real) and 0 < float(width) < math.inf):
            raise InputError(f"`width` must be a factor above 0. Received: {width!r}.")
        if not (dropout is None or (isinstance(dropout, numbers.Real) and 0 <= float(dropout) < 1)):
            raise InputError(f"`dropout` must be at least 0 and under 1. Received: {dropout!r}.")
        self.classes: int = classes
        self.features: int = features
        self.width: float = width
        self.dropout: float | None = dropout

    def encode(self, features: Any, lengths: Any, real: Any, training: bool | None) -> Any:
        """The vector of each output frame.

        Args:
            features: With zeros at the padding.
            lengths: Each clip's output frames.
            real: (batch, output frames), True within those lengths.
            training: As for `call`.
        """
        raise NotImplementedError

    def call(self, inputs: Sequence[Any], training: bool | None = False) -> Any:
        features, frames = self._unpack(inputs)
        time = ops.shape(features)[1]
        frames = ops.clip(ops.cast(ops.reshape(frames, (-1,)), "int32"), 0, time)
        is_real = real_frames(frames, time)
        features = ops.where(is_real[..., None], features, ops.zeros((), features.dtype))
        real = is_real[:, ::STRIDE]
        states = self.encode(features, (frames + STRIDE - 1) // STRIDE, real, training)
        return mark_padding(self.head(states), real)

    def compute_output_spec(self, inputs: Sequence[Any], training: Any = False) -> Any:
        batch, time, _ = self._unpack(inputs)[0].shape
        return keras.KerasTensor((batch, time and -(-time // STRIDE), self.classes), "float32")

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            **{name: getattr(self, name) for name in ("classes", "features", "width", "dropout")},
        }

    def _serving_inputs(self) -> tuple[Any, ...]:
        return (
            keras.InputSpec("float32", (None, None, self.features), name="features"),
            keras.InputSpec("int32", (None,), name="frames"),
        )

    def _scaled(self, channels: int) -> int:
        return max(1, round(channels * self.width))

    def _rate(self, own: float) -> float:
        return own if self.dropout is None else self.dropout

    def _finish(self, channels: int) -> None:
        """Adds the head, which takes the `channels` that `encode` returns."""
        self.head = dense(channels, self.classes, dtype="float32", name="logits")
        self.built = True

    def _unpack(self, inputs: Any) -> tuple[Any, Any]:
        is_pair = isinstance(inputs, list | tuple) and len(inputs) == 2
        if not is_pair or tuple(inputs[0].shape)[2:] != (self.features,):
            shapes = [tuple(part.shape) for part in keras.tree.flatten(inputs)]
            raise InputError(
                f"{self.name} takes (features, frames), of shapes (batch, time, {self.features}) "
                f"and (batch,). Received shapes: {shapes}."
            )
        return inputs[0], inputs[1]


def dense(channels: int, units: int, **options: Any) -> Any:
    """A built dense layer for sequences. As a convolution it is quick in float16 on a CPU too."""
    layer = Conv1D(units, 1, data_format="channels_last", **options)
    layer.build((None, None, channels))
    return layer
