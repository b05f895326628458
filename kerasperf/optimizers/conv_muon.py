"""Keras's Muon, extended to the kernels of convolutions."""

import re
from typing import Any

import keras
from keras import ops

from kerasperf.backend.interface.tensors import Tensor, Variable


@keras.saving.register_keras_serializable(package="kerasperf")
class ConvMuon(keras.optimizers.Muon):
    """`keras.optimizers.Muon`, which also takes a convolution's kernel as a matrix.

    The matrix has a column for each filter. Keras's class leaves such kernels to AdamW. The
    arguments are the same.

        optimizer = kp.optimizers.ConvMuon(0.01, exclude_layers=["logits"])
    """

    def _should_use_adamw(self, variable: Variable) -> bool:
        if len(variable.shape) <= 2:
            return super()._should_use_adamw(variable)
        is_table = self.exclude_embeddings and "embedding" in variable.path.lower()
        return is_table or any(re.search(name, variable.path) for name in self.exclude_layers)

    def zeropower_via_newtonschulz5(self, x: Tensor, steps: int) -> Tensor:
        return ops.reshape(super().zeropower_via_newtonschulz5(_matrix(x), steps), x.shape)

    def lr_adjust(self, x: Tensor) -> Tensor:
        return ops.reshape(super().lr_adjust(_matrix(x)), x.shape)


def _matrix(kernel: Any) -> Tensor:
    return ops.reshape(kernel, (-1, kernel.shape[-1]))
