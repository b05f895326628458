"""`train --fine_tune`: starts a new model from a stored run's weights."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasperf.backend import derived
from kerasperf.backend.internals import layers_of
from kerasperf.callbacks.checkpoint.paths import Named, variables_of
from kerasperf.models import registry
from kerasperf.runs import stored_config
from kerasperf.runs.config import RunConfig
from kerasperf.runs.opening import open_stored
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import location
from kerasperf.tasks.task import Task

_HEAD = re.compile(r"(^|/)logits/[^/]+$")  # its last axis has an entry for each class
_TABLE = re.compile(r"/table$")  # it has a row for each token


def take_weights(task: Task[RunConfig], model: Any) -> None:
    """Gives `model` the weights of the run that it is tuned from. All workers call it together.

    Where a weight has an entry for each class, those of the classes that both runs have are taken
    by name, in whatever order they stand. Those of new classes stay as they were drawn.
    """
    config, folder = task.config, location(str(task.config.fine_tune))
    trained = stored_config.read(folder).model
    if trained != config.model and {trained, config.model} & registry.MODELS.keys():
        raise InputError(f"The run in {folder} is of {trained}, and not of {config.model}.")
    source = open_stored(
        stored_config.read(folder, model=config.model), config.fine_tune_checkpoint
    )
    old, new = (variables_of(one)["weights"] for one in (source.model, model))
    if odd := sorted(old.keys() ^ new.keys()):
        raise _misfit(config, f"only one of the two has `{odd[0]}`")
    were, are = source.task.labels(), task.labels()
    axes = {} if were == are else _class_axes(model, new, len(are))
    place = {label: number for number, label in enumerate(were)}
    shared = [number for number, label in enumerate(are) if label in place]
    for path, variable in new.items():
        value = keras.ops.convert_to_numpy(old[path]).astype(variable.dtype)
        if path in axes:
            own = np.array(keras.ops.convert_to_numpy(variable))
            value = _merged(own, value, axes[path], shared, [place[are[n]] for n in shared])
        if value.shape != tuple(variable.shape):
            was, now = list(old[path].shape), list(variable.shape)
            raise _misfit(config, f"`{path}` was {was} and is {now}")
        variable.assign(value)
    derived.refresh(model)
    known = f" It knows {len(shared)} of these {len(are)} classes." if axes else ""
    notice(f"starting from the weights of {folder}.{known}")


def _class_axes(model: Any, weights: Named, classes: int) -> dict[str, int]:
    """The weights that have an entry for each class, and along which axis."""
    axes = {path: -1 for path in weights if _HEAD.search(path)}
    axes |= {path: 0 for path in weights if _TABLE.search(path)}
    if not axes:  # a model of the user's own
        last = [layer for layer in layers_of(model) if layer.trainable_weights][-1]
        axes = {path: -1 for path, v in weights.items() if any(v is w for w in last.weights)}
    return {p: axis for p, axis in axes.items() if (weights[p].shape or (0,))[axis] == classes}


def _merged(
    own: np.ndarray, stored: np.ndarray, axis: int, to: Sequence[int], taken: Sequence[int]
) -> np.ndarray:
    """`own` with the entries `taken` of `stored` at `to`; or `stored`, if that cannot fit."""
    target, source = np.moveaxis(own, axis, 0), np.moveaxis(stored, axis, 0)
    if target.shape[1:] != source.shape[1:]:
        return stored
    target[list(to)] = source[list(taken)]
    return own


def _misfit(config: RunConfig, cause: str) -> InputError:
    return InputError(
        f"The model of {config.fine_tune} does not fit this run's: {cause}. Leave out the flags "
        "that change the model's layers."
    )
