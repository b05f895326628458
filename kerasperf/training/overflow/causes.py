"""Says what is wrong with a step that is not finite in float32 either."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.backend.interface.steps import Batch
from kerasperf.backend.promotion import narrow_parts, widened
from kerasperf.distribute.replicas import name_of
from kerasperf.runtime.precision import NARROW
from kerasperf.training.overflow.probe import Probe, probe
from kerasperf.training.overflow.search import culprit_of
from kerasperf.training.overflow.values import Sighting, is_real, on_host

_KINDS = ("input", "label", "sample weight")


def cause_of(model: keras.Model, batch: Batch, rows: Batch, wide: Probe, where: str) -> str:
    """Sentences on the `wide` probe of some `rows` of a batch, which is named as `where`."""
    if not (found := next(_in_data(model, batch, where), None)):
        return _in_model(model, wide, where)
    # A NaN may mark a missing value that the model leaves out, and an infinity may be a mask's.
    with widened(narrow_parts(model)):
        filled = probe(model, keras.tree.map_structure(_filled, rows), wide.scale)
    if filled.is_finite or filled.error is not None:
        return f"Precision is not the cause. {found}"
    return f"{found} But the step also fails without that. {_in_model(model, filled, where)}"


def _filled(leaf: Any) -> Any:
    """With the mean of its finite values in the place of the others."""
    array = on_host(leaf) if is_real(leaf) and not hasattr(leaf, "values") else None
    if array is None or (finite := np.isfinite(array)).all():
        return leaf
    mean = array[finite].mean() if finite.any() else 1.0
    return ops.convert_to_tensor(np.where(finite, array, mean), leaf.dtype)


def _in_model(model: keras.Model, wide: Probe, where: str) -> str:
    if found := next(_in_weights(model), None):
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
