"""Makes the calls of metrics that a step has put off, on the batches of all workers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.interface.tensors import Tensor
from kerasperf.distribute import job
from kerasperf.training.logs.metrics import Call


@dataclasses.dataclass
class Window:
    """What one call has had of the micro-batches of the open update.

    Attributes:
        before: The values of its metric's variables when the update began.
        parts: The examples and the tensors of each worker's part of each micro-batch.
    """

    before: list[Tensor]
    parts: list[tuple[int, Sequence[Tensor]]] = dataclasses.field(default_factory=list)


def replay(
    calls: Sequence[Call],
    own: Sequence[tuple[int, Sequence[Sequence[Tensor]]]],
    windows: dict[int, Window],
    name: str,
) -> None:
    """Every process makes every call, so their metrics stay the same.

    A call that spans a window takes the place of the one for the window's earlier micro-batches.

    Args:
        own: For each of this process's workers, its examples and the tensors of each call. A
            filler has no examples.
    """
    tensors = [[list(map(ops.convert_to_tensor, one)) for one in theirs] for _, theirs in own]
    layouts = [
        [examples, [[list(tensor.shape) for tensor in one] for one in theirs]]
        for (examples, _), theirs in zip(own, tensors, strict=True)
    ]
    everyone = job.engine().gather_objects(layouts, f"{name}.shapes")
    real = [layout for theirs in everyone for layout in theirs if layout[0]]
    for index, call in enumerate(calls if real else ()):
        columns = []
        for place in range(len(tensors[0][index])):
            flat = [ops.reshape(theirs[index][place], [-1]) for theirs in tensors]
            sent = [part if rows else part[:0] for part, (rows, _) in zip(flat, own, strict=True)]
            shapes = [theirs[index][place] for _, theirs in real]
            columns.append(_from_each(ops.concatenate(sent), shapes, name))
        parts: list[tuple[int, Sequence[Tensor]]] = [
            (examples, [column[place] for column in columns])
            for place, (examples, _) in enumerate(real)
        ]
        if call.spans_window:
            variables = call.metric.variables
            values = [ops.copy(backend.tensors.value_of(variable)) for variable in variables]
            window = windows.setdefault(index, Window(values))
            for variable, value in zip(variables, window.before, strict=True):
                variable.assign(ops.copy(value))
            parts = window.parts = window.parts + parts
        _make_on(call, parts)


def _make_on(call: Call, parts: Sequence[tuple[int, Sequence[Tensor]]]) -> None:
    examples, rows = zip(*parts, strict=True)
    columns = list(zip(*rows, strict=True))
    if all(len({tuple(part.shape[1:]) for part in column}) == 1 for column in columns):
        _make(call, (_joined(column, examples) for column in columns))
    else:  # rows of different lengths form no batch
        for row in rows:
            _make(call, iter(row))


def _from_each(own: Tensor, shapes: list[list[int]], name: str) -> list[Tensor]:
    flat = job.engine().allgather(own, name)
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()
    spans = zip(ends, ends[1:], shapes, strict=False)
    return [ops.reshape(flat[start:end], shape) for start, end, shape in spans]


def _joined(parts: Sequence[Tensor], examples: Sequence[int]) -> Tensor:
    """Rows follow one another. One number for a batch, such as its loss, is taken for a mean."""
    if len(parts[0].shape):
        return ops.concatenate(list(parts))
    if "float" not in keras.backend.standardize_dtype(parts[0].dtype):
        return parts[0]
    return sum(part * (count / sum(examples)) for part, count in zip(parts, examples, strict=True))


def _make(call: Call, tensors: Iterator[Tensor]) -> None:
    leaves: list[Any] = keras.tree.flatten(call.arguments)
    for place, is_masked in zip(call.places, call.masked, strict=True):
        leaves[place] = next(tensors)
        if is_masked:
            internals.set_mask(leaves[place], next(tensors))
    given, named = keras.tree.pack_sequence_as(call.arguments, leaves)
    call.metric.update_state(*given, **named)
