"""Keras's epoch iterator and data adapters, which lie between `fit` and its data.

They are private, so all that feeding needs of them is here.
The tests of training/feeding fail when one moves.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from kerasperf.backend.interface.steps import Batch, rows_in

Calls = Iterator[tuple[int, int, Iterator[Batch]]]  # each one's first and last step, and its data
BUILD = "_maybe_symbolic_build"  # the model's method that is shown an iterator before its first use
_HOLDS_DATA_AS = {
    data_adapters.ArrayDataAdapter: "_inputs",
    data_adapters.GrainDatasetAdapter: "_dataset",
    data_adapters.PyDatasetAdapter: "py_dataset",
    data_adapters.TFDatasetAdapter: "_dataset",
    data_adapters.TorchDataLoaderAdapter: "_dataloader",
}


class Call(Iterator[Batch]):
    """The data for one call of a step, where the workers may have different numbers of batches.

    Args:
        source: This worker's own.
        complete: Takes the batches that were read from it, and returns as many as the other
            workers have. It is collective.

    Attributes:
        steps: How many that was.
    """

    def __init__(
        self, source: Iterator[Batch], complete: Callable[[list[Batch]], list[Batch]]
    ) -> None:
        self._source, self._complete = source, complete
        self.steps = 0

    def __next__(self) -> Batch:
        return next(self._source)

    def complete(self, batches: list[Batch]) -> list[Batch]:
        batches = self._complete(batches)
        self.steps = len(batches)
        return batches


def call_of(iterator: object) -> Call | None:
    """The one that it is, or that it passes on."""
    return iterator if isinstance(iterator, Call) else getattr(iterator, "call", None)


class NoBatches(DataAdapter):
    """Stands for a worker's data that is empty, on which Keras's own adapters would not begin."""

    num_batches, batch_size = 0, None

    def __init__(self, data: object) -> None:
        # The other workers may meet a PyDataset at the edges of its epochs.
        self._told = [data] if isinstance(data, keras.utils.PyDataset) else []

    def on_epoch_begin(self) -> None:
        for data in self._told:
            data.on_epoch_begin()

    def on_epoch_end(self) -> None:
        for data in self._told:
            data.on_epoch_end()

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Batch]:
        return iter(())

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        return tf.data.Dataset.range(0)


class Epochs:
    """The data of one `fit`, of its validation, or of one `evaluate`."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    @property
    def notes(self) -> dict[str, Any]:
        """What kerasperf remembers of it."""
        return vars(self._iterator).setdefault("_kerasperf_notes", {})

    @property
    def steps(self) -> int | None:
        """`steps_per_epoch`, or an evaluation's `steps`."""
        return self._iterator.steps_per_epoch

    @steps.setter
    def steps(self, count: int | None) -> None:
        self._iterator.steps_per_epoch = count

    @property
    def length(self) -> int | None:
        """The batches in a pass as of now, if Keras knows them."""
        return self._adapter.num_batches

    @property
    def batch_size(self) -> int | None:
        """Of arrays."""
        return self._adapter.batch_size

    @property
    def data(self) -> Any:
        """A tuple of arrays, a dataset or a loader. None for a generator."""
        name = _HOLDS_DATA_AS.get(type(self._adapter))
        data = name and getattr(self._adapter, name)
        return keras.tree.lists_to_tuples(data) if name == "_inputs" else data

    @property
    def specs(self) -> Any:
        """What TensorFlow knows of all its batches."""
        return getattr(getattr(self._iterator, "_distributed_dataset", None), "element_spec", None)

    def stop_shuffling(self) -> bool:
        """Leaves a `PyDataset`'s batches in their order. Returns whether they were shuffled."""
        was, self._adapter.shuffle = self._adapter.shuffle, False
        return bool(was)

    def forget_read_ahead(self) -> None:
        """Between epochs: has the workers of a `PyDataset` begin again at its first batch."""
        if (old := self._adapter.enqueuer) is not None:
            old.stop()
            self._adapter.enqueuer = type(self._adapter)(self._adapter.py_dataset).enqueuer

    def replace_data(self, data: Any) -> None:
        """With other data of the same kind, whose batches are like the present ones."""
        old = self._adapter
        if isinstance(old, data_adapters.ArrayDataAdapter):
            names = ("x", "y", "sample_weight")
            given = keras.tree.pack_sequence_as(old._inputs, keras.tree.flatten(data))
            arrays = dict(zip(names, keras.utils.unpack_x_y_sample_weight(given), strict=True))
            new = type(old)(**arrays, batch_size=old.batch_size, shuffle=old._shuffle)
        elif isinstance(old, data_adapters.PyDatasetAdapter):
            new = type(old)(data, class_weight=old.class_weight, shuffle=old.shuffle)
            new._output_signature = old._output_signature
        elif isinstance(old, data_adapters.TorchDataLoaderAdapter):
            new = type(old)(data)
            new._output_signature = old._output_signature
        else:
            new, old._dataset = old, data
        kept = {
            name: vars(old)[name]
            for name in ("_epoch", "_num_data_shards", "_data_shard_id")
            if name in vars(old)
        }
        vars(new).update(kept)
        self._use(new)

    def can_deal_batches(self) -> bool:
        """Whether `deal_batches` works, as it does from Keras 3.16 on."""
        return hasattr(self._adapter, "_num_data_shards")

    def deal_batches(self, rank: int, size: int) -> None:
        """Makes arrays give only every `size`-th batch. All the rows are shuffled together."""
        self._adapter._num_data_shards, self._adapter._data_shard_id = size, rank
        self._use(self._adapter)

    def begin_epoch(self) -> None:
        self._adapter.on_epoch_begin()

    def end_epoch(self) -> None:
        self._adapter.on_epoch_end()

    def around(
        self, name: str, context: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> Callable[[], object]:
        """Runs the data's "on_epoch_begin" or "on_epoch_end" within a context. Returns the undo."""
        adapter = self._adapter
        inner = getattr(adapter, name)

        def outer() -> None:
            with context():
                inner()

        setattr(adapter, name, outer)
        return lambda: vars(adapter).pop(name, None)

    def new_pass(self) -> Iterator[Batch]:
        """As the steps are given it."""
        self._iterator._current_iterator = self.spare_pass()
        return self._iterator._current_iterator

    def close_pass(self) -> None:
        """Ends the open one, and with it the threads that read ahead."""
        self._iterator._current_iterator = None

    def spare_pass(self) -> Iterator[Batch]:
        """One that Keras knows nothing of."""
        return iter(self._iterator._get_iterator())

    def open_pass(self) -> Iterator[Batch] | None:
        """The one that `new_pass` began, unless Keras has dropped it."""
        return self._iterator._current_iterator

    def peeked(self) -> list[Batch]:
        """What Keras has read from a generator, and gives again at the start of each pass."""
        return [
            keras.tree.map_structure(keras.ops.convert_to_tensor, batch, none_is_leaf=False)
            for batch in getattr(self._adapter, "_first_batches", [])
        ]

    @property
    def peeked_rows(self) -> int | None:
        """Those of a generator's first batch."""
        return next(map(rows_in, getattr(self._adapter, "_first_batches", [])), None)

    def first_batches(self) -> list[Batch]:
        """The first of a pass, as JAX builds a model from it, or none."""
        return list(itertools.islice(self._adapter.get_jax_iterator(), 1))

    def warn_of_early_end(self) -> None:
        self._iterator._interrupted_warning()

    def follow_length(self) -> None:
        """Makes each epoch ask anew how long it is. Keras goes by the first."""

        @contextlib.contextmanager
        def then_ask() -> Iterator[None]:
            yield
            self._iterator._num_batches = self.length

        self.around("on_epoch_begin", then_ask)

    def steer(
        self, calls: Callable[[], Calls], steps: int | None, length: Callable[[], int | None]
    ) -> None:
        """Has `calls` make each epoch, and callbacks told of these steps, or else that length."""
        iterator, reset = self._iterator, self._iterator.reset

        def then_ask() -> None:
            reset()
            iterator._num_batches = length()

        iterator._enumerate_iterator, iterator.reset = calls, then_ask
        iterator.steps_per_epoch = steps

    def release(self) -> None:
        """Undoes `steer` and `around`, and ends the open pass while its dataset is alive."""
        self.notes.clear()
        self._iterator._current_iterator = self._iterator._epoch_iterator = None
        for name in ("_enumerate_iterator", "reset", "_kerasperf_notes"):
            vars(self._iterator).pop(name, None)
        for name in ("on_epoch_begin", "on_epoch_end"):
            vars(self._adapter).pop(name, None)

    @property
    def _adapter(self) -> Any:
        return self._iterator.data_adapter

    def _use(self, adapter: Any) -> None:
        self._iterator.data_adapter, self._iterator._num_batches = adapter, adapter.num_batches
        self._iterator._current_iterator = None
        if hasattr(self._iterator, "_distributed_dataset"):
            self._iterator._distributed_dataset = None  # before another copy of arrays is made
            strategy, dataset = self._iterator._distribute_strategy, adapter.get_tf_dataset()
            self._iterator._distributed_dataset = strategy.experimental_distribute_dataset(dataset)


def is_validating(options: dict[str, Any]) -> bool:
    """Whether `fit` has called `evaluate` with these, on an iterator that it has made itself."""
    return bool(options.get("_use_cached_eval_dataset"))
