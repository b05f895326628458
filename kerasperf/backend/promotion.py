"""Moves layers to float32, and keeps that with a saved model."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from kerasperf.backend import internals
from kerasperf.backend.adapter import Adapter, wrap_class
from kerasperf.backend.internals import layers_of
from kerasperf.runtime.notices import notice
from kerasperf.runtime.precision import NARROW

Place = list[Any]  # a part's number and its class's name. Made-up names differ between processes
_MARK = "_kerasperf_promoted"
STORED = "kerasperf_promoted"  # beside a saved model's config, where Keras ignores it


def is_container(layer: object) -> bool:
    """Whether it is a Sequential or Functional model, which computes nothing itself."""
    return isinstance(layer, keras.Model) and type(layer).call.__module__.startswith("keras.")


def is_one_piece(layer: keras.Layer) -> bool:
    """Keras's own layers, such as attention, give their inner ones their policy when loaded."""
    is_keras = type(layer).__module__.startswith("keras.")
    return is_keras and not isinstance(layer, keras.Model | keras.layers.Wrapper)


def parts_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and those layers within it that can have a precision of their own."""
    layers = [one for one in layers_of(model) if not isinstance(one, keras.layers.InputLayer)]
    inner = {id(member) for layer in layers for member in _members(layer)[1:]}
    return [layer for layer in layers if id(layer) not in inner]


def narrow_parts(model: keras.Layer) -> list[keras.Layer]:
    """Those that compute in 16 bits."""
    return [part for part in parts_of(model) if any(map(_is_narrow, _members(part)))]


def names_of(parts: Iterable[keras.Layer]) -> list[str]:
    """A container moves only so as to pass its inputs on, and is left out."""
    return [part.name for part in parts if not is_container(part)]


def promoted_layers(model: keras.Model) -> list[str]:
    """The names of the layers that `fit` has moved to float32."""
    return names_of(part for part in parts_of(model) if _MARK in vars(part))


@contextlib.contextmanager
def widened(parts: Iterable[keras.Layer]) -> Iterator[None]:
    """Within this, they compute in float32."""
    with contextlib.ExitStack() as stack:
        for part in parts:
            for undo in _widen(part):
                stack.callback(undo)
        yield


def promote(model: keras.Model, parts: Iterable[keras.Layer]) -> None:
    """From now on they compute in float32, in all of the model's steps."""
    if not (parts := [part for part in parts if _MARK not in vars(part)]):
        return
    for part in parts:
        _widen(part)
        vars(part)[_MARK] = True
    for layer in layers_of(model):
        if isinstance(layer, keras.Model):
            Adapter.of(layer).remake()


def places_of(model: keras.Model, parts: Iterable[keras.Layer] | None = None) -> list[Place]:
    """Where these stand in the model, or else those that have been promoted."""
    wanted = None if parts is None else set(map(id, parts))
    return [
        [number, type(part).__name__]
        for number, part in enumerate(parts_of(model))
        if (_MARK in vars(part) if wanted is None else id(part) in wanted)
    ]


def parts_at(model: keras.Model, places: Iterable[Place]) -> list[keras.Layer]:
    """The reverse. Nothing, if the model is not laid out as it was."""
    known = {(number, type(part).__name__): part for number, part in enumerate(parts_of(model))}
    found = [known.get((number, kind)) for number, kind in places]
    if any(part is None for part in found):
        notice(
            f"{model.name} has other layers than when some were moved to float32, so none is "
            "moved now. fit moves them again if they overflow."
        )
        return []
    return found


def _members(part: keras.Layer) -> list[keras.Layer]:
    return layers_of(part) if is_one_piece(part) else [part]


def _is_narrow(layer: keras.Layer) -> bool:
    return layer.compute_dtype in NARROW and getattr(layer, "quantization_mode", None) is None


def _widen(part: keras.Layer) -> list[Callable[[], None]]:
    layers = [layer for layer in _members(part) if _is_narrow(layer) or is_container(layer)]
    return [internals.compute_in_float32(layer) for layer in layers]


def _write(write: Callable[..., tuple[str, str]], model: Any) -> tuple[str, str]:
    """A layer's config has its policy, but a subclassed model makes its layers anew."""
    config, metadata = write(model)
    if isinstance(model, keras.Model) and (places := places_of(model)):
        config = json.dumps({**json.loads(config), STORED: places})
    return config, metadata


def _read(read: Callable[..., Any], config: str | bytes, *given: Any, **named: Any) -> Any:
    model = read(config, *given, **named)
    if isinstance(model, keras.Model) and (places := json.loads(config).get(STORED)):
        promote(model, parts_at(model, places))
    return model


wrap_class(internals.MODEL_FILES, internals.WRITES_CONFIG, _write)
wrap_class(internals.MODEL_FILES, internals.READS_CONFIG, _read)
