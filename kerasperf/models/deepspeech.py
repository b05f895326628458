"""DeepSpeech2 (Amodei et al., 2016): two convolutions, then bidirectional GRUs."""

from typing import Any

import keras
from keras import ops

from kerasperf.layers.dropout import CheapDropout
from kerasperf.layers.recurrent import BidirectionalGRU
from kerasperf.layers.speech import SpectrogramConvolution, rearrange
from kerasperf.models.acoustic import STRIDE, AcousticModel, dense
from kerasperf.models.registry import CONV_LAYOUTS
from kerasperf.runtime.errors import check_choice, check_count

_CONVOLUTIONS = (((11, 41), (STRIDE, 2)), ((11, 21), (1, 2)))  # (time, frequency) window, strides
_FILTERS = 32
_DROPOUT = 0.5


@keras.saving.register_keras_serializable(package="kerasperf")
class DeepSpeech2(AcousticModel):
    """See `AcousticModel` for inputs and outputs.

    Args:
        depth: Bidirectional GRUs.
        units: Those of a GRU, in each direction. The dense layer after them has twice as many.
        conv_layout: The order of batch, time, frequency and channel in the convolutions. It
            changes their speed, and neither the weights nor the result.
        classes, features, width, dropout: As for `AcousticModel`.
    """

    def __init__(
        self,
        depth: int,
        units: int,
        conv_layout: str = "BTFC",
        classes: int = 29,
        features: int = 160,
        width: float = 1.0,
        dropout: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(classes, features, width, dropout, **kwargs)
        check_count("depth", depth)
        check_choice("conv_layout", conv_layout, CONV_LAYOUTS)
        self.depth = depth
        self.units = units
        self.conv_layout = conv_layout

        policy = self.dtype_policy
        filters, units = self._scaled(_FILTERS), self._scaled(units)
        self.convolutions = []
        channels, bands = 1, features
        for index, (window, strides) in enumerate(_CONVOLUTIONS):
            convolution = SpectrogramConvolution(
                channels, filters, window, strides, conv_layout, dtype=policy, name=f"conv{index}"
            )
            self.convolutions.append(convolution)
            channels, bands = filters, -(-bands // strides[1])
        self.grus = [
            BidirectionalGRU(
                2 * units if i else bands * filters, units, dtype=policy, name=f"gru{i}"
            )
            for i in range(depth)
        ]
        self.drop = CheapDropout(self._rate(_DROPOUT), dtype=policy, name="dropout")
        self.hidden = dense(2 * units, 2 * units, activation="relu", dtype=policy, name="hidden")
        self._finish(2 * units)

    def encode(self, features: Any, lengths: Any, real: Any, training: bool | None) -> Any:
        images = rearrange(features[..., None], "BTFC", self.conv_layout)
        for convolution in self.convolutions:
            images = convolution(images, real, training=training)
        images = rearrange(images, self.conv_layout, "BTFC")
        batch, time, bands, channels = ops.shape(images)
        states = ops.reshape(images, (batch, time, bands * channels))
        for index, gru in enumerate(self.grus):
            states = gru(self.drop(states, training=training) if index else states, lengths)
        return self.drop(self.hidden(states), training=training)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("depth", "units", "conv_layout")}
        return {**super().get_config(), **own}
