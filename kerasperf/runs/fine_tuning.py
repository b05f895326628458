"""`train --fine_tune`: starts a new model from a stored run's weights."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasperf.backend import derived
from kerasperf.backend.internals import layers_of
from kerasperf.callbacks.checkpoint.paths import Named, variables_of
from kerasperf.models import sources
from kerasperf.runs import results, stored_config
from kerasperf.runs.config import RunConfig
from kerasperf.runs.opening import open_stored
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import location
from kerasperf.tasks.task import Task

_HEAD = re.compile(r"(^|/)logits/[^/]+$")  # its last axis has an entry for each class
_TABLE = re.compile(r"/table$")  # it has a row for each token


def find_layers(task: Task[RunConfig]) -> None:
    """With no --model, a user's model has the layers that its run, or else the source, stores."""
    config = task.config
    if task.own and config.fine_tune is not None and not isinstance(config.model, sources.Named):
        own = None if config.results_dir is None else location(config.results_dir)
        has_begun = own is not None and results.has_trained(own)
        task.own.run = own if has_begun else location(config.fine_tune)


def take_weights(task: Task[RunConfig], model: Any) -> None:
    """Gives `model` the weights of the run that it is tuned from. All workers call it together.

    Where a weight has an entry for each class, those of the classes that both runs have are taken
    by name, in whatever order they stand. Those of new classes stay as they were drawn.
    """
    config, folder = task.config, location(str(task.config.fine_tune))
    source = open_stored(
        stored_config.read(folder, model=config.model), config.fine_tune_checkpoint
    )
    old, new = (variables_of(one)["weights"] for one in (source.model, model))
    if odd := sorted(old.keys() ^ new.keys()):
        raise _misfit(config, f"only one of the two has `{odd[0]}`")
    were, are = source.task.labels(), task.labels()
    axes = {} if were == are else _class_axes(task, model, new)
    place = {label: number for number, label in enumerate(were)}
    shared = [number for number, label in enumerate(are) if label in place]
    for path, variable in new.items():
        value = keras.ops.convert_to_numpy(old[path]).astype(variable.dtype)
        if path in axes:
            own = np.array(keras.ops.convert_to_numpy(variable))
            axis = axes[path]
            if (value.shape[axis], own.shape[axis]) == (len(were), len(are)):
                value = _merged(own, value, axis, shared, [place[are[n]] for n in shared])
            else:  # one output stands for two classes, and is of no use for any others
                value, shared = own, []
        if value.shape != tuple(variable.shape):
            was, now = list(old[path].shape), list(variable.shape)
            raise _misfit(config, f"`{path}` was {was} and is {now}")
        variable.assign(value)
    derived.refresh(model)
    known = f" It knows {len(shared)} of these {len(are)} classes." if axes else ""
    notice(f"starting from the weights of {folder}.{known}")


def _class_axes(task: Task[RunConfig], model: Any, weights: Named) -> dict[str, int]:
    """The weights that have an entry for each class, and along which axis."""
    if head := set(map(id, task.class_weights())):
        return {path: -1 for path, variable in weights.items() if id(variable) in head}
    classes = len(task.labels())
    axes = {path: -1 for path in weights if _HEAD.search(path)}
    axes |= {path: 0 for path in weights if _TABLE.search(path)}
    if not axes:  # the user's own model for text or speech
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
