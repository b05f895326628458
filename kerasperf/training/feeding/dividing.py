"""Decides what each worker reads of the data that `fit` or `evaluate` was given."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.backend.epochs import Epochs, NoBatches
from kerasperf.distribute import job, sharding
from kerasperf.distribute.sharding import arrays, draws, generators, holdings, parts, py_datasets
from kerasperf.distribute.sharding.fingerprints import agree, gather
from kerasperf.distribute.sharding.kinds import is_array, kind_of
from kerasperf.runtime.errors import JobError
from kerasperf.training.feeding import dealing


@dataclasses.dataclass
class Plan:
    """What is known of one call's data before Keras has looked at it.

    Attributes:
        is_same: Whether every worker was given all of it. None if that is still open.
        is_divided: Whether a worker's part of it has been taken.
        is_dealt: Whether it has a batch for each of this process's virtual workers in turn.
        is_left_whole: Whether the script has meant to divide it, and counts each worker's steps.
        checks: To be called together, after an epoch.
    """

    trains: bool
    is_same: bool | None = None
    is_divided: bool = False
    is_dealt: bool = False
    is_left_whole: bool = False
    checks: list[Callable[[], None]] = dataclasses.field(default_factory=list)


def before_keras(given: tuple[Any, ...], plan: Plan, *, is_split: bool = False) -> tuple[Any, ...]:
    """Does what cannot wait to `x` and any `y` and weights. Returns their stand-ins. Collective.

    Keras reads from a generator at once, splits arrays in the order that it finds them in, and
    refuses data that is empty.
    """
    arrays.forget_fellows()
    x, kind = given[0], kind_of(given[0])
    plan.is_dealt = parts.is_dealt(x)
    plan.is_left_whole = parts.is_left_whole(x)
    leaves = keras.tree.flatten(given)
    are_arrays = x is not None and all(leaf is None or is_array(leaf) for leaf in leaves)
    found = gather([are_arrays, kind, are_arrays and parts.origin(tuple(leaves)) is not None])
    if any(is_own for *_, is_own in found):
        plan.is_same = False
    if all(are for are, *_ in found):
        if is_split or not plan.trains:
            leaves = list(arrays.without_repeats(tuple(leaves)))
        if is_split and plan.is_same is None:
            leaves, plan.is_same = sharding.compare(tuple(leaves))
        return keras.tree.pack_sequence_as(given, list(leaves))
    if agree(found, 1) and kind == "generators":
        x, plan.is_same = sharding.compare(x)
        plan.is_divided = plan.is_same
        if plan.is_same and not job.virtual():
            x = sharding.part_of(x, job.rank(), job.size())
        plan.checks += [trail.check for trail in generators.trails_of(x)]
    x, is_empty = _unless_empty(x)
    is_empty_on = gather(is_empty)
    if any(is_empty_on) and not plan.is_divided:
        plan.is_same = False
    return NoBatches(x) if is_empty and not all(is_empty_on) else x, *given[1:]


def divide(epochs: Epochs, plan: Plan, during_fit: contextlib.ExitStack) -> dealing.Stream | None:
    """Leaves `epochs` with this process's batches. Collective.

    Returns:
        How to deal them out, if there are virtual workers.
    """
    stream = dealing.Stream(job.own_workers(), lambda: length_of(epochs))
    passes = _pass_lengths(epochs) if plan.is_left_whole else set()
    if plan.is_divided:  # a generator
        stream.served = range(job.hands())
    if agree(gather(kind := kind_of(epochs.data))) and kind is not None:
        _take_part(epochs, plan, stream, during_fit)
    if (virtual := job.virtual()) is None:
        return None
    if plan.is_left_whole and epochs.steps in passes:
        plan.is_left_whole = False  # the script has taken its steps from the whole's length
    if plan.trains and epochs.steps and virtual.steps and job.size() == 1 and not virtual.is_exact:
        # On one process nothing shows whether the script divides its data. The run's steps do.
        plan.is_left_whole = math.ceil(epochs.steps / virtual.count) != virtual.steps
        epochs.steps = virtual.steps if plan.is_left_whole else epochs.steps
    is_uneven = plan.is_divided and not plan.is_left_whole and (epochs.steps or 0) % job.hands()
    epochs.notes.update({"is left whole": plan.is_left_whole, "has uneven epochs": is_uneven})
    if not (plan.is_divided or plan.is_dealt) and plan.trains:
        _keep_global_batch(epochs, virtual, stream)
        return stream
    return stream if plan.is_divided or plan.is_dealt or job.is_virtual() else None


def _pass_lengths(epochs: Epochs) -> set[int]:
    if kind_of(epochs.data) == "tf_data":
        from kerasperf.distribute.sharding.tf_data.dividing import pass_lengths

        return pass_lengths(epochs.data)
    return {epochs.length, epochs.length - 1} if epochs.length else set()


def _keep_global_batch(epochs: Epochs, virtual: job.Virtual, stream: dealing.Stream) -> None:
    """Where each process has data of its own, all must take as much of theirs in a step."""
    if virtual.is_exact and job.size() > 1:
        raise JobError(
            "The processes have different training data, so the virtual workers' batches would "
            "depend on their number. Give all processes all the data: fit divides it."
        )
    stream.pieces = job.size() // math.gcd(virtual.count, job.size())
    job.set_virtual(dataclasses.replace(virtual, pieces=stream.pieces))
    stream.served = job.own_workers()
    if epochs.steps and virtual.steps:
        epochs.steps = virtual.steps


def _take_part(
    epochs: Epochs, plan: Plan, stream: dealing.Stream, during_fit: contextlib.ExitStack
) -> None:
    data, kind, own = epochs.data, kind_of(epochs.data), job.own_workers()
    if kind == "tf_data" and not plan.trains:
        from kerasperf.distribute.sharding.tf_data.dividing import without_repeats

        data = without_repeats(data)
    if plan.is_same is None or (kind == "tf_data" and not plan.is_divided):
        data, is_same = sharding.compare(data)
        plan.is_same = is_same and plan.is_same is None
    if plan.is_same and not plan.is_divided:
        plan.is_divided = True
        in_batches = kind == "arrays" and agree(gather(epochs.batch_size))
        if in_batches and epochs.can_deal_batches() and len(own) == 1:
            _replace(epochs, data)
            return epochs.deal_batches(own[0], job.hands())
        if job.virtual():
            data = dealing.own_part(epochs, data, stream)
        else:
            data = sharding.part_of(data, job.rank(), job.size())
    _replace(epochs, data)
    if kind == "tf_data":
        from kerasperf.distribute.sharding.tf_data.fixed_orders import fill_caches
        from kerasperf.distribute.sharding.tf_data.python_sources import sources_in

        fill_caches(data)
        sources = [source for source in sources_in(data) if source.is_same]
        plan.checks += [source.check for source in sources] if agree(gather(len(sources))) else []
    if plan.trains and not (job.virtual() and (job.is_exact() or kind != "py_datasets")):
        _draw_apart(epochs, during_fit)


def length_of(epochs: Epochs) -> float | None:
    """This worker's batches in a pass, where that is certain."""
    data = epochs.data
    kind = kind_of(data)
    if kind == "tf_data":
        return {-1: math.inf, -2: None}.get(length := int(data.cardinality()), length)
    if kind == "py_datasets":
        return math.inf if epochs.length is None else epochs.length
    if kind in ("torch_loaders", "grain_data"):
        return parts.handler_of(data).length(data)
    return epochs.length


def _replace(epochs: Epochs, data: Any) -> None:
    old, new = (keras.tree.flatten(d) if isinstance(d, tuple) else [d] for d in (epochs.data, data))
    if any(a is not b for a, b in zip(old, new, strict=True)):
        epochs.replace_data(data)


def _draw_apart(epochs: Epochs, during_fit: contextlib.ExitStack) -> None:
    """Makes the augmentation in Python data differ by worker, even under one global seed."""
    data = epochs.data
    if kind_of(data) == "torch_loaders":
        # A sampler of the user's own may count on the workers' drawing the same order.
        if all(gather(sharding.is_part(data) or parts.handler_of(data).has_its_own_seed(data))):
            during_fit.enter_context(draws.apart(holdings.Survey.of(data.dataset).generators))
    elif kind_of(data) == "py_datasets":
        held = holdings.Survey.of(data).generators
        drawing = [*draws.global_generators(), *held]
        states = gather(list(map(draws.state_of, drawing)))
        alike = [one for one, *found in zip(drawing, *states, strict=True) if agree(found)]
        is_part = isinstance(data, py_datasets.Part)
        for name in () if is_part else ("on_epoch_begin", "on_epoch_end"):
            if all(gather(py_datasets.is_overridden(data, name))):
                epochs.around(name, lambda: draws.as_on_first(alike))
        during_fit.enter_context(draws.apart(held))


def _unless_empty(x: Any) -> tuple[Any, bool]:
    kind = kind_of(x)
    if kind == "generators":
        with parts.reading():
            first = list(itertools.islice(x, 1))
        return (element for element in itertools.chain(first, x)), not first
    if kind == "py_datasets":
        return x, x.num_batches == 0
    if kind in ("torch_loaders", "grain_data"):
        return x, parts.handler_of(x).length(x) == 0
    return x, False
