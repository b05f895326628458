"""One optimizer's dealings with its copies on the other workers."""

import itertools
import json
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Rows, Tensor
from kerasperf.backend.internals import layers_of
from kerasperf.distribute import job, replicas
from kerasperf.distribute.exchange.exchange import Exchange, Slot
from kerasperf.distribute.saves import make_saves_atomic
from kerasperf.optimizers.masters.masters import update_dtype
from kerasperf.optimizers.shards.layout import Layout
from kerasperf.optimizers.shards.shards import Shards
from kerasperf.optimizers.update.gradients import Gradients
from kerasperf.optimizers.update.state import State
from kerasperf.optimizers.update.virtual_sums import VirtualSums
from kerasperf.runtime.errors import JobError

_numbers = itertools.count()
_ABSENT, _DENSE, _SPARSE = range(3)
_MOST_PADDED = 1.5  # beyond this, workers' parts that are unequal are better all-reduced


class Workers:
    """Starts the workers from rank 0's state, and averages their gradients.

    A collective in Python is safe only where every worker is sure to be. That holds for an eager
    step and for the first trace, but not for a later trace, which one short batch can cause.
    """

    def __init__(self, optimizer: Any, state: State, shards: Shards) -> None:
        self._optimizer, self._state, self._shards = optimizer, state, shards
        self._name: str | None = None
        self._kinds: dict[tuple[int, ...], list[int]] = {}
        self._exchanges: dict[Any, Exchange] = {}
        self._virtual = VirtualSums()
        self.started = False

    @property
    def name(self) -> str:
        """Tells this optimizer's collectives from another's, by the order of first use."""
        self._name = self._name or f"optimizer{next(_numbers)}"
        return self._name

    def start(self, model: keras.Model | None) -> None:
        """Refuses workers that differ, then gives all the weights and state of rank 0."""
        inner = self._optimizer.inner_optimizer
        weights = self._state.trained if model is None else model.weights
        described = replicas.describe(weights)
        if model is not None:
            for index, layer in enumerate(layers_of(model)):
                described[f"layer {index}"] = _kind_of(layer)
            described["loss"] = [_name_of(loss) for loss in keras.tree.flatten(model.loss)]
            described["jit_compile"] = bool(model.jit_compile)
            described["run_eagerly"] = bool(model.run_eagerly)
            described["steps_per_execution"] = model.steps_per_execution
        job.require_same("models", described)
        settings = _settings_of(self._optimizer)
        if any(job.engine().gather_objects(int(self._optimizer.iterations), "iterations")):
            # Rank 0 alone may have loaded a checkpoint, and its rate is then the one to go on with.
            settings = {
                k: v for k, v in settings.items() if not k.endswith(".config.learning_rate")
            }
        job.require_same("optimizers", settings)
        self._shards.cut(are_alike=False)
        masters = [master for master in self._state.masters if master is not None]
        whole = [v for v in [*masters, *inner.variables] if v not in self._shards]
        replicas.copy_from_first([*weights, *self._state.shared, *whole], model)
        if self._shards.layout is not None:
            self._shards.start(self.name)
        if model is not None and not self.started:
            if not job.is_virtual():  # or each step does
                replicas.separate_seeds(model)
            make_saves_atomic(model)
        self.started = True

    def sum_virtual(self, gradients: Gradients, *, is_awaited: bool) -> Gradients:
        """The sums over all virtual workers; a gradient that is missing counts as 0."""
        kinds = self._agree(gradients.places, gradients.dense, ())
        slots = {p: self._slot(p, _DENSE, False) for p, kind in kinds.items() if kind != _ABSENT}
        return self._virtual.of(gradients, slots, self.name, is_awaited=is_awaited)

    def average(
        self,
        gradients: dict[int, Tensor | Rows],
        places: Sequence[int],
        sparse: set[int],
        as_rows: set[int],
        factors: tuple[Tensor, Tensor, Tensor],
        most_rows: Callable[[int], int | None],
        *,
        in_waves: bool,
    ) -> tuple[dict[int, Tensor | Rows], set[int]]:
        """Exchanges the gradients of the variables at `places`; one that is missing counts as 0.

        `most_rows` gives, as the step runs, a bound on the rows of the sparse gradient at a place.

        Returns:
            The averages of those that any worker has, and the places that are sparse on any. Of
            those, the ones in `as_rows` come as `Rows`. With shards, each is only this worker's
            part, or None.
        """
        kinds = self._agree(tuple(places), gradients, sparse)
        present = {place: kind for place, kind in kinds.items() if kind != _ABSENT}
        slots = {
            place: self._slot(place, kind, place in as_rows) for place, kind in present.items()
        }
        sparse = {place for place, slot in slots.items() if slot.sparse}
        complete = {
            p: gradients[p] if p in gradients else _zeros(slot) for p, slot in slots.items()
        }
        layout = self._shards.layout
        groups = self._scatter(layout, slots, complete) if layout else {}
        key = (*slots.items(), in_waves)
        if key not in self._exchanges:
            self._exchanges[key] = job.engine().exchange(
                f"{self.name}.{len(self._exchanges)}",
                list(slots.values()),
                self._optimizer.sparse,
                self._optimizer.compression,
                in_waves=in_waves,
            )

        def lookups() -> dict[int, int | None]:
            return {i: most_rows(place) for i, place in enumerate(slots) if slots[place].sparse}

        found = self._exchanges[key](list(complete.values()), *factors, lookups)
        averages = dict(zip(slots, found, strict=True))
        if layout is None:
            return averages, sparse
        parts = {p: layout.take(whole, p) for p, whole in averages.items() if p in layout.own}
        for number, members in groups.items():
            parts |= layout.from_own_row(averages[number], members)
        return {place: parts.get(place) for place in present}, sparse

    def sparse_among(
        self, places: Sequence[int], present: Container[int], sparse: Container[int]
    ) -> list[int]:
        """The places whose gradient is sparse on any worker, given those of this one."""
        kinds = self._agree(tuple(places), present, sparse)
        return [place for place, kind in kinds.items() if kind == _SPARSE]

    def values_in_rows(self) -> int:
        """The size of the tables that have been exchanged as rows."""
        return sum(
            {p: s.size for key in self._exchanges for p, s in key[:-1] if s.as_rows}.values()
        )

    def report(self) -> dict[str, Any] | None:
        """The sum of `Exchange.report` over this optimizer's exchanges, if it has had any."""
        reports = [exchange.report() for exchange in self._exchanges.values()]
        reports += self._virtual.reports()
        if not reports:
            return None
        routes: dict[str, dict[str, int]] = {}
        for report in reports:
            for name, counts in report.pop("routes").items():
                routes[name] = {k: n + routes.get(name, {}).get(k, 0) for k, n in counts.items()}
        return {**{key: sum(r[key] for r in reports) for key in reports[0]}, "routes": routes}

    def _scatter(
        self, layout: Layout, slots: dict[int, Slot], gradients: dict[int, Tensor]
    ) -> dict[int, list[int]]:
        """Puts one matrix, with a row for each worker, in the place of a type's dense gradients.

        Returns:
            The places in each matrix, under the negative number that it has in both dicts.
        """
        groups: dict[int, list[int]] = {}
        if not job.engine().scatters or self._optimizer.compression:
            return groups
        for dtype in sorted({slot.dtype for slot in slots.values()}):
            places = [p for p, slot in slots.items() if slot.dtype == dtype and not slot.sparse]
            loads = layout.loads(places)
            if 0 < len(loads) * max(loads) <= _MOST_PADDED * sum(loads):
                groups[number := -1 - len(groups)] = places
                matrix = layout.by_worker({place: gradients.pop(place) for place in places}, dtype)
                for place in places:
                    del slots[place]
                shape = len(loads), max(loads)
                slots[number] = Slot("shards", shape, dtype, sparse=False, scattered=True)
                gradients[number] = matrix
        return groups

    def _slot(self, place: int, kind: int, as_rows: bool) -> Slot:
        variable, is_sparse = self._state.trained[place], kind == _SPARSE
        name, shape = replicas.name_of(variable), tuple(variable.shape)
        return Slot(name, shape, update_dtype(variable), is_sparse, is_sparse and as_rows)

    def _agree(
        self, places: tuple[int, ...], present: Container[int], sparse: Container[int]
    ) -> dict[int, int]:
        own = [_DENSE + (place in sparse) if place in present else _ABSENT for place in places]
        # Processes have different numbers of virtual workers, and so of eager steps.
        if places not in self._kinds or not (backend.tensors.is_tracing() or job.is_virtual()):
            with backend.tensors.untraced():
                found = job.engine().gather_objects([places, own], "layout")
            if any(tuple(theirs) != places for theirs, _ in found):
                raise JobError("The workers apply gradients to different lists of variables.")
            self._kinds[places] = [max(kinds) for kinds in zip(*(k for _, k in found), strict=True)]
        for place, kind, agreed in zip(places, own, self._kinds[places], strict=True):
            if kind != _ABSENT and agreed == _ABSENT:
                raise JobError(
                    f"`{replicas.name_of(self._state.trained[place])}` has a gradient now, but had "
                    "none on any worker in the first step. Compile with a new optimizer when the "
                    "loss changes, or with run_eagerly=True."
                )
        return dict(zip(places, self._kinds[places], strict=True))


def _zeros(slot: Slot) -> Tensor | Rows:
    if slot.as_rows:
        return Rows(ops.zeros([0], "int32"), ops.zeros([0, *slot.shape[1:]], slot.dtype))
    return ops.zeros(slot.shape, slot.dtype)


def _kind_of(layer: Any) -> str:
    settings = [getattr(layer, name, None) for name in ("activation", "rate", "strides")]
    named = [_name_of(setting) for setting in settings if setting is not None]
    return " ".join([type(layer).__name__, layer.compute_dtype, *named])


def _name_of(value: Any) -> str:
    is_plain = isinstance(value, str | int | float | tuple)
    return str(value) if is_plain else getattr(value, "__name__", type(value).__name__)


def _settings_of(optimizer: Any) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _flatten(optimizer.get_config())
    except (NotImplementedError, TypeError, ValueError):  # a schedule that has no config
        options = ("loss_scale", "sparse", "compression", "accumulation_steps", "shard_optimizer")
        return {option: getattr(optimizer, option) for option in options}


def _flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict) and value.get("class_name") == "__lambda__":
            flat[prefix + key] = "a lambda"  # whose stored bytes differ by process
        elif isinstance(value, dict):
            flat.update(_flatten(value, f"{prefix}{key}."))
        elif key not in ("name", "shared_object_id"):
            flat[prefix + key] = json.loads(json.dumps(value, default=str))
    return flat
