"""Reads a graph's `Dataflow`. Sizes that the graph leaves open are worked out for one batch."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from kerasperf.backend.dataflow import Dataflow, Node
from kerasperf.backend.tensorflow import graphs

Shape = tuple[int, ...]
Given = Sequence[tuple[tf.Tensor, Shape]]
_VIEWS = {
    *("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "StopGradient"),
    *("PreventGradient", "EnsureShape", "Bitcast"),
}
_OF_SHAPES = ("Shape", "ShapeN", "Size", "Rank")  # they run at once, and so hold nothing back
_HELD_ALREADY = ("Placeholder", "ReadVariableOp", "Const")
_LOOPS, _CALLS = ("While", "StatelessWhile"), ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES = ("If", "StatelessIf")
_ITEMS = {"TensorListPushBack": 1, "TensorListSetItem": 2}  # the input that a list takes in
_HANDLES = (tf.resource, tf.variant, tf.string)
_SMALL_CONSTANT = 64  # values: only such a one can hold a shape


def flow_of(graph: tf.Graph, given: Given) -> Dataflow:
    """Its operations are numbered as in `get_operations`, and their outputs in that order."""
    return _Reading(graph, given, next((shape[0] for _, shape in given if shape), 1)).flow()


def _in_running_order(operations: list[tf.Operation]) -> list[tf.Operation]:
    """Second runs are added at a graph's end. Those behind one gate start when it opens."""
    behind: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
    for op in operations:
        for gate in op.control_inputs:
            behind[gate] += [op] * (gate.type == "NoOp")
    ordered: dict[tf.Operation, None] = {}

    def add(op: tf.Operation) -> None:
        for gated in (one for gate in op.control_inputs for one in behind.pop(gate, ())):
            add(gated)
        for tensor in () if op in ordered else op.inputs:
            if tensor.op not in ordered:
                add(tensor.op)
        ordered[op] = None

    for op in operations:
        add(op)
    return list(ordered)


def _broadcast_axes(first: Any, second: Any, dtype: tf.DType) -> list[tf.Tensor] | None:
    """Those that the gradient of each of two operands is summed over. Inference does not know."""
    if first is None or second is None:
        return None
    rank = max(len(first), len(second))
    padded = ([1] * (rank - len(shape)) + list(shape) for shape in (first, second))
    return [tf.constant([a for a in range(rank) if shape[a] == 1], dtype) for shape in padded]


class _Reading:
    def __init__(self, graph: tf.Graph, given: Given, rows: int) -> None:
        self._graph, self._rows = graph, rows
        self._operations = _in_running_order(graph.get_operations())
        self._shapes = {id(tensor): shape for tensor, shape in given}
        self._inner: dict[tuple[int, str], _Reading] = {}
        if not all(tensor.shape.is_fully_defined() for tensor, _ in given):
            self._work_out_shapes()

    def flow(self) -> Dataflow:
        places = {op: place for place, op in enumerate(self._graph.get_operations())}
        tensors = [tensor for op in places for tensor in op.outputs]
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        sizes, nodes = [0] * len(tensors), []
        for op in self._operations:
            kind = op.type
            inputs = () if kind in _OF_SHAPES else tuple(numbers[id(t)] for t in op.inputs)
            outputs = tuple(numbers[id(tensor)] for tensor in op.outputs)
            if outputs and not (kind in _HELD_ALREADY or kind in _VIEWS):
                sizes[outputs[0] : outputs[-1] + 1] = self._sizes_of(op)
            scratch = max((inner.flow().peak for inner in self._within(op)), default=0)
            is_pure = not (op.op_def.is_stateful or kind in ("Placeholder", *_OF_SHAPES))
            nodes.append(Node(places[op], inputs, outputs, is_pure, kind in _VIEWS, scratch))
        results = frozenset(numbers[id(tensor)] for tensor in getattr(self._graph, "outputs", ()))
        return Dataflow(nodes, sizes, results)

    def _sizes_of(self, op: tf.Operation) -> list[int]:
        sizes = list(map(self._bytes_of, op.outputs))
        lists = [place for place, tensor in enumerate(op.outputs) if tensor.dtype == tf.variant]
        if op.type in _LOOPS and lists:  # they keep what the backward pass needs of each turn
            body, turns = self._reading(op, "body"), self._turns(op)
            items = [one.inputs[_ITEMS[one.type]] for one in body._operations if one.type in _ITEMS]
            kept = sum(body._bytes_of(t) for t in items if t.op.type not in _HELD_ALREADY)
            for place in lists:
                sizes[place] = turns * kept // len(lists)
        return sizes

    def _turns(self, loop: tf.Operation) -> int:
        """As many as the rows of a tensor that it goes through, or else its limit."""
        sources = [t.op.inputs[0] for t in loop.inputs if t.op.type == "TensorListFromTensor"]
        limit = None if sources else tf.get_static_value(loop.inputs[1])
        lengths = [shape[0] for shape in map(self._shape_of, sources) if shape]
        return max([*lengths, 1 if limit is None else int(limit), 1])

    def _bytes_of(self, tensor: tf.Tensor) -> int:
        shape = None if tensor.dtype in _HANDLES else self._shape_of(tensor)
        return 0 if shape is None else math.prod(shape) * tensor.dtype.size

    def _shape_of(self, tensor: tf.Tensor) -> Shape | None:
        return self._shapes.get(id(tensor)) or self._filled(tensor.shape)

    def _filled(self, shape: tf.TensorShape) -> Shape | None:
        """What cannot be worked out is guessed low, so that no guess changes a step that fits."""
        if shape.rank is None:
            return None
        guesses = iter([self._rows])
        return tuple(next(guesses, 1) if size is None else size for size in shape)

    def _within(self, op: tf.Operation) -> Iterator["_Reading"]:
        if op.type in _CALLS or op.type in _LOOPS:
            yield self._reading(op, "f" if op.type in _CALLS else "body")
        elif op.type in _BRANCHES:
            yield from (self._reading(op, f"{side}_branch") for side in ("then", "else"))

    def _reading(self, op: tf.Operation, attribute: str) -> "_Reading":
        if (id(op), attribute) not in self._inner:
            graph = graphs.called_graph(op, attribute)
            passed = list(op.inputs)[op.type in _BRANCHES :]
            given = [
                (inner, shape)
                for inner, outer in zip(graph.inputs, passed, strict=False)
                if inner.dtype not in _HANDLES and (shape := self._shape_of(outer)) is not None
            ]
            self._inner[id(op), attribute] = _Reading(graph, given, self._rows)
        return self._inner[id(op), attribute]

    def _work_out_shapes(self) -> None:
        """Builds the graph again on inputs of known size, and lets TensorFlow infer the rest."""
        twins: dict[int, tf.Tensor] = {}
        with tf.Graph().as_default() as scratch:
            for op in self._operations:
                made = self._twin_of(op, twins, scratch)
                for place, tensor in enumerate(op.outputs):
                    twin = made[place] if made else None
                    if twin is None or not twin.shape.is_fully_defined():
                        shape = self._guessed(
                            op, place, tensor.shape if twin is None else twin.shape
                        )
                        twin = tf.compat.v1.placeholder(tensor.dtype, shape)
                    twins[id(tensor)] = twin
                    if twin.shape.is_fully_defined():
                        self._shapes[id(tensor)] = tuple(twin.shape)

    def _twin_of(
        self, op: tf.Operation, twins: dict[int, tf.Tensor], scratch: tf.Graph
    ) -> list[tf.Tensor] | None:
        is_large = op.type == "Const" and op.outputs[0].shape.num_elements() > _SMALL_CONSTANT
        is_opaque = op.type in ("Placeholder", *_LOOPS, *_CALLS, *_BRANCHES) or is_large
        if is_opaque or op.op_def.is_stateful or any(id(t) not in twins for t in op.inputs):
            return None
        inputs = [twins[id(tensor)] for tensor in op.inputs]
        if op.type == "BroadcastGradientArgs":
            first, second = map(tf.get_static_value, inputs)
            return _broadcast_axes(first, second, op.outputs[0].dtype)
        with contextlib.suppress(ValueError):  # a guess has made the shapes disagree
            made = scratch.create_op(op.type, inputs, attrs=dict(op.node_def.attr)).outputs
            for twin, tensor in zip(made, op.outputs, strict=True):
                twin.set_shape(tensor.shape)
            return made
        return None

    def _guessed(self, op: tf.Operation, place: int, shape: tf.TensorShape) -> Shape | None:
        """An open size is taken from an input that is open on the same axis, as a lookup's is."""
        if id(op.outputs[place]) in self._shapes:
            return self._shapes[id(op.outputs[place])]
        if op.type in _CALLS:
            inner = self._reading(op, "f")
            return inner._shape_of(inner._graph.outputs[place])
        if shape.rank is None:
            return None
        sizes = shape.as_list()
        for tensor in [op.inputs[place]] if op.type in _LOOPS else op.inputs:
            pairs = zip(tensor.shape or (), self._shapes.get(id(tensor), ()), strict=False)
            for axis, (declared, found) in enumerate(pairs):
                if declared is None and axis < len(sizes) and sizes[axis] is None:
                    sizes[axis] = found
        if op.type == "TensorListStack" and sizes[0] is None:
            maker = op.inputs[0].op
            while maker.type in _VIEWS:
                maker = maker.inputs[0].op
            sizes[0] = self._turns(maker) if maker.type in _LOOPS else 1
        return self._filled(tf.TensorShape(sizes))
