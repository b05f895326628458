"""Notices an overflow that skips no update: it turns a layer's output to zeros.

A division by a variance that is infinite does that, and all gradients stay finite. But those that
pass through the layer are zero, so some weights never move.
"""

import math
import zlib

import keras
import numpy as np

from kerasperf.backend.adapter import Adapter
from kerasperf.backend.promotion import is_container, narrow_parts

_LARGEST_READ = 2**16  # values of a weight


class Stillness:
    """Reads the small weights of a model now, and once more in `has_still_weight`."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        weights = model.trainable_weights if _has_own_arithmetic(model) else []
        self._weights = [w for w in weights if 1 < math.prod(w.shape) <= _LARGEST_READ]
        self._before = self._checksums()

    def has_still_weight(self) -> bool:
        return any(old == new for old, new in zip(self._before, self._checksums(), strict=True))

    def _checksums(self) -> list[int]:
        values = Adapter.of(self._model).read(self._weights) if self._weights else []
        return [zlib.crc32(np.asarray(value).tobytes()) for value in values]


def _has_own_arithmetic(model: keras.Model) -> bool:
    """Keras's layers and ours take their variances in float32."""
    for part in narrow_parts(model):
        operations = getattr(part, "operations", ()) if is_container(part) else ()
        is_known = type(part).call.__module__.split(".")[0] in ("keras", "kerasperf")
        has_plain = not all(isinstance(one, keras.Layer) for one in operations)
        if has_plain or not is_known or isinstance(part, keras.layers.Lambda):
            return True
    return False
