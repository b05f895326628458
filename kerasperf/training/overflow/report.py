"""`kp.find_overflow`, and the words for what a search has found."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.steps import Batch
from kerasperf.backend.internals import layers_of
from kerasperf.backend.promotion import names_of, narrow_parts
from kerasperf.runtime.errors import InputError
from kerasperf.training.overflow.causes import cause_of
from kerasperf.training.overflow.probe import predicts, probe
from kerasperf.training.overflow.search import Parting, Search
from kerasperf.training.overflow.values import SMALLEST, Point

_LISTED = 8


@dataclasses.dataclass(frozen=True)
class OverflowReport:
    """What `kp.find_overflow` has found. Print it to read it all.

    Attributes:
        layers: The names of the layers where 16 and 32 bits first part, in the order of the step.
        needs_float32: Those of the fewest layers that mend the step by computing in float32.
        cause: If the step is not finite in float32 either, why.
    """

    layers: list[str]
    needs_float32: list[str]
    cause: str | None
    text: str

    def __repr__(self) -> str:
        return self.text


@contextlib.contextmanager
def _keeping_host_seeds() -> Iterator[None]:
    """Not for `fit`, where the threads that read the data would repeat their draws."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def find_overflow(
    model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None
) -> OverflowReport:
    """Runs one training step in 16 and in 32 bits, and names the layers where they first part.

    It looks at the forward and the backward pass, inside nested and subclassed models too. The
    weights, statistics, seeds, metrics and policies stay as they were.

        print(kp.find_overflow(model, x[:32], y[:32]))

    Args:
        model: Any model. With no loss, or no `y` for it, its outputs' mean is differentiated.
        x: The inputs of one batch, as arrays or tensors.
        y: Its labels.
        sample_weight: Its weights.
    """
    if not isinstance(model, keras.Model):
        raise InputError(f"`model` must be a Keras model. Received: {type(model).__name__}.")
    batch = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
    batch = keras.tree.map_structure(_as_tensor, keras.tree.lists_to_tuples(batch))
    Adapter.of(model).sync()
    if not (all(layer.built for layer in layers_of(model)) or predicts(model, batch)):
        probe(model, batch, 1.0, backward=False)  # its own step may be all that builds it
    with _keeping_host_seeds():  # not before, as new layers must not repeat this model's seeds
        return _report(model, batch)


def _report(model: keras.Model, batch: Batch) -> OverflowReport:
    search = Search(model, batch)
    if (error := search.wide.error) is not None:
        raise InputError(f"{model.name} cannot take this batch in float32: {error}") from error
    if not search.wide.is_finite:
        cause = cause_of(model, batch, batch, search.wide, "the batch")
        return OverflowReport([], [], cause, cause)
    lines = [describe(one) for one in search.partings]
    if search.narrow.error is not None:
        lines.append(f"In 16 bits the step fails: {str(search.narrow.error).strip()}")
    lines.append(_conclusion(model, search))
    return OverflowReport(_culprits_of(search), names_of(search.cure), None, "\n".join(lines))


def _culprits_of(search: Search) -> list[str]:
    found = [one.through if one.culprit is None else one.culprit for one in search.partings]
    return list(dict.fromkeys(one.name for one in found if one is not None))


def describe(parting: Parting) -> str:
    """One sentence, with the magnitudes of the values in both precisions."""
    seen, culprit = parting.narrow, parting.culprit
    if culprit is not None:
        who = f"`{culprit.name}` ({type(culprit).__name__})"
    else:
        who = "The loss" if parting.through is None else f"The loss of `{parting.through.name}`"
    what = seen.point.value
    if seen.point is Point.LOSS:
        what = "its value"
    elif culprit is not seen.at or seen.point is Point.GIVEN:
        what = f"the gradient for `{seen.at.name}`"
        what = what if seen.point.is_backward else f"what it passes to `{seen.at.name}`"
    direction = "backward" if seen.point.is_backward else "forward"
    text = f"{who}, {direction}: {what} is {parting.wide} in float32, but {seen.values} in 16 bits."
    if parting.inputs is not None:
        smallest = parting.inputs[1].smallest
        text += f" Its input falls to {smallest:.2g}, and float16 ends at {SMALLEST:.1g}."
    return text


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    return ", ".join(f"`{name}`" for name in names[:_LISTED]) + more


def _conclusion(model: keras.Model, search: Search) -> str:
    if not names_of(narrow_parts(model)):
        return f"No layer of {model.name} computes in 16 bits."
    if not search.partings and not search.cure:
        return "On this batch, no layer leaves the range of its 16 bits."
    if not search.cure:
        return "The loss and the gradients are sound all the same."
    cure = f"The step is sound with {listed(names_of(search.cure) or [model.name])} in float32."
    if all(one.narrow.point.is_backward for one in search.partings):
        cure += " This is at a loss scale of 1, and a lower one may do instead."
    return cure


def _as_tensor(value: Any) -> Any:
    if value is None or ops.is_tensor(value):
        return value
    if not hasattr(value, "__array__"):
        raise InputError(
            "`x`, `y` and `sample_weight` must be the arrays of one batch. Received: "
            f"{type(value).__name__}. Of a dataset, pass `*next(iter(dataset))`."
        )
    array = np.asarray(value)
    return ops.convert_to_tensor(array, keras.config.floatx() if array.dtype.kind == "f" else None)
