"""Keeps the statistics of normalising layers in float32, under a policy whose weights have 16 bits.

A step moves them by a hundredth of the way, which 16 bits round away long before they arrive. A
variance may also be too large for float16.
"""

from collections.abc import Callable
from typing import Any

import keras
from keras.layers import BatchNormalization, Normalization

from kerasperf.backend.adapter import Adapter, wrap_class
from kerasperf.backend.internals import layers_of
from kerasperf.optimizers.masters.masters import is_narrow, widen
from kerasperf.runtime.precision import NARROW


def build_statistics_wide() -> None:
    """For the layers that are built from now on, so that nothing loaded into them is rounded."""
    wrap_class(keras.Layer, "add_weight", _add_weight)  # where `kp.accelerate` replaces it
    wrap_class(Normalization, "__init__", _in_float32)


def widen_statistics(model: keras.Model) -> None:
    """For layers that were built before that."""
    layers = layers_of(model)
    weights = [
        w for layer in layers if isinstance(layer, BatchNormalization) for w in layer.weights
    ]
    narrow = [w for w in weights if is_narrow(w) and w.name.startswith(("moving_", "renorm_"))]
    for weight in narrow:
        widen(weight)
    for layer in layers if narrow else ():
        if isinstance(layer, keras.Model):
            Adapter.of(layer).remake()  # a step that has been traced reads the old ones


def _in_float32(run: Callable[..., None], layer: Normalization, *given: Any, **named: Any) -> None:
    """It works its variance out in the type that it computes in."""
    is_wide = keras.dtype_policies.get(named.get("dtype")).variable_dtype not in NARROW
    run(layer, *given, **(named if is_wide else {**named, "dtype": "float32"}))


def _add_weight(run: Callable[..., Any], layer: keras.Layer, *given: Any, **named: Any) -> Any:
    is_statistic = named.get("trainable") is False and named.get("autocast") is False
    is_statistic = is_statistic and isinstance(layer, BatchNormalization)
    if is_statistic and layer.variable_dtype in NARROW and len(given) < 3:
        named["dtype"] = named.get("dtype") or "float32"
    return run(layer, *given, **named)
