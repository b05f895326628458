"""The end of a user's classifier: getting its logits, and giving it other classes."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.backend import promotion
from kerasperf.backend.adapter import replaced
from kerasperf.backend.internals import compute_in_float32
from kerasperf.runtime.errors import InputError
from kerasperf.tasks.own.probing import Probe, as_array

Forward = Callable[..., Any]

_LAST_LAYERS = 5  # among which the logits are looked for
_SQUASHES = (keras.activations.softmax, keras.activations.sigmoid)
_OF_A_HEAD = (*_SQUASHES, keras.activations.linear, keras.activations.log_softmax)
_LEAST_CHANCE = 1e-37


def classes_of(found: Probe, name: str) -> int:
    """One output stands for two classes, and is the second one's."""
    outputs = found.outputs
    if not ops.is_tensor(outputs) or len(outputs.shape) != 2:
        shapes = keras.tree.map_structure(lambda output: str(output.shape), outputs)
        raise InputError(
            f"A classifier must have one output, of shape (batch, classes), but {name} gives "
            f"{shapes}. End it with a Dense layer, after GlobalAveragePooling2D if need be."
        )
    return max(2, outputs.shape[1])


def giving_logits(forward: Forward, found: Probe) -> Forward:
    """The model's `call`, stopped short of its softmax or sigmoid.

    The logarithm of a probability would do only until that underflows, and has no gradient then.
    """
    source, outputs = _source_of_logits(found), as_array(found.outputs)
    are_chances = outputs.shape[1] > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(1), 1)

    def call(*given: Any, **named: Any) -> Any:
        if source is not None:
            seen: list[Any] = []
            with replaced(source, call=_noting(source, seen)):
                forward(*given, **named)
            logits = ops.reshape(ops.cast(seen[-1], "float32"), (-1, outputs.shape[1]))
        else:
            logits = ops.cast(forward(*given, **named), "float32")
            logits = ops.log(ops.maximum(logits, _LEAST_CHANCE)) if are_chances else logits
        return ops.pad(logits, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else logits

    return call


def widen(found: Probe) -> None:
    """The last layer with weights, and all after it, compute in float32."""
    for layer, _ in reversed(found.calls):
        if layer.compute_dtype != "float64" and layer.quantization_mode is None:
            compute_in_float32(layer)
        if layer.weights:
            return


def weights_of(found: Probe) -> list[keras.Variable]:
    """Those with an entry for each output: of the last kernel's layer, and of any after it."""
    weights: list[keras.Variable] = []
    for layer, _ in reversed(found.calls):
        weights += [w for w in layer.weights if tuple(w.shape[-1:]) == (found.outputs.shape[1],)]
        if any(len(weight.shape) > 1 for weight in layer.weights):
            break
    return weights


def with_classes(model: keras.Model, found: Probe, classes: int) -> keras.Model | None:
    """The same layers, but for a new last Dense one. None if the model has no such layer."""
    head: Any = next((layer for layer, _ in reversed(found.calls) if layer.weights), None)
    if not isinstance(head, keras.layers.Dense) or head.activation not in _OF_A_HEAD:
        return None
    config = {**head.get_config(), "units": classes, "trainable": True, "dtype": "float32"}
    new = {id(head): keras.layers.Dense.from_config(config)}
    last = found.calls[-1][0]
    if getattr(last, "activation", None) is keras.activations.sigmoid:  # it suits two classes
        if last is not head:
            new[id(last)] = keras.layers.Activation("softmax", name=last.name, dtype="float32")
        new[id(last)].activation = keras.activations.softmax

    def swapped(layer: Any) -> Any:
        weights = getattr(layer, "weights", ())
        if not (promotion.is_container(layer) and any(w is head.weights[0] for w in weights)):
            return new.get(id(layer), layer)
        if isinstance(layer, keras.Sequential):
            first = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in layer.inputs]
            return keras.Sequential([*first, *map(swapped, layer.layers)], name=layer.name)
        bare = keras.Model(layer.input, layer.output, name=layer.name)
        return keras.models.clone_model(bare, layer.input, clone_function=swapped)

    if type(model).__module__.partition(".")[0] != "keras" or head.units != found.outputs.shape[1]:
        return None
    try:
        changed = swapped(model)
    except ValueError:  # a layer after it, such as Reshape, counts on the old number
        return None
    return changed if changed.outputs[0].shape[-1] == classes else None


def _source_of_logits(found: Probe) -> keras.Layer | None:
    """The last layer whose output, before any activation, is what the model's is a squash of."""
    outputs = as_array(found.outputs)
    for layer, inputs in found.calls[: -_LAST_LAYERS - 1 : -1]:
        if isinstance(layer, keras.layers.Softmax):
            continue
        seen: list[Any] = []
        try:
            with promotion.widened([layer]), replaced(layer, call=_noting(layer, seen)):
                layer(inputs)
            logits = as_array(seen[-1]).reshape(outputs.shape)
        except (ValueError, TypeError):  # it has several inputs, or outputs of another size
            continue
        squashes = _SQUASHES[outputs.shape[1] == 1 :]
        if not np.array_equal(logits, outputs) and any(
            np.allclose(as_array(squash(ops.array(logits))), outputs, atol=1e-4)
            for squash in squashes
        ):
            return layer
    return None


def _noting(layer: keras.Layer, seen: list[Any]) -> Forward:
    """The layer's `call` with no squash at its end, which adds its output to `seen`."""
    call, is_squashed = layer.call, getattr(layer, "activation", None) in _SQUASHES

    def noted(*given: Any, **named: Any) -> Any:
        with replaced(layer, **{"activation": keras.activations.linear} if is_squashed else {}):
            seen.append(call(*given, **named))
        return seen[-1]

    return noted
