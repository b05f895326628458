"""Keeps the workers' copies of a model the same, and their random draws different."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerasperf import backend
from kerasperf.backend import derived, layer_state
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.internals import global_seed
from kerasperf.distribute import job
from kerasperf.distribute.virtual import rounds
from kerasperf.runtime.errors import JobError

_BROADCAST_BYTES = 256 * 2**20  # a broadcast holds a second copy of about this much at a time


def name_of(variable: Variable) -> str:
    """The name of a Keras or TensorFlow variable, as a user would know it."""
    return getattr(variable, "path", None) or variable.name


def spec_of(variable: Variable) -> tuple[tuple[int, ...], str]:
    """The shape and type of a Keras or TensorFlow variable."""
    return tuple(variable.shape), keras.backend.standardize_dtype(variable.dtype)


def describe(variables: Sequence[Variable]) -> dict[str, Any]:
    """What must agree before `variables` can be copied. Keras's numbered names need not."""
    described: dict[str, Any] = {"number of weights": len(variables)}
    for index, variable in enumerate(variables):
        (shape, dtype), frozen = spec_of(variable), "" if variable.trainable else ", not trainable"
        described[f"weight {index}"] = f"{shape} {dtype}{frozen}"
    return described


def copy_from_first(variables: Sequence[Variable], model: keras.Model | None = None) -> None:
    """Gives `variables` the values that they have on rank 0.

    If some are weights of `model`, its layers also get rank 0's vocabularies and the like, and
    refresh what they derive from weights that differed.
    """
    layers = [] if model is None else derived.deriving_layers(model)
    own = [checksums(layer.weights) for layer in layers]
    _broadcast(variables)
    if model is not None:
        _copy_state_of_layers(model)
    if model is not None and layers:
        by_layer = zip(layers, *job.engine().gather_objects(own, "derived"), strict=True)
        derived.refresh(model, [one for one, *sums in by_layer if sums != [sums[0]] * len(sums)])


def _copy_state_of_layers(model: keras.Model) -> None:
    if not (layers := layer_state.stateful_layers(model)):
        return
    states, changed = [layer_state.capture(layer) for layer in layers], False
    marks = job.engine().gather_objects([[len(s), zlib.crc32(s.data)] for s in states], "layers")
    for layer, state, first, *others in zip(layers, states, *marks, strict=True):
        if any(mark != first for mark in others):
            words = np.zeros(first[0] // 8 + 1, np.int64)  # a type that every engine can send
            words.view(np.uint8)[: first[0]] = state if job.rank() == 0 else 0
            received = np.asarray(job.engine().broadcast([words], "layer")[0]).view(np.uint8)
            changed |= layer_state.restore(layer, received[: first[0]], "The state of rank 0")
    if changed:
        Adapter.of(model).remake()


def _broadcast(variables: Sequence[Variable]) -> None:
    group: list[Variable] = []
    size = 0
    for index, variable in enumerate(variables):
        group.append(variable)
        size += 4 * math.prod(variable.shape)
        if size >= _BROADCAST_BYTES or index == len(variables) - 1:
            values = job.engine().broadcast(
                [backend.tensors.value_of(v) for v in group], "replicas"
            )
            for member, value in zip(group, values, strict=True):
                member.assign(value)
            group, size = [], 0


def total(tensor: Tensor, name: str, *, is_awaited: bool = True) -> Tensor:
    """The sum over the workers, in a trace too.

    Args:
        is_awaited: Whether a later collective of the step may depend on it.
    """
    if job.is_virtual():
        return rounds.total(tensor, name, is_awaited=is_awaited)
    return backend.tensors.outside(
        lambda own: job.engine().allreduce([own], name)[0], tensor, tensor
    )


def seeds_of(model: keras.Model) -> list[Variable]:
    """The states of its layers' seed generators, which are the variables that are no weights."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]


def separate_seeds(model: keras.Model) -> None:
    """Gives this worker its own dropout, noise and augmentation, even under one global seed.

    Rank 0 keeps its seeds, and so draws what a single process would.
    """
    states = [*seeds_of(model), global_seed()]
    for state in states if job.rank() else ():
        seed = np.array(state)
        seed[0] = np.random.SeedSequence([abs(int(seed[0])), job.rank()]).generate_state(1)[0] >> 1
        state.assign(seed)


def checksums(variables: Sequence[Variable]) -> list[int]:
    """A number for each variable that changes with any of its bits."""
    return np.asarray(
        backend.tensors.checksums(list(map(backend.tensors.value_of, variables)))
    ).tolist()


def require_identical(variables: Sequence[Variable]) -> None:
    """Raises `JobError` on every worker unless `variables` have the same bits on all."""
    require_same_checksums(variables, checksums(variables))


def require_same_checksums(variables: Sequence[Variable], own: Tensor) -> None:
    """`require_identical`, for the variables as they were when `own` was taken."""
    first, *others = job.engine().gather_objects(np.asarray(own).tolist(), "checksums")
    for rank, found in enumerate(others, start=1):
        for variable, expected, checksum in zip(variables, first, found, strict=True):
            if checksum != expected:
                raise JobError(
                    f"The workers have drifted apart: `{name_of(variable)}` differs between rank "
                    f"0 and rank {rank}. An optimizer is not wrapped in kp.DistributedOptimizer, "
                    "or something changed a weight or the learning rate on some workers only. If "
                    "a callback decides that from a metric, use kp.compile, which gives all "
                    "workers the same metrics."
                )
