"""Keeps the workers' copies of a model the same, and their random draws different."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasperf.distribute import job
from kerasperf.runtime.errors import JobError

Variable = Any
_BROADCAST_BYTES = 256 * 2**20  # a broadcast holds a second copy of this much at a time


def name_of(variable: Variable) -> str:
    """The name of a Keras or TensorFlow variable, as a user would know it."""
    return getattr(variable, "path", None) or variable.name


def spec_of(variable: Variable) -> tf.TensorSpec:
    """The shape and type of a Keras or TensorFlow variable."""
    return tf.TensorSpec(tuple(variable.shape), variable.dtype)


def describe(variables: Sequence[Variable]) -> dict[str, Any]:
    """What must agree before `variables` can be copied. Keras's numbered names need not."""
    described: dict[str, Any] = {"number of weights": len(variables)}
    for index, variable in enumerate(variables):
        spec, frozen = spec_of(variable), "" if variable.trainable else ", not trainable"
        described[f"weight {index}"] = f"{tuple(spec.shape)} {spec.dtype.name}{frozen}"
    return described


def copy_from_first(variables: Sequence[Variable]) -> None:
    """Gives `variables` the values that they have on rank 0."""
    group: list[Variable] = []
    size = 0
    for index, variable in enumerate(variables):
        group.append(variable)
        size += spec_of(variable).shape.num_elements() * spec_of(variable).dtype.size
        if size >= _BROADCAST_BYTES or index == len(variables) - 1:
            values = job.engine().broadcast([tf.convert_to_tensor(v) for v in group], "replicas")
            for member, value in zip(group, values, strict=True):
                member.assign(value)
            group, size = [], 0


def separate_seeds(model: Any) -> None:
    """Gives this worker its own dropout and augmentation, even under one global seed.

    Rank 0 keeps its seeds, and so draws what a single process would.
    """
    weights = {id(weight) for weight in model.weights}
    for state in model.variables:
        if id(state) in weights or "seed" not in state.name or job.rank() == 0:
            continue
        seed = state.numpy()
        seed[0] = np.random.SeedSequence([abs(int(seed[0])), job.rank()]).generate_state(1)[0] >> 1
        state.assign(seed)


def checksums(variables: Sequence[Variable]) -> list[int]:
    """A number for each variable that changes with any of its bits."""
    return [zlib.crc32(np.ascontiguousarray(tf.convert_to_tensor(v)).data) for v in variables]


def require_identical(variables: Sequence[Variable]) -> None:
    """Raises `JobError` on every worker unless `variables` have the same bits on all."""
    first, *others = job.engine().gather_objects(checksums(variables), "checksums")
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
