"""`kp.accelerate`: a user's own model on the fast layers."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kerasperf import layers
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

_FAST = {getattr(keras.layers, name): getattr(layers, name) for name in layers.__all__}
# These arguments may be the user's own objects, which a config only names.
_OBJECTS = ("activation", "initializer", "regularizer", "constraint")
_SEQUENCE_LAYERS = (
    keras.layers.MultiHeadAttention,
    keras.layers.GroupQueryAttention,
    keras.layers.RNN,
    keras.layers.Bidirectional,
)
_LISTED = 10


def accelerate(model: Any) -> Any:
    """Returns an equivalent model on the fast layers, not yet compiled.

    Both models hold the same variables, so training one trains the other, and a weights file
    of either loads into both. Nested models are converted too. Shared layers stay shared, and
    frozen ones frozen. A notice lists what might have gained and is left as it is.

        model = kp.accelerate(keras.applications.ResNet50())

    Args:
        model: A Sequential or Functional model. One of another class is returned as it is.
    """
    if not isinstance(model, keras.Model):
        raise InputError(f"`model` must be a Keras model. Received: {type(model).__name__}.")
    conversion = _Conversion(model)
    fast = conversion(model)
    if left := conversion.left:
        more = f"; and {len(left) - _LISTED} more" if len(left) > _LISTED else ""
        notice(f"kp.accelerate leaves these as they are: {'; '.join(left[:_LISTED])}{more}.")
    return fast


class _Conversion:
    """Gives each layer's replacement, the same one every time that the layer is met."""

    def __init__(self, model: Any) -> None:
        self._done: dict[int, Any] = {}
        self._held = {id(weight) for weight in _weights_of_others(model)}
        self.left: list[str] = []

    def __call__(self, layer: Any) -> Any:
        if id(layer) not in self._done:
            self._done[id(layer)] = self._convert(layer)
        return self._done[id(layer)]

    def _convert(self, layer: Any) -> Any:
        if reason := _obstacle(layer):
            self.left.append(f"{layer.name} ({reason})")
        elif _is_stock_model(layer):
            return self._fast_model(layer)
        elif type(layer) in _FAST:
            if not any(id(weight) in self._held for weight in layer.weights):
                return _fast_layer(layer)
            # Two layers on the same variables would be saved apart, and load untied.
            self.left.append(f"{layer.name} (a layer that is left holds it too)")
        return layer

    def _fast_model(self, model: Any) -> Any:
        with _policy(model.dtype_policy):  # a model takes the global one, and casts its inputs
            if isinstance(model, keras.Sequential):
                inputs = [
                    keras.Input(
                        batch_shape=x.shape,
                        dtype=x.dtype,
                        sparse=x.sparse,
                        ragged=x.ragged,
                        name=x.name,
                    )
                    for x in getattr(model, "inputs", [])
                ]
                members = [*inputs, *map(self, model.layers)]
                return keras.Sequential(members, model.trainable, model.name)
            # A compiled model's clone would get a new optimizer, without what `kp.compile` adds.
            bare = keras.Model(model.input, model.output, name=model.name)
            fast = keras.models.clone_model(bare, model.input, clone_function=self)
        with _trainable_kept([*_members(fast), *_members(model), *model.weights]):
            if not model.trainable:
                fast.trainable = False
        return fast


def _is_stock_model(layer: Any) -> bool:
    return isinstance(layer, keras.Model) and _package_of(layer) == "keras"


def _weights_of_others(layer: Any) -> Iterator[Any]:
    """Those of the layers in it that have no fast form, and of all that these hold."""
    if _is_stock_model(layer):
        for member in layer.layers:
            yield from _weights_of_others(member)
    elif type(layer) not in _FAST:
        yield from layer.weights


def _obstacle(layer: Any) -> str | None:
    """Why a layer that may have a faster form cannot be given it."""
    if _package_of(layer) == "kerasperf" or not isinstance(layer, keras.layers.Layer):
        return None
    kind = type(layer).__name__
    if _package_of(layer) != "keras":
        has_work = layer.weights or not layer.built or isinstance(layer, tuple(_FAST))
        return f"{kind} is not Keras's own class" if has_work else None
    if type(layer) not in _FAST:
        inside = getattr(layer, "layer", None)
        is_slow = (
            "Conv" in kind
            or isinstance(layer, _SEQUENCE_LAYERS)
            or isinstance(inside, (*_FAST, keras.Model))
        )
        return f"{kind} has no fast form" if is_slow else None
    if not layer.built:
        return "it is not built yet, so give the model an Input"
    if getattr(layer, "lora_enabled", False) or layer.quantization_mode:
        return "it is quantized, or has LoRA"
    if getattr(layer, "groups", 1) > 1:
        return "it has groups"
    return None


def _fast_layer(layer: Any) -> Any:
    config = layer.get_config()
    config.update({name: getattr(layer, name) for name in config if name.endswith(_OBJECTS)})
    fast = _FAST[type(layer)](**{**config, "dtype": layer.dtype_policy, "trainable": True})
    by_name = {weight.name: weight for weight in layer.weights}

    def existing_weight(*, name: str, trainable: bool = True, **_: Any) -> Any:
        by_name[name].trainable = trainable  # decides whether the layer can ever unfreeze it
        return by_name[name]

    with _trainable_kept(layer.weights):
        if by_name:
            fast.add_weight = existing_weight
            fast.build_from_config(layer.get_build_config())
            del fast.add_weight
        fast.trainable = layer.trainable
    return fast


def _members(model: Any) -> Iterator[Any]:
    """Its layers at every depth, each model before what it holds."""
    for layer in model.layers:
        yield layer
        if isinstance(layer, keras.Model):
            yield from _members(layer)


@contextlib.contextmanager
def _trainable_kept(items: Sequence[Any]) -> Iterator[None]:
    """Setting `trainable` reaches all that a layer holds. This undoes that, in the given order."""
    before = [item.trainable for item in items]
    try:
        yield
    finally:
        for item, trainable in zip(items, before, strict=True):
            if item.trainable != trainable:
                item.trainable = trainable


@contextlib.contextmanager
def _policy(policy: Any) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _package_of(layer: Any) -> str:
    return type(layer).__module__.partition(".")[0]
