"""Cuts a batch into pieces whose gradients add up to its own, and tells when they would not."""

import itertools
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend.adapter import is_stock
from kerasperf.backend.dataflow import Dataflow
from kerasperf.backend.interface.steps import (
    Batch,
    filler,
    in_turns,
    is_filler,
    turns_of,
    without_mark,
)
from kerasperf.backend.internals import layers_of
from kerasperf.distribute import job
from kerasperf.optimizers.batch.layers import recurrent_states
from kerasperf.optimizers.distributed import DistributedOptimizer
from kerasperf.optimizers.held import optimizers_of
from kerasperf.training.memory.coupling import couples_rows

MIXES_ROWS = "its loss is no sum or mean of a loss for each example"


def rows_of(batch: Batch) -> int:
    return next((shape[0] for shape in backend.memory.sizes_of(batch) if shape), 1)


def cut(batch: Batch, count: int) -> list[Batch]:
    """The largest comes first. Where the rows run out, fillers make up the count."""
    if count == 1:
        return [batch]
    whole, rows = without_mark(batch), rows_of(batch)
    if not rows:
        return [batch] * count
    size, longer = divmod(rows, count)
    starts = [number * size + min(number, longer) for number in range(count + 1)]

    def piece(start: int, end: int) -> Batch:
        rows = slice(start, end) if start < end else slice(1)
        found = keras.tree.map_structure(lambda leaf: leaf[rows] if _rank(leaf) else leaf, whole)
        return filler(found) if start == end or is_filler(batch) else found

    return list(itertools.starmap(piece, itertools.pairwise(starts)))


def cut_turns(batch: Batch, count: int) -> list[Batch]:
    """`cut`, for a batch that may hold those of several virtual workers."""
    each = {turn: cut(own, count) for turn, own in turns_of(batch).items()}
    return [in_turns({turn: own[n] for turn, own in each.items()}) for n in range(count)]


def _rank(leaf: Any) -> int:
    return len(getattr(leaf, "shape", ()))


def why_not(model: keras.Model, batch: Batch, flow: Dataflow) -> str | None:
    """What keeps this model's batches from being cut. `flow` is its step's trace."""
    optimizers = optimizers_of(model, inner=False)
    if not is_stock(model) or len(optimizers) != 1:
        return "it has a train_step of its own"
    if not isinstance(optimizers[0], DistributedOptimizer):
        return "its optimizer is no DistributedOptimizer"
    if job.is_exact():
        return "it is a virtual worker's. Ask for more of those, each with a smaller batch"
    if recurrent_states(model):
        return "it has a stateful recurrent layer"
    if any(x.shape[0] is not None for x in _inputs_of(model)):
        return "its inputs have a fixed batch size"
    if not is_made_of_rows(batch):
        return "its batch is not made of dense tensors with a row for each example"
    if couples_rows(model, batch, flow):
        return "its output or loss for one example depends on the other examples"
    return None


def is_made_of_rows(batch: Batch) -> bool:
    leaves = [leaf for leaf in keras.tree.flatten(batch) if hasattr(leaf, "shape")]
    sizes = backend.memory.sizes_of(batch)
    return len(sizes) == len(leaves) and {shape[:1] for shape in sizes} == {(rows_of(batch),)}


def has_fixed_shapes(model: keras.Model) -> bool:
    """Whether its batches can differ only in their number of rows."""
    inputs = _inputs_of(model)
    return bool(inputs) and not any(None in x.shape[1:] for x in inputs)


def _inputs_of(model: keras.Model) -> list[keras.KerasTensor]:
    """A subclassed model has none."""
    found = keras.tree.flatten(getattr(model, "inputs", None))
    return [x for x in found if isinstance(x, keras.KerasTensor)]


def has_batch_norm(model: keras.Model) -> bool:
    norm = keras.layers.BatchNormalization
    return any(isinstance(layer, norm) and layer.trainable for layer in layers_of(model))
