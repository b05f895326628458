"""Tells how finely an optimizer's work can be divided, and which variables serve a weight."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.optimizers import Optimizer

from kerasperf.backend.interface.tensors import Variable
from kerasperf.optimizers import internals
from kerasperf.optimizers.forwarding import Forwarding
from kerasperf.optimizers.inner import innermost
from kerasperf.optimizers.l2 import WithL2
from kerasperf.optimizers.larc import LARC
from kerasperf.optimizers.lazy_adam import LazyAdam
from kerasperf.optimizers.saving.internals import trained_by
from kerasperf.optimizers.shards.layout import ROWS, VALUES, WHOLE

# Keras's own, whose step treats each value by itself. A subclass may not.
_BY_VALUE = (
    *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Ftrl"),
    *("Lion", "Nadam", "RMSprop", "ScheduleFreeAdamW", "SGD"),
)
_HARMLESS = (*internals.BY_WEIGHT, "get_config", "from_config")
_KNOWN = ("keras.", "kerasperf.", "tensorflow.", "builtins")


def members_of(inner: Optimizer) -> list[Optimizer]:
    """Those of a `MultiOptimizer`, or else itself."""
    is_multi = type(inner) is getattr(keras.optimizers, "MultiOptimizer", None)
    return list(inner.optimizers) if is_multi else [inner]


def grain_of(member: Optimizer, weight: Variable) -> int:
    """How finely its update of `weight` can be cut."""
    while type(member) is WithL2:
        member = member.inner_optimizer
    if weight.constraint is not None or "update_step" in vars(member):
        return WHOLE
    if type(member) is LazyAdam:
        return ROWS
    is_by_value = any(type(member) is getattr(keras.optimizers, name, None) for name in _BY_VALUE)
    return VALUES if is_by_value else WHOLE


def obstacle_in(inner: Optimizer) -> str | None:
    """Why its state cannot be divided. Some reasons show only once it is built."""
    for member in members_of(inner):
        while type(member) in (LARC, WithL2):
            member = member.inner_optimizer
        kind = type(member)
        if isinstance(member, Forwarding):
            return f"{kind.__name__} may need the gradients of all weights together"
        classes = [one for one in kind.__mro__ if not one.__module__.startswith(_KNOWN)]
        for name in sorted({name for owner in [member, *classes] for name in vars(owner)}):
            is_method = callable(getattr(Optimizer, name, None)) and not name.startswith("__")
            if is_method and name not in _HARMLESS:
                return f"{kind.__name__} has its own `{name}`, which may need all weights together"
        if member.built:
            known = {id(slot) for slots in slots_of(member) for slot in slots}
            known.update(map(id, internals.common_variables(member)))
            known.update(map(id, internals.averages_of(member)))
            if strays := [variable for variable in member.variables if id(variable) not in known]:
                return f"the `{strays[0].name}` of {kind.__name__} belongs to no single weight"
    return None


def slots_of(member: Optimizer) -> list[list[Variable]]:
    """For each weight that it was built for, the variables that a list or a dict holds for it."""
    real = innermost(member)
    weights = trained_by(real)
    unseen = {id(variable) for variable in real.variables}
    unseen -= set(map(id, [*internals.common_variables(real), *internals.averages_of(real)]))
    slots: list[list[Variable]] = [[] for _ in weights]
    for holder in internals.own_attributes(real):
        for own, entry in zip(slots, _by_weight(holder, real, weights), strict=False):
            for variable in _leaves(entry):
                if id(variable) in unseen:
                    unseen.remove(id(variable))
                    own.append(variable)
    return slots


def _by_weight(holder: Any, optimizer: Optimizer, weights: Sequence[Variable]) -> list[Any]:
    if not isinstance(holder, list | tuple | dict) or len(holder) != len(weights):
        return []
    if not isinstance(holder, dict):
        return list(holder)
    for keys in (
        [internals.key_in(optimizer, weight) for weight in weights],
        [getattr(weight, "path", None) for weight in weights],
        range(len(weights)),
    ):
        if set(keys) == set(holder):
            return [holder[key] for key in keys]
    return []


def _leaves(entry: Any) -> Iterator[Any]:
    if isinstance(entry, list | tuple | dict):
        for inner in entry.values() if isinstance(entry, dict) else entry:
            yield from _leaves(inner)
    else:
        yield entry
