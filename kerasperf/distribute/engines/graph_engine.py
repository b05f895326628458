"""What the engines built on TensorFlow ops share: tracing, types, and marks around each call."""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasperf.distribute.engines.engine import JobEngine, Tensor
from kerasperf.distribute.exchange.exchange import Exchange, Slot
from kerasperf.distribute.exchange.tensorflow.exchange import GraphExchange

HOST = "/device:CPU:0"
_MARKS = 64
_TRACES_KEPT = 512
_SUMMABLE = (tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
# Every library moves these on every device, and moving them keeps their bits.
_CARRIERS = {2: tf.float16, 4: tf.float32, 8: tf.float64, 16: tf.float64}


@dataclasses.dataclass(eq=False)
class Call:
    """One collective call as it is traced.

    Attributes:
        name: What the workers match it by.
        mark: The variable that counts the calls of this name.
        zero: An int32 0 that is known only when the call runs.
        needed: An output of each stateless op that must run even if nobody uses its result.
    """

    name: str
    mark: Any
    zero: Tensor
    needed: list[Tensor] = dataclasses.field(default_factory=list)


Operation = Callable[[list[Tensor], Call], list[Tensor]]


class GraphEngine(JobEngine):
    """An engine whose collectives are ops in a graph. An eager call runs a small graph.

    Around each call the graph sets a mark: a variable that holds how many calls have begun,
    positive while one waits and negative otherwise. The watchdog reads the marks. They also keep
    calls of one name in order, and keep a call whose result is unused from being pruned.
    """

    def __init__(self) -> None:
        with tf.device(HOST):
            # Made now, since a tf.function may not make variables. Later names share them.
            self._marks = [tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(_MARKS)]
            self._pulse_mark = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._mark_of: dict[str, int] = {}
        self._traced = functools.lru_cache(_TRACES_KEPT)(self._trace)
        self._read_marks = _concrete(lambda: tf.stack([mark.value() for mark in self._marks]))
        self._pulse = _concrete(self._sum_words, tf.TensorSpec([None], tf.int64))
        self._ask = functools.lru_cache(_TRACES_KEPT)(self._trace_poll)

    @abc.abstractmethod
    def _sum(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """Sums tensors of one type."""

    @abc.abstractmethod
    def _sum_on_host(self, tensor: Tensor, call: Call) -> Tensor:
        """Sums a vector without the GPU, whose collectives must not overlap with others."""

    @abc.abstractmethod
    def _gather(self, tensor: Tensor, call: Call) -> Tensor:
        """Joins floating-point tensors along axis 0."""

    @abc.abstractmethod
    def _swap_rows(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """`alltoall`, for a list of one matrix."""

    @abc.abstractmethod
    def _copy_from_first(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """Returns rank 0's floating-point tensors, bit for bit."""

    def _scatter(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """An engine that `scatters` sends each row only to the worker that needs it."""
        return [total[self.rank] for total in self._allreduce(tensors, call)]

    def reduce_scatter(self, matrix: Tensor, name: str) -> Tensor:
        """The sum over the workers of the row at this one's rank."""
        return self._run(self._scatter, [matrix], name)[0]

    def allreduce(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        return self._run(self._allreduce, tensors, name)

    def allgather(self, tensor: Tensor, name: str) -> Tensor:
        return self._run(self._allgather, [tensor], name)[0]

    def alltoall(self, matrix: Tensor, name: str) -> Tensor:
        return self._run(self._swap_rows, [matrix], name)[0]

    def broadcast(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        return self._run(self._broadcast, tensors, name)

    def exchange(
        self,
        name: str,
        slots: Sequence[Slot],
        route: str = "auto",
        compression: str | None = None,
        *,
        in_waves: bool = True,
    ) -> Exchange:
        return GraphExchange(self, name, slots, route, compression, in_waves=in_waves)

    def poll(self, question: str, own: int) -> list[int]:
        with tf.device(HOST):
            return self._ask(question)(tf.constant(own, tf.int64)).numpy().tolist()

    def progress(self) -> tuple[int, list[str]]:
        values = self._read_marks().numpy()
        latest = {index: name for name, index in list(self._mark_of.items())}
        return int(abs(values).sum()), [name for i, name in latest.items() if values[i] > 0]

    def pulse(self, row: Sequence[int]) -> list[list[int]]:
        table = np.zeros((self.size, len(row)), np.int64)
        table[self.rank] = row
        return self.sum_beside(table.ravel()).reshape(table.shape).tolist()

    def sum_beside(self, words: np.ndarray) -> np.ndarray:
        with tf.device(HOST):
            return self._pulse(tf.constant(words)).numpy()

    def has_caused(self, error: BaseException) -> bool:
        return type(error).__module__.startswith("tensorflow") and bool(self.progress()[1])

    def finish_calls(self) -> None:
        """A graph returns only when its calls have ended."""

    def part(self) -> None:
        """The libraries end by themselves, with the process."""

    def _trace_poll(self, question: str) -> Any:
        return _concrete(functools.partial(self._from_each, question), tf.TensorSpec([], tf.int64))

    def _from_each(self, question: str, own: Tensor) -> Tensor:
        """On the host, so that the answer does not wait for the work that a GPU has queued."""

        def add(tensors: list[Tensor], call: Call) -> list[Tensor]:
            return [self._sum_on_host(tensors[0], call)]

        place = tf.one_hot(self.rank, self.size, dtype=tf.int64)
        return self._marked(add, [place * own], question)[0]

    def _sum_words(self, words: Tensor) -> Tensor:
        return self._sum_on_host(words, Call("kerasperf pulse", self._pulse_mark, tf.constant(0)))

    @tf.autograph.experimental.do_not_convert
    def _run(self, operation: Operation, values: Sequence[Tensor], name: str) -> list[Tensor]:
        tensors = [tf.convert_to_tensor(value) for value in values]
        if not tensors:
            return []
        if not tf.executing_eagerly():
            return self._marked(operation, tensors, name)
        shapes = [tensor.shape for tensor in tensors]
        if operation == self._allgather:
            shapes = [[None, *shapes[0][1:]]]
        specs = tuple(tf.TensorSpec(s, t.dtype) for s, t in zip(shapes, tensors, strict=True))
        return self._traced(operation, specs, name)(*tensors)

    def _trace(self, operation: Operation, specs: tuple[Any, ...], name: str) -> Any:
        def collective(*tensors: Tensor) -> list[Tensor]:
            return self._marked(operation, list(tensors), name)

        return tf.function(collective, autograph=False).get_concrete_function(*specs)

    def _marked(self, operation: Operation, tensors: list[Tensor], name: str) -> list[Tensor]:
        mark = self._marks[self._mark_of.setdefault(name, len(self._mark_of) % _MARKS)]
        with tf.name_scope("collective"):
            with tf.device(HOST), tf.control_dependencies(tensors):
                count = tf.abs(mark.read_value()) + 1
                begun = mark.assign(count, read_value=False)
            with tf.device(HOST), tf.control_dependencies([begun]):
                zero = tf.cast(tf.minimum(count, 0), tf.int32)
            call = Call(name, mark, zero)
            results = operation(tensors, call)
            # Only the use of its value keeps a stateless op in the graph. These are 0 or 1.
            firsts = [tf.reshape(output, [-1])[:1] for output in call.needed]
            uses = [tf.reduce_sum(tf.cast(first > 0, tf.int64)) for first in firsts]
            with tf.device(HOST), tf.control_dependencies(results):
                mark.assign(tf.reduce_min([-count, *uses]), read_value=False)
        return results

    def _allreduce(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        for tensor in tensors:
            if tensor.dtype not in _SUMMABLE:
                raise TypeError(f"allreduce cannot sum {tensor.dtype.name} ({call.name!r}).")
        return by_dtype(self._sum, tensors, call)

    def _allgather(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        (tensor,) = tensors
        if tensor.shape.rank == 0:
            raise ValueError(f"allgather needs an axis to join along ({call.name!r}).")
        joined = _from_carrier(self._gather(_to_carrier(tensor), call), tensor.dtype)
        joined.set_shape(tf.TensorShape([None]).concatenate(tensor.shape[1:]))
        return [joined]

    def _broadcast(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        copies = self._copy_from_first([_to_carrier(tensor) for tensor in tensors], call)
        return [_from_carrier(c, tensor.dtype) for c, tensor in zip(copies, tensors, strict=True)]


def by_dtype(operation: Operation, tensors: list[Tensor], call: Call) -> list[Tensor]:
    """Applies `operation` to the tensors of each type, and returns its results in their order."""
    groups = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.dtype].append(index)
    results: dict[int, Tensor] = {}
    for indices in groups.values():
        results.update(zip(indices, operation([tensors[i] for i in indices], call), strict=True))
    return [results[index] for index in range(len(tensors))]


def shape_of(tensor: Tensor) -> Any:
    """The shape, as a list if it is known already, which keeps the graph small."""
    return tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor)


def _concrete(function: Callable[..., Any], *specs: Any) -> Any:
    def on_host(*arguments: Tensor) -> Any:
        with tf.device(HOST):
            return function(*arguments)

    return tf.function(on_host, autograph=False).get_concrete_function(*specs)


def _to_carrier(tensor: Tensor) -> Tensor:
    if tensor.dtype.size == 1:  # float16 holds every such number exactly
        return tf.cast(tensor, tf.float16)
    carrier = _CARRIERS[tensor.dtype.size]
    return tensor if tensor.dtype == carrier else tf.bitcast(tensor, carrier)


def _from_carrier(tensor: Tensor, dtype: Any) -> Tensor:
    if dtype.size == 1:
        return tf.cast(tensor, dtype)
    return tensor if tensor.dtype == dtype else tf.bitcast(tensor, dtype)
