"""Makes a built model compute in the run's precision, whatever policy it was saved with."""

import keras

from kerasperf.backend.internals import compute_in_float32, layers_of
from kerasperf.backend.promotion import is_container, promoted_layers
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.precision import NARROW, PRECISIONS

_PREPROCESSING = "keras.src.layers.preprocessing"


def set_precision(model: keras.Model, name: str) -> None:
    """The global policy is the run's. Quantized and float64 layers stay as they are.

    Where a model mixes 16 bits with float32, its author chose the float32 layers, and they stay.
    """
    policy = keras.config.dtype_policy()
    layers = [layer for layer in layers_of(model) if _has_plain_policy(layer)]
    narrow = [layer for layer in layers if layer.compute_dtype in NARROW]
    if policy.compute_dtype not in NARROW:
        for layer in (*narrow, *filter(is_container, layers)):
            compute_in_float32(layer)
        return
    is_mixed = any(map(_has_weights, narrow)) or promoted_layers(model)
    moving = [layer for layer in (narrow if is_mixed else layers) if not _passes_inputs_on(layer)]
    for layer in moving:
        if _has_weights(layer) and layer.variable_dtype != policy.variable_dtype:
            kept = layer.variable_dtype
            raise InputError(
                f"{name} keeps its weights in {kept}, which {policy.name} does not. Give "
                f"--precision={kept if kept in NARROW else f'mixed_{policy.compute_dtype}'}."
            )
    for layer in moving:
        layer.dtype_policy = policy
    for layer in filter(_passes_inputs_on, layers):
        compute_in_float32(layer)


def _passes_inputs_on(layer: keras.Layer) -> bool:
    """16 bits would round ids, and overflow on raw features."""
    return is_container(layer) or type(layer).__module__.startswith(_PREPROCESSING)


def _has_plain_policy(layer: keras.Layer) -> bool:
    return layer.dtype_policy.name in (*PRECISIONS, *NARROW) and not isinstance(
        layer, keras.layers.InputLayer
    )


def _has_weights(layer: keras.Layer) -> bool:
    return bool(layer.weights) and len(layers_of(layer)) == 1 and not _passes_inputs_on(layer)
