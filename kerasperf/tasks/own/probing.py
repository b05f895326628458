"""Finds out what a model is by running it once, since its layers may be of any class."""

import dataclasses
from typing import Any

import keras
import numpy as np

from kerasperf.backend import promotion
from kerasperf.backend.internals import before_casts, layers_of
from kerasperf.tasks.own.building import failing_as

_START_AT_CONSTANTS = ("bias", "beta", "moving_mean")


@dataclasses.dataclass(frozen=True)
class Probe:
    """A forward pass in float32.

    Attributes:
        calls: In order, each layer that has none within it, with its first input.
        outputs: The model's, in its own structure.
    """

    calls: list[tuple[keras.Layer, Any]]
    outputs: Any


def probe(model: keras.Model, inputs: Any, name: str, cure: str = "") -> Probe:
    """It also builds a model that was not built."""
    calls: list[tuple[keras.Layer, Any]] = []

    def see(layer: keras.Layer, arguments: Any) -> None:
        first = next(iter(keras.tree.flatten(arguments)), None)
        if keras.ops.is_tensor(first) or isinstance(first, np.ndarray):  # not while it is built
            calls.append((layer, first))

    shapes = ", ".join(str(part.shape) for part in keras.tree.flatten(inputs))
    with failing_as(f"{name} fails on inputs of shape {shapes}", cure):
        if isinstance(model, keras.Sequential) and not model.built:  # or it keeps this batch size
            model.build((None, *inputs.shape[1:]))
        if not all(layer.built for layer in layers_of(model)):
            model(inputs)
        with promotion.widened(promotion.parts_of(model)), before_casts(see):
            outputs = model(inputs)
    return Probe([call for call in calls if len(layers_of(call[0])) == 1], outputs)


def input_specs(model: keras.Model) -> Any:
    """Its inputs as `keras.KerasTensor`s, in its own structure. None if it does not know them."""
    if inputs := getattr(model, "inputs", None):
        return (
            inputs[0] if isinstance(model, keras.Sequential) and len(inputs) == 1 else model.input
        )
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape is None:
        return None
    return keras.tree.map_shape_structure(lambda one: keras.KerasTensor((None, *one[1:])), shape)


def trained_weights(model: keras.Model) -> list[keras.Variable]:
    """Its biases, offsets and moving means that have left the constants at which they start."""
    found = []
    for weight in model.weights:
        if weight.name.endswith(_START_AT_CONSTANTS):
            values = np.unique(as_array(weight))
            if len(values) > 1 and not set(values) <= {0, 1}:  # an LSTM's starts with both
                found.append(weight)
    return found


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(tensor), "float32")
