"""Jasper (Li et al., 2019) and Wave2Letter+, which is the same without residuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.speech import TimeConvolution
from kerasperf.models.acoustic import STRIDE, AcousticModel


class Shape(NamedTuple):
    """A block: `repeats` times a convolution, batch normalization, a ReLU and dropout."""

    window: int
    channels: int
    dropout: float
    repeats: int = 1
    dilation: int = 1


@keras.saving.register_keras_serializable(package="kerasperf")
class Jasper(AcousticModel):
    """A stack of convolutions along time. See `AcousticModel` for inputs and outputs.

    Args:
        blocks: The fields of a `Shape` for each block. The first convolution has the stride.
        residuals: Whether each block of several repeats adds its own input, and those of all
            such blocks before it, ahead of its last ReLU.
        relu_cap: The ReLUs' largest value, if any.
        classes, features, width, dropout: As for `AcousticModel`.
    """

    def __init__(
        self,
        blocks: Sequence[Sequence[Any]],
        residuals: bool = True,
        relu_cap: float | None = None,
        classes: int = 29,
        features: int = 64,
        width: float = 1.0,
        dropout: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(classes, features, width, dropout, **kwargs)
        self._arguments = {
            "blocks": tuple(map(tuple, blocks)),
            "residuals": residuals,
            "relu_cap": relu_cap,
        }
        self.blocks = []
        channels, earlier = features, []
        for index, fields in enumerate(blocks):
            shape = Shape(*fields)
            shape = shape._replace(
                channels=self._scaled(shape.channels), dropout=self._rate(shape.dropout)
            )
            is_residual = residuals and shape.repeats > 1
            earlier += [channels] if is_residual else []
            block = _Block(
                shape,
                channels,
                stride=1 if index else STRIDE,
                shortcuts=earlier if is_residual else [],
                relu_cap=relu_cap,
                dtype=self.dtype_policy,
                name=f"block{index}",
            )
            self.blocks.append(block)
            channels = shape.channels
        self._finish(channels)

    def encode(self, features: Any, lengths: Any, real: Any, training: bool | None) -> Any:
        states, earlier = features, []
        for block in self.blocks:
            earlier += [states] if block.shortcuts else []
            sources = earlier[: len(block.shortcuts)]
            states = block([states, *sources], real[..., None], training=training)
        return states

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._arguments}


class _Block(keras.layers.Layer):
    """Called with a list: its input, then the source of each shortcut."""

    def __init__(
        self,
        shape: Shape,
        channels: int,
        stride: int,
        shortcuts: Sequence[int],
        relu_cap: float | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.relu_cap = relu_cap
        policy = self.dtype_policy
        with keras.name_scope(self.name):
            self.repeats = [
                TimeConvolution(
                    shape.channels if index else channels,
                    shape.channels,
                    shape.window,
                    1 if index else stride,
                    shape.dilation,
                    dtype=policy,
                    name=f"repeat{index}",
                )
                for index in range(shape.repeats)
            ]
            self.shortcuts = [
                TimeConvolution(source, shape.channels, 1, dtype=policy, name=f"shortcut{index}")
                for index, source in enumerate(shortcuts)
            ]
            self.dropout = CheapDropout(shape.dropout, dtype=policy, name="dropout")
        self.built = True

    def call(self, inputs: Sequence[Any], real: Any, training: bool | None = False) -> Any:
        states, *sources = inputs
        for repeat in self.repeats:
            states = repeat(states, real, training=training)
            if repeat is self.repeats[-1]:
                for shortcut, source in zip(self.shortcuts, sources, strict=True):
                    states += shortcut(source, real, training=training)
            states = keras.activations.relu(states, max_value=self.relu_cap)
            states = self.dropout(states, training=training) * ops.cast(real, states.dtype)
        return states
