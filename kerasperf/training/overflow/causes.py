"""Says what is wrong with a step that is not finite in float32 either."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasperf.backend.interface.steps import Batch
from kerasperf.distribute.replicas import name_of
from kerasperf.runtime.precision import NARROW
from kerasperf.training.overflow.probe import Probe
from kerasperf.training.overflow.search import culprit_of
from kerasperf.training.overflow.values import Sighting, is_real, on_host

_KINDS = ("input", "label", "sample weight")


def cause_of(model: keras.Model, batch: Batch, wide: Probe, where: str) -> str:
    """Sentences on the `wide` probe of a batch, which is named as `where`."""
    found = next(_in_data(model, batch, where), None) or next(_in_weights(model), None)
    if found:
        return f"Precision is not the cause. {found}"
    for loss in keras.tree.flatten(getattr(model, "loss", None)):
        if isinstance(loss, keras.losses.Loss) and loss.dtype in NARROW:
            return f'The loss `{loss.name}` computes in {loss.dtype}. Give it dtype="float32".'
    return _in_layers(model, wide, where)


def _in_data(model: keras.Model, batch: Batch, where: str) -> Iterator[str]:
    """NaN comes first, since an infinity may be a mask's."""
    for word, test in (("NaN", np.isnan), ("infinite", np.isinf)):
        for name, tensor in _named(model, batch):
            array = on_host(tensor) if is_real(tensor) else None
            if array is None or not test(array).any():
                continue
            first = np.argwhere(test(array))[0]
            if hasattr(tensor, "values") or not len(first):  # a sparse one's are not in rows
                yield f"The {name} is {word} in {where}."
                continue
            rows = int(test(array).reshape(len(array), -1).any(1).sum())
            others = f", and in {rows - 1} more of its rows" * (rows > 1)
            place = f", at {first[1:].tolist()}" * (len(first) > 1)
            yield f"The {name} is {word} in row {first[0]} of {where}{place}{others}."


def _named(model: keras.Model, batch: Batch) -> Iterator[tuple[str, Any]]:
    for kind, data in zip(_KINDS, keras.utils.unpack_x_y_sample_weight(batch), strict=True):
        leaves = list(_leaves(data, ""))
        inputs = getattr(model, "inputs", None) or () if kind == "input" else ()
        is_listed = len(inputs) == len(leaves) and not isinstance(data, dict)
        for place, (path, leaf) in enumerate(leaves):
            given = getattr(inputs[place], "name", "") if is_listed else ""
            name = path if given.startswith("keras_tensor") else given or path
            yield f"{kind} `{name}`" if name else kind, leaf


def _leaves(data: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(data, dict | list | tuple):
        yield path, data
        return
    for key, member in data.items() if isinstance(data, dict) else enumerate(data):
        yield from _leaves(member, f"{path}/{key}" if path else str(key))


def _in_weights(model: keras.Model) -> Iterator[str]:
    """An infinity in a weight that is not trained may be meant."""
    for weight in model.weights:
        array = on_host(weight.numpy()) if "float" in weight.dtype else None
        if array is not None and (np.isnan(array) | (np.isinf(array) & weight.trainable)).any():
            yield (
                f"The weight `{name_of(weight)}` is not finite itself. It was loaded so, or the "
                "optimizer made it so, as a huge learning rate or an epsilon of 0 can."
            )


def _in_layers(model: keras.Model, wide: Probe, where: str) -> str:
    seen = wide.sightings
    first = next(one for one in seen if one.values.not_finite)
    nan = next((one for one in seen if one.values.nans), first)
    text = f"With all layers in float32 too, {_made(model, seen, first)} of {where}"
    if nan is not first:
        text += f", and then {_made(model, seen, nan)}"
    return (
        f"{text}. Look there for a logarithm, root or division that its values do not suit, or for "
        "a cast to float16. If the loss had been growing, lower the learning rate."
    )


def _made(model: keras.Model, seen: list[Sighting], one: Sighting) -> str:
    culprit = culprit_of(model, one, seen[: seen.index(one)])
    who = "the loss" if culprit is None else f"`{culprit.name}`"
    what = "NaN" if one.values.nans else "infinity"
    direction = "backward" if one.point.is_backward else "forward"
    return f"{who} makes the first {what} in the {direction} pass"
