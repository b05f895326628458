"""Takes a worker's part of a pipeline as near to its source as gives the very same elements."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kerasperf.distribute.sharding import arrays
from kerasperf.distribute.sharding.draws import mixed
from kerasperf.distribute.sharding.fingerprints import gather
from kerasperf.distribute.sharding.kinds import Origin, mark
from kerasperf.distribute.sharding.tf_data import nodes
from kerasperf.distribute.sharding.tf_data.nodes import FixedStepError, Node, kind
from kerasperf.runtime.errors import JobError

NeedsAll = Callable[[Any], bool]
as_written = tf.autograph.experimental.do_not_convert
_ONE_FOR_ONE = ("Map", "Prefetch", "Options")  # these can wait until the part has been taken
_BY_PLACE = ("Shuffle", "Repeat", "Take", "Skip")  # these never look at an element


def part(dataset: Node, rank: int, size: int, *, even: bool = False) -> Node:
    if size == 1:
        return dataset
    length = int(dataset.cardinality())
    divides = length == tf.data.INFINITE_CARDINALITY or (length >= 0 and length % size == 0)
    if even and not divides:
        return _padded(dataset, rank, size)
    if tf.executing_eagerly():
        with contextlib.suppress(FixedStepError):
            if (early := part_at_source(dataset, range(rank, rank + 1), size)) is not None:
                return drawing_apart(early, rank)
    return mark(dataset.shard(size, rank), Origin.PART)


def left_whole(dataset: Node) -> Node:
    """Stands for its part, where there are virtual workers."""
    same = dataset.with_options(tf.data.Options())
    nodes.notes_of(same)["left whole"] = True
    return same


def is_left_whole(dataset: Node) -> bool:
    return any("left whole" in nodes.notes_of(node) for node in nodes.walk(dataset))


def batch_size(dataset: Node) -> int | None:
    """That of its last `batch` or `padded_batch`."""
    sizes = (nodes.numbers_of(node).get("batch_size") for node in reversed(nodes.walk(dataset)))
    return next(filter(None, sizes), None)


def pass_lengths(dataset: Node) -> set[int]:
    """What a script may take for the batches in one pass, before any `repeat`."""
    rows = batch_size(dataset) or 1
    lengths = [n for node in nodes.walk(dataset) if (n := int(node.cardinality())) > 0]
    return {count for n in lengths for count in (n, n // rows, math.ceil(n / rows))}


def cuts_in(dataset: Node) -> list[Node]:
    """The steps that take a worker's part of their input."""
    return [n for n in nodes.walk(dataset) if kind(n) == "Shard" or "repeats" in nodes.notes_of(n)]


def drawing_apart(dataset: Node, rank: int) -> Node:
    """Gives this worker its own augmentation, even under one global seed. Rank 0 keeps its own."""
    choosing = [*cuts_in(dataset), *(n for n in nodes.walk(dataset) if kind(n) == "Filter")]
    before = {id(step) for node in choosing for step in nodes.walk(node)}
    counted = set(map(id, nodes.before_splits(dataset)))

    def change(node: Node) -> nodes.Changes | None:
        if kind(node) == "Random" and id(node) not in before | counted:
            seeds = nodes.next_seeds(node)
            return {"seed": seeds._replace(second=mixed(*seeds, rank))} if any(seeds) else None
        if kind(node) != "Map" or id(node) in before:
            return None
        function = nodes.functions_of(node)["map_func"]
        for state in nodes.seed_states_in(function):
            state.assign([mixed(state.numpy()[0], rank), state.numpy()[1]])
        if not nodes.is_seeded(function):
            return None
        own = [
            op.attr["seed"].i + op.attr["seed2"].i
            for op in nodes.ops_in(function)
            if "seed2" in op.attr
        ]
        return {"map_func": nodes.reseeded(function, mixed(*own, rank))}

    with contextlib.suppress(FixedStepError):
        return nodes.rebuilt(dataset, change, "apart") if rank else dataset
    return dataset


def without_repeats(dataset: Node) -> Node:
    """The pipeline as it would be without `even=True`. Collective."""

    def change(node: Node) -> Node | None:
        if place := nodes.notes_of(node).get("repeats"):
            return part(nodes.inputs_of(nodes.inputs_of(node)[0])[0], *place)
        if kind(node) == "AssertCardinality" and "repeats" in nodes.notes_of(
            nodes.inputs_of(node)[0]
        ):
            return change(nodes.inputs_of(node)[0])
        if id(node) in shorter:
            return nodes.with_rows(node, np.arange(shorter[id(node)]))
        return None

    sources = [n for n in nodes.walk(dataset) if kind(n) == "TensorSlice" and nodes.rows_of(n)]
    shorter = {}
    for source in sources if len(set(gather(len(sources)))) == 1 else ():
        rows = tuple(nodes.rows_of(source))
        if (kept := arrays.without_repeats(rows)) is not rows:
            shorter[id(source)] = len(kept[0])
    try:
        exact = nodes.rebuilt(dataset, change, "exact")
    except FixedStepError:
        exact = None
    if any(gather(exact is None)):
        raise JobError(arrays.REPEATS)
    return exact


def part_at_source(
    dataset: Node, workers: range, size: int, needs_all: NeedsAll = nodes.keeps_count
) -> Node | None:
    """Chooses among the elements before they are decoded. None if that would spare no work.

    Args:
        workers: Those of `size` whose elements to keep.
        needs_all: Tells the functions that must be given every element.
    """
    node, later, placing, batch = nodes.last_step(dataset), list[Node](), list[Node](), None
    while True:
        if _can_wait(node, needs_all):
            later.append(node)
        elif kind(node) in _BY_PLACE:
            placing.append(node)
        elif kind(node) == "Batch" and not (batch or placing) and _can_pick(node, needs_all):
            batch = node
            later.append(node)
        else:
            break
        (node,) = nodes.inputs_of(node)
    if not any(kind(step) == "Map" for step in later):
        return None
    for step in reversed(placing):
        node = nodes.on_inputs(step, [node])
    if batch is None:
        node = _picked(node, workers, size)
    else:
        # Only the last batch can be short, so batching again gives the same batches.
        node = _picked(node.batch(nodes.numbers_of(batch)["batch_size"]), workers, size).unbatch()
    for step in reversed(later):
        node = nodes.on_inputs(step, [node])
    length = int(dataset.cardinality())
    own = sum(len(range(worker, length, size)) for worker in workers) if length >= 0 else length
    if own != int(node.cardinality()):
        node = node.apply(tf.data.experimental.assert_cardinality(own))
    return node


def _picked(node: Node, workers: range, size: int) -> Node:
    if len(workers) == 1:
        return mark(node.shard(size, workers[0]), Origin.PART)

    def is_own(place: tf.Tensor, _: Any) -> tf.Tensor:
        return tf.logical_and(place % size >= workers.start, place % size < workers.stop)

    own = node.enumerate().filter(as_written(is_own))
    return mark(own.map(as_written(lambda _, element: element)), Origin.PART)


def _can_wait(node: Node, needs_all: NeedsAll) -> bool:
    return kind(node) in _ONE_FOR_ONE and not any(map(needs_all, _functions(node)))


def _can_pick(batch: Node, needs_all: NeedsAll) -> bool:
    """Whether a map comes before it, and the elements before that can be batched as they are."""
    (node,), has_map = nodes.inputs_of(batch), False
    while kind(node) in _BY_PLACE or _can_wait(node, needs_all):
        has_map |= kind(node) == "Map"
        (node,) = nodes.inputs_of(node)
    specs = tf.nest.flatten(node.element_spec)
    return has_map and all(
        isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined() for spec in specs
    )


def _functions(node: Node) -> list[Any]:
    return list(nodes.functions_of(node).values())


def _padded(dataset: Node, rank: int, size: int) -> Node:
    def own(*round_: Any) -> Any:
        members = tf.nest.pack_sequence_as(dataset.element_spec, tf.nest.flatten(round_))
        return tf.data.Dataset.zip(members).repeat().skip(rank).take(1)

    # One pass over the data on every worker. A second one, for the padding alone, would put the
    # seeded shuffles of some workers an epoch ahead.
    padded = mark(dataset.window(size).flat_map(own), Origin.OWN)
    nodes.notes_of(padded)["repeats"] = rank, size
    if (length := int(dataset.cardinality())) > 0:
        padded = padded.apply(tf.data.experimental.assert_cardinality(math.ceil(length / size)))
    return padded
