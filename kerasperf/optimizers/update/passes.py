"""Collects the gradients of a step that takes one pass for each group of its losses.

With accumulation, losses that count by different amounts need separate sums: see `batch/terms.py`.
The first pass gives the gradient of all that counts by examples. Each later one adds one group's.
"""

import dataclasses

from keras import ops

from kerasperf import backend
from kerasperf.optimizers.batch.step import Step
from kerasperf.optimizers.held import optimizers_of
from kerasperf.optimizers.update.gradients import Gradients
from kerasperf.optimizers.update.state import State
from kerasperf.runtime.errors import InputError


class NoRoomError(Exception):
    """The state has too few sums for this many `groups`, and the step cannot add any."""

    def __init__(self, groups: int) -> None:
        super().__init__(groups)
        self.groups = groups


def of_all_passes(gradients: Gradients, step: Step, state: State) -> Gradients:
    """Those of the whole step, unless this sets its `needs_another_pass`. A filler's are zeros."""
    step.has_applied = True
    if step.is_filler:
        zeros = {place: ops.zeros_like(gradient) for place, gradient in gradients.dense.items()}
        gradients = dataclasses.replace(gradients, dense=zeros)
    weights = list(step.terms.groups.values()) if step.terms else []
    if not weights:
        return gradients
    _make_room(step, state, len(weights))
    step.earlier.append(gradients)
    step.needs_another_pass = len(step.earlier) <= len(weights)
    if step.needs_another_pass:
        return gradients
    first, *others = step.earlier
    groups = []
    for weight, other in zip(weights, others, strict=True):
        added = {place: other.dense[place] - base for place, base in first.dense.items()}
        groups.append((weight, {p: g * ops.cast(step.examples, g.dtype) for p, g in added.items()}))
    return dataclasses.replace(first, groups=groups)


def _make_room(step: Step, state: State, groups: int) -> None:
    if sum(hasattr(one, "accumulation_steps") for one in optimizers_of(step.model)) > 1:
        raise InputError(
            f"{step.model.name} has several optimizers, and a loss that is masked, weighted or "
            "summed, so its micro-batches cannot be accumulated exactly. Leave accumulation_steps "
            "out, and use a larger batch or more workers."
        )
    if len(state.groups) >= groups:
        return
    if not backend.steps.ASSIGNS_IN_PLACE:
        raise NoRoomError(groups)
    with backend.tensors.untraced():
        state.grow(groups)
