"""`kp.accelerate`: a user's own model on the fast layers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from kerasperf import layers
from kerasperf.backend.derived import own_weights
from kerasperf.backend.internals import layers_of
from kerasperf.layers import stock
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

_FAST = {getattr(keras.layers, name): getattr(layers, name) for name in layers.__all__}
# These arguments may be the user's own objects, which a config only names.
_OBJECTS = ("activation", "initializer", "regularizer", "constraint")
_SEQUENCE_LAYERS = (keras.layers.GroupQueryAttention, keras.layers.RNN)
_LISTED = 10


def accelerate(model: Any) -> Any:
    """Returns an equivalent model on the fast layers, not yet compiled.

    Both models hold the same variables, so training one trains the other, and a weights file
    of either loads into both. Nested models are converted too. Shared layers stay shared, and
    frozen ones frozen. Keras's layers within a layer or model of another class are sped up where
    they are. A notice lists what might have gained and is left as it is.

        model = kp.accelerate(keras.applications.ResNet50())

    Args:
        model: Any model. One that is not Sequential or Functional is itself returned.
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
        if _is_stock_model(layer):
            return self._fast_model(layer)
        if not isinstance(layer, keras.Layer):
            return layer
        # Two layers on the same variables would be saved apart, and load untied.
        is_free = not any(id(weight) in self._held for weight in layer.weights)
        if type(layer) in stock.KINDS and layer.built and is_free and _can_be_copied(layer):
            layer = _copy_of(layer)
        for member in layers_of(layer):
            if reason := _obstacle(member):
                self.left.append(f"{member.name} ({reason})")
            stock.speed_up(member)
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
    """Those of the layers in it that are not copied, and of all that these hold."""
    if _is_stock_model(layer):
        for member in layer.layers:
            yield from _weights_of_others(member)
    elif type(layer) not in stock.KINDS:
        yield from layer.weights


def _obstacle(layer: Any) -> str | None:
    """Why a layer that may have a faster form is not given it."""
    kind, package = type(layer).__name__, _package_of(layer)
    if package == "kerasperf":
        return None
    if package != "keras":
        if not layer.built:
            return "it is not built yet, so layers that it makes later are missed"
        return f"{kind} is not Keras's own class" if isinstance(layer, stock.KINDS) else None
    if type(layer) not in stock.KINDS:
        is_slow = "Conv" in kind or isinstance(layer, _SEQUENCE_LAYERS)
        return f"{kind} has no fast form" if is_slow else None
    if layer.quantization_mode:
        return "it is quantized"
    return "it has groups" if getattr(layer, "groups", 1) > 1 else None


def _can_be_copied(layer: Any) -> bool:
    """Whether its config and its weights are all that it has."""
    return not any(
        getattr(member, "lora_enabled", False) or _obstacle(member) or _has_own_call(member)
        for member in layers_of(layer)
    )


def _has_own_call(layer: Any) -> bool:
    own = vars(layer).get("call")
    return own is not None and not getattr(own, "__module__", "").startswith("kerasperf.")


def _copy_of(layer: Any) -> Any:
    """A layer on the same variables, of our subclass if there is one."""
    config = layer.get_config()
    for name in [name for name in config if name.endswith(_OBJECTS)]:
        config[name] = getattr(layer, name if hasattr(layer, name) else f"_{name}")
    kind = _FAST.get(type(layer), type(layer))
    copy = kind(**{**config, "dtype": layer.dtype_policy, "trainable": True})
    members = layers_of(layer)
    by_name = {(one.name, w.name): w for one in members for w in own_weights(one)}

    def existing_weight(owner: Any, *_: Any, name: str, trainable: bool = True, **__: Any) -> Any:
        weight = by_name[owner.name, name]
        weight.trainable = trainable  # decides whether the layer can ever unfreeze it
        return weight

    with _trainable_kept(layer.weights):
        if by_name:
            with _adding_weights_by(existing_weight):
                copy.build_from_config(layer.get_build_config())
        for old, new in zip(members, layers_of(copy), strict=True):
            new.trainable = old.trainable
            if hasattr(old, "seed_generator"):
                new.seed_generator.state.assign(old.seed_generator.state)
    return copy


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
def _adding_weights_by(add_weight: Callable[..., Any]) -> Iterator[None]:
    """On the class, since attention makes its projections and builds them in one go."""
    before, keras.Layer.add_weight = keras.Layer.add_weight, add_weight
    try:
        yield
    finally:
        keras.Layer.add_weight = before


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
