"""Counts what each call of a model's step function trained on."""

import collections
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import keras
import numpy as np

from kerasperf import backend
from kerasperf.backend.adapter import is_stock
from kerasperf.backend.epochs import call_of
from kerasperf.backend.interface.measuring import Shape, elements_in
from kerasperf.backend.interface.steps import Batch, is_filler, turns_of
from kerasperf.callbacks.throughput.input_tap import Tap
from kerasperf.runtime.notices import notice

CountObjects = Callable[[Batch], tuple[float, ...]]
Counts = dict[str, float]  # fields of `speed.CALL`
_REMEMBERED_SHAPES = 10_000
_KEPT_ELEMENTS = 5
# Where a call reads its batches in its graph, they are watched in these and each multiple of 32.
_WATCHED_CALLS = (1, 2, 4, 8, 16)
_WATCHED_EVERY = 32


class BatchCounts:
    """Counts from the batches themselves, or else from what Keras and the optimizer have counted.

    Args:
        model: The model that trains on them.
        batch_size, count_objects: As for `Throughput`.

    Attributes:
        first: The outline of the first batch.
        new_elements: The latest that the step was given, for as long as each has had a new shape.
    """

    def __init__(
        self, model: keras.Model, batch_size: int | None, count_objects: CountObjects | None
    ) -> None:
        self._model, self._batch_size, self._count_objects = model, batch_size, count_objects
        self._shapes: set[Hashable] = set()
        self.first: Batch = None
        self.new_elements: collections.deque[Batch] = collections.deque(maxlen=_KEPT_ELEMENTS)

    def should_watch(self, iterator: Iterator[Batch], steps_done: int) -> bool:
        """Reading batches in Python takes TensorFlow's loop over several steps out of the graph.

        Which calls do so depends on the step alone, so that a resumed run does the same.
        """
        if "Distributed" in type(iterator).__name__ or not isinstance(iterator, Iterator):
            return False
        steps = self._model.steps_per_execution
        if (
            steps == 1
            or call_of(iterator)
            or self._count_objects
            or not backend.measuring.READS_IN_GRAPH
        ):
            return True
        if any(hasattr(loss, "batch_weight") for loss in keras.tree.flatten(self._model.loss)):
            return True  # such a loss changes Keras's count
        number = steps_done // steps
        return number in _WATCHED_CALLS or (number > 0 and number % _WATCHED_EVERY == 0)

    def batches_in(self, elements: Sequence[Batch]) -> list[Batch]:
        """As much of each batch as `seen` needs."""
        of_one, values = backend.measuring.batches_in, bool(self._count_objects)
        steps = (batch for one in elements for batch in of_one(self._model, one, values=values))
        return [own for batch in steps for own in turns_of(batch).values() if not is_filler(own)]

    def seen(self, tap: Tap, batches: Sequence[Batch]) -> Counts:
        """Call it when the step has ended. Before that, reading a batch would wait for it.

        A worker's fillers are steps, with no samples.
        """
        shapes = [_shapes_of(batch) for batch in batches]
        objects = padded = samples = self._samples_in(shapes)
        if self._count_objects and batches:
            counts = np.sum([self._count_objects(batch) for batch in batches], axis=0)
            objects, padded, samples = map(float, (*counts, samples)[:3])
        if batches and not self._shapes:
            self.first = backend.measuring.outline(batches[0])
        is_new = self._remember(shapes)
        if is_new and self._model.jit_compile:
            self.new_elements.extend(tap.batches)
        else:
            self.new_elements.clear()
        steps = tap.call.steps if tap.call else len(batches)
        return {
            **{"steps": steps, "samples": samples, "new_shape": is_new},
            **{"objects": objects, "padded_objects": padded},
            "elements": sum(elements_in(shape) for batch in shapes for shape in batch),
        }

    def unseen(self, counted_steps: int, counted_samples: float, steps_left: int | None) -> Counts:
        """The counts of a call whose batches stayed inside the graph."""
        most = self._model.steps_per_execution
        # A custom step need not use the optimizer once. An epoch's last call may be short.
        known = counted_steps if is_stock(self._model) else steps_left
        steps = min(known or most, most)
        samples = steps * (self._batch_size or 0) or counted_samples
        if math.isnan(samples):
            self._ask("it has its own train_step or metrics, and runs several steps at once")
        return {
            **dict.fromkeys(("samples", "objects", "padded_objects"), samples),
            **{"steps": steps, "elements": 0, "new_shape": self._remember([str(samples)])},
        }

    def keras_count(self) -> float:
        """The samples so far in this epoch, as Keras's own `train_step` counts them."""
        if not (is_stock(self._model) and is_stock(self._model, "metrics")):
            return math.nan
        return float(self._model.metrics[0].count.numpy())

    def _remember(self, shapes: Sequence[Hashable]) -> bool:
        """Returns whether any is new."""
        is_new = not self._shapes.issuperset(shapes)
        if len(self._shapes) < _REMEMBERED_SHAPES:
            self._shapes.update(shapes)
        return is_new

    def _samples_in(self, batches: Sequence[tuple[Shape, ...]]) -> float:
        if self._batch_size:
            return len(batches) * self._batch_size
        sizes = [{shape[0] for shape in shapes if shape} for shapes in batches]
        if any(len(size) != 1 or None in size for size in sizes):
            self._ask("the parts of a batch do not share a first dimension")
            return math.nan
        return sum(size.pop() or 0 for size in sizes)

    def _ask(self, reason: str) -> None:
        notice(
            f"Throughput cannot tell how many samples {self._model.name} trains on in a step: "
            f"{reason}. To get a rate, pass Throughput(batch_size=N)."
        )


def _shapes_of(batch: Batch) -> tuple[Shape, ...]:
    return tuple(tuple(leaf.shape) for leaf in keras.tree.flatten(batch) if hasattr(leaf, "shape"))
