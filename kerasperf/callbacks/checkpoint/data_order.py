"""Lets a resumed run read its data in the order that the stopped run did, seeded or not."""

import contextlib
import random
import secrets
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerasperf.backend.epochs import Epochs
from kerasperf.callbacks.checkpoint.files import Manifest
from kerasperf.callbacks.checkpoint.ranks import Arrays
from kerasperf.distribute import job
from kerasperf.distribute.sharding import arrays, draws, fingerprints
from kerasperf.distribute.sharding.holdings import Holdings, glance, is_seed
from kerasperf.distribute.sharding.kinds import kind_of

Stored = Mapping[str, Any]
_MOST_ROWS = 2**24  # an order takes 4 bytes for each
_ARRAYS = "order/"
# By the `Checkpoint`, what the generators held before Keras read from one.
_before_reading: weakref.WeakKeyDictionary[Any, Stored] = weakref.WeakKeyDictionary()


def stored_order(manifest: Manifest | None) -> Stored:
    """This worker's. It is empty in a checkpoint from before orders were kept."""
    if manifest is None:
        return {}
    if len(manifest["ranks"]) == job.size() or job.rank() == 0:
        return manifest["ranks"][job.rank()].get("order") or {}
    # On another number of workers, all follow rank 0's order and keep their own augmentation.
    return {**(manifest["ranks"][0].get("order") or {}), "generator": None, "draws": None}


def before_reading(checkpoint: Any, generator: Any, stored: Stored) -> None:
    """Notes or restores all that a generator draws from. Keras reads it before any callback."""
    held = Holdings(generator)
    earlier = stored.get("generator")
    _before_reading[checkpoint] = earlier or _draws_of(held)
    _set_draws(held, _before_reading[checkpoint], is_new=not earlier)


class DataOrder:
    """What the order of one `fit`'s data depends on: seeds, generators and the order of rows.

    Args:
        manifest, stored_arrays: Of the checkpoint that this run resumes, if there is one.

    Attributes:
        draws_at_start: Whether a pass draws its whole order as it begins.
    """

    def __init__(
        self,
        checkpoint: Any,
        epochs: Epochs,
        first_epoch: int,
        manifest: Manifest | None,
        stored_arrays: Arrays,
    ) -> None:
        self._epochs, self._epoch, self._first_epoch = epochs, first_epoch, first_epoch
        self._stored, self._stored_arrays = stored_order(manifest), stored_arrays
        self._state: dict[str, Any] = {
            "generator": _before_reading.pop(checkpoint, None),
            "rows": {},
        }
        self._places: Arrays = {}
        self._glances: dict[str, Any] = {}
        self._python: Any = None  # the part of the data that is Python code
        self.draws_at_start = True
        data, kind = epochs.data, kind_of(epochs.data)
        if kind == "arrays":
            if (indices := self._settle("", arrays.columns_of(data))) is not None:
                epochs.replace_data(arrays.reordered(data, indices))
        elif kind == "tf_data":
            self._settle_pipeline(data, is_resumed=manifest is not None)
        else:
            self._python = data

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes or restores the order as each epoch begins."""
        with contextlib.ExitStack() as stack:
            stack.callback(draws.set_entropy, secrets.randbits)
            if self._python:
                stack.callback(self._epochs.around("on_epoch_begin", self._before_epoch))
            yield

    def capture(self) -> tuple[Stored, Arrays]:
        """All workers call it together, and get arrays of the same shapes."""
        own = {name: len(places) for name, places in self._places.items()}
        found, padded = fingerprints.gather(own), {}
        for name in dict.fromkeys(name for worker in found for name in worker):
            padded[_ARRAYS + name] = np.zeros(max(w.get(name, 0) for w in found), np.int32)
            padded[_ARRAYS + name][: own.get(name, 0)] = self._places.get(name, ())
        return self._state, padded

    def _settle(
        self, name: str, columns: Sequence[Any], *, restores: bool = True
    ) -> np.ndarray | None:
        """Notes the order of these rows. Returns the indices that give them the stored order."""
        if not 1 < (count := fingerprints.length_of(columns[0])) <= _MOST_ROWS:
            return None
        hashes, indices = fingerprints.joint(list(map(fingerprints.row_hashes, columns))), None
        rows, name = fingerprints.digest(np.sort(hashes)), _key(name)
        self._state["rows"][name], self._places[name] = rows, fingerprints.places_in(hashes)
        if restores and self._stored.get("rows", {}).get(name) == rows:
            places = self._stored_arrays[_ARRAYS + name][:count]
            if not np.array_equal(places, self._places[name]):
                self._places[name], indices = places, fingerprints.to_order(hashes, places)
        return indices

    def _settle_pipeline(self, dataset: Any, is_resumed: bool) -> None:
        from kerasperf.distribute.sharding.tf_data import nodes, repeating

        self._python = repeating.generators_in(dataset)
        self.draws_at_start = repeating.draws_at_start(dataset)
        sources = {}
        for number, group in enumerate(repeating.sources_of(nodes.walk(dataset))):
            columns = [rows for node in group for rows in nodes.rows_of(node)]
            if (indices := self._settle(f"source {number}", columns)) is not None:
                sources.update({id(node): nodes.with_rows(node, indices) for node in group})
        seeds = self._stored.get("seeds") if is_resumed else repeating.new_seeds(dataset)
        self._state["seeds"] = seeds
        if seeds and (settled := repeating.with_seeds(dataset, seeds, sources)) is not dataset:
            self._epochs.replace_data(settled)

    @contextlib.contextmanager
    def _before_epoch(self) -> Iterator[None]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        # With `steps_per_epoch`, a pass runs on through the epochs, and is read again whole.
        runs_on = self._epochs.steps and kind_of(self._python) != "py_datasets"
        is_stored = epoch == self._stored.get("epoch")
        if is_stored or (
            epoch > self._stored.get("epoch", -1) and not (runs_on and epoch > self._first_epoch)
        ):
            held = Holdings(self._python)
            self._settle_sequences(held, restores=is_stored)
            earlier = self._stored["draws"] if is_stored else None
            with draws.lock:
                self._state.update(epoch=epoch, draws=earlier or _draws_of(held))
                _set_draws(held, self._state["draws"], is_new=not earlier)
        yield

    def _settle_sequences(self, held: Holdings, *, restores: bool) -> None:
        """Those of one length may belong together, and are reordered together or not at all."""
        groups: dict[int, list[str]] = {}
        for path, rows in held.sequences.items():
            groups.setdefault(fingerprints.length_of(rows), []).append(path)
        for paths in groups.values():
            columns, name = [held.sequences[path] for path in paths], " ".join(paths)
            if self._glances.get(name) == (now := list(map(glance, columns))):
                continue
            self._glances[name] = None if restores else now
            if not restores:
                for path in paths:
                    self._settle(path, [held.sequences[path]], restores=False)
                continue
            found = {path: self._settle(path, [held.sequences[path]]) for path in paths}
            moved = {path: indices for path, indices in found.items() if indices is not None}
            if all(map(held.can_set, moved)) and all(map(self._is_as_stored, paths)):
                for path, indices in moved.items():
                    held.set(path, arrays.take(held.sequences[path], indices))

    def _is_as_stored(self, name: str) -> bool:
        return self._state["rows"].get(_key(name)) == self._stored["rows"].get(_key(name))


def _key(name: str) -> str:
    return f"{zlib.crc32(name.encode()):08x}"


def _draws_of(held: Holdings) -> dict[str, Any]:
    return {
        "global": list(map(draws.state_of, draws.global_generators())),
        "held": {path: draws.state_of(one) for path, one in held.generators.items()},
        "seeds": {path: int(value) for path, value in held.scalars.items() if is_seed(path, value)},
        "entropy": secrets.randbits(31),
    }


def _set_draws(held: Holdings, found: Stored, *, is_new: bool = False) -> None:
    draws.set_entropy(random.Random(found["entropy"]).getrandbits)
    if is_new:
        return
    draws.set_states(draws.global_generators(), found["global"])
    draws.set_states(list(held.generators.values()), list(map(found["held"].get, held.generators)))
    for path, seed in found["seeds"].items():
        if path in held.scalars and held.can_set(path):
            held.set(path, seed)
