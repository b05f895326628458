"""Times each call of a model's step function, and counts what it trained on."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from kerasperf.analysis.speed import CALL
from kerasperf.callbacks.optimizer_counts import OptimizerCounts
from kerasperf.runtime.notices import notice
from kerasperf.runtime.step_hooks import take

CountObjects = Callable[[Any], tuple[float, ...]]
_REMEMBERED_SHAPES = 10_000


class StepMeter:
    """A step hook that fills a table with a row for each call.

    Args:
        model: The model that it measures.
        batch_size, count_objects: As for `Throughput`.

    Attributes:
        counts: What the optimizer has done, up to the latest call.
        steps_left: How many steps the epoch has left, where Keras knows.
        expects_call: Set before each call that it should measure.
    """

    def __init__(
        self, model: Any, batch_size: int | None, count_objects: CountObjects | None
    ) -> None:
        self._model, self._batch_size, self._count_objects = model, batch_size, count_objects
        self._table = np.zeros(256, CALL)
        self._length = 0
        self._shapes: set[Any] = set()
        self._exchange = self._exchange_waits()
        self._is_stock = type(model).train_step is keras.Model.train_step
        self.counts = OptimizerCounts(model.optimizer)
        self.steps_left: int | None = None
        self.expects_call = False

    @property
    def calls(self) -> np.ndarray:
        return self._table[: self._length]

    def __call__(self, run: Callable[..., Any], *arguments: Any) -> Any:
        if not self.expects_call:  # left behind by a `fit` that raised
            return run(*arguments)
        self.expects_call = False
        *state, iterator = arguments
        tap = _Tap(iterator) if self._can_tap(iterator) else None
        counted = math.nan if tap else self._keras_count()
        start = time.perf_counter()
        # A step that gets the spent iterator itself ends the epoch in its own way.
        result = run(*state, tap if tap and tap.has_batch() else iterator)
        for value in keras.tree.flatten(result)[:1]:
            keras.ops.convert_to_numpy(value)  # waits for the device
        seconds = time.perf_counter() - start

        steps_before = self.counts.steps
        self.counts.refresh()
        shape: tuple[Any, ...]
        if tap:
            steps, shape = len(tap.batches), tuple(map(_shapes_of, tap.batches))
            samples = self._samples_in(shape)
        else:
            steps, samples = self._untapped(
                self.counts.steps - steps_before, self._keras_count() - counted
            )
            shape = (samples,)
        objects, padded = samples, samples
        if tap and self._count_objects:
            counts = np.sum([self._count_objects(batch) for batch in tap.batches], axis=0)
            objects, padded, samples = (*counts, samples)[:3]
        is_new = shape not in self._shapes
        if len(self._shapes) < _REMEMBERED_SHAPES:
            self._shapes.add(shape)
        before, self._exchange = self._exchange, self._exchange_waits()
        waits = (tap.seconds if tap else math.nan, *(self._exchange - before))
        self._append((steps, seconds, samples, objects, padded, *waits, is_new))
        return result

    def _can_tap(self, iterator: Any) -> bool:
        """Reading batches here takes the loop over several steps out of the graph."""
        if "Distributed" in type(iterator).__name__ or not isinstance(iterator, Iterator):
            return False
        losses = keras.tree.flatten(self._model.loss)  # one with a weight changes Keras's count
        needs_batches = self._count_objects or any(hasattr(loss, "batch_weight") for loss in losses)
        return self._model.steps_per_execution == 1 or bool(needs_batches)

    def _keras_count(self) -> float:
        """The samples so far in this epoch, as Keras's own `train_step` counts them."""
        if not (self._is_stock and type(self._model).metrics is keras.Model.metrics):
            return math.nan
        return float(self._model.metrics[0].count.numpy())

    def _untapped(self, counted_steps: int, samples: float) -> tuple[int, float]:
        """The steps and samples of a call whose batches stayed inside the graph."""
        most = self._model.steps_per_execution
        # A custom step need not use the optimizer once. An epoch's last call may be short.
        steps = min((counted_steps if self._is_stock else self.steps_left) or most, most)
        if self._batch_size:
            return steps, steps * self._batch_size
        if math.isnan(samples):
            self._ask("it has its own train_step or metrics, and runs several steps at once")
        return steps, samples

    def _samples_in(self, batches: tuple[Any, ...]) -> float:
        if self._batch_size:
            return len(batches) * self._batch_size
        sizes = [{shape[0] for shape in shapes if shape} for shapes in batches]
        if any(len(size) != 1 or None in size for size in sizes):
            self._ask("the parts of a batch do not share a first dimension")
            return math.nan
        return sum(size.pop() for size in sizes)

    def _ask(self, reason: str) -> None:
        notice(
            f"Throughput cannot tell how many samples {self._model.name} trains on in a step: "
            f"{reason}. To get a rate, pass Throughput(batch_size=N)."
        )

    def _exchange_waits(self) -> np.ndarray:
        report = getattr(self._model.optimizer, "exchange_report", lambda: None)()
        return np.array(
            [report["waiting_seconds"], report["transfer_seconds"]] if report else [0, 0]
        )

    def _append(self, row: tuple[Any, ...]) -> None:
        if self._length == len(self._table):
            self._table = np.concatenate([self._table, np.zeros_like(self._table)])
        self._table[self._length] = row
        self._length += 1


class _Tap:
    """Passes batches on, keeping them and the time spent waiting for them."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._ahead: list[Any] = []
        self.batches: list[Any] = []
        self.seconds = 0.0

    def has_batch(self) -> bool:
        if not self._ahead:
            start = time.perf_counter()
            self._ahead = take(self._iterator, 1)
            self.seconds += time.perf_counter() - start
        return bool(self._ahead)

    def __iter__(self) -> "_Tap":
        return self

    def __next__(self) -> Any:
        if not self.has_batch():
            raise StopIteration
        self.batches.append(self._ahead.pop())
        return self.batches[-1]


def _shapes_of(batch: Any) -> tuple[Any, ...]:
    return tuple(tuple(leaf.shape) for leaf in keras.tree.flatten(batch) if hasattr(leaf, "shape"))
