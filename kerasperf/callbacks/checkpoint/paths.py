"""Names each variable by its place in the model, the same in any process and on either backend.

Keras's own paths will not do. They hold numbers that count what the process has made so far, as in
`dense_3`, they depend on the call that built the layer, and two variables may have the same one.
"""

import collections
import dataclasses
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from kerasperf import backend
from kerasperf.backend import layer_state
from kerasperf.backend.interface.tensors import Variable
from kerasperf.callbacks.checkpoint.fit_loop import attributes_of, inner_layers, trained_by
from kerasperf.optimizers.distributed import DistributedOptimizer, counters_of, driver_of
from kerasperf.optimizers.inner import Optimizer
from kerasperf.optimizers.update.driver import Driver

Named = dict[str, Variable]
_NUMBER = re.compile(r"_(\d+)(?=_|$)")
_DEEPEST = 5  # of the containers in an attribute, which may hold themselves


@dataclasses.dataclass(frozen=True)
class _Member:
    """A layer, metric or variable. `attribute` is the one of its owner's that holds it."""

    value: Any
    name: str
    attribute: str = ""

    @property
    def stem(self) -> str:
        return _NUMBER.sub("", self.name).replace("/", ">")

    @property
    def numbers(self) -> list[int]:
        return [int(number) for number in _NUMBER.findall(self.name)]


def variables_of(model: keras.Model) -> dict[str, Named]:
    """The model's `weights`, `optimizers`, `seeds` and `metrics`, each by path in Keras's order."""
    in_layers = _first_paths(_layer_paths(model))
    weights = set(map(id, model.weights))
    optimizers = list(optimizers_of(model))
    keys = {backend.tensors.key_of(v): in_layers[id(v)] for v in model.variables}
    in_optimizers = _first_paths(
        (f"{path}/{name}", variable)
        for path, optimizer in optimizers
        for name, variable in _optimizer_paths(optimizer, keys)
    )
    return {
        "weights": {in_layers[id(v)]: v for v in model.weights},
        "optimizers": {in_optimizers[id(v)]: v for _, one in optimizers for v in _lasting(one)},
        "seeds": {in_layers[id(v)]: v for v in model.variables if id(v) not in weights},
        "metrics": _metrics_of(model),
    }


class KnownPaths:
    """Spares each save the naming of a model's variables, for as long as those stay the same."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.forget()

    def forget(self) -> None:
        self._seen: list[Variable] = []
        self._groups: dict[str, Named] = {}

    def variables(self) -> dict[str, Named]:
        """As `variables_of`."""
        now = [*self._model.variables, *self._model.metrics_variables]
        now += [v for _, optimizer in optimizers_of(self._model) for v in _lasting(optimizer)]
        if list(map(id, now)) != list(map(id, self._seen)) or not self._groups:
            self._seen, self._groups = now, variables_of(self._model)
        return self._groups


def _lasting(optimizer: Optimizer) -> list[Variable]:
    is_ours = isinstance(optimizer, DistributedOptimizer)
    scratch = set(map(id, counters_of(optimizer)[0].scratch if is_ours else ()))
    return [variable for variable in optimizer.variables if id(variable) not in scratch]


def optimizers_of(owner: object) -> Iterator[tuple[str, Optimizer]]:
    """With their paths: those that are attributes of a model, as a GAN's are, and those within."""
    for attribute, value in sorted(vars(owner).items()):
        is_list = isinstance(value, list | tuple)
        if is_list and value and isinstance(value[0], keras.Variable):
            continue  # slots and weights, which are many
        for place, member in enumerate(value if is_list else [value]):
            if isinstance(member, keras.optimizers.Optimizer):
                path = f"{attribute}[{place}]" if is_list else attribute
                yield path, member
                yield from ((f"{path}/{inner}", one) for inner, one in optimizers_of(member))


def drivers_of(model: keras.Model) -> list[Driver]:
    """The inner workings of the model's `DistributedOptimizer`s."""
    found = optimizers_of(model)
    return [driver_of(one) for _, one in found if isinstance(one, DistributedOptimizer)]


def stateful_layers_of(model: keras.Model) -> dict[str, keras.Layer]:
    """Those that keep state outside of variables, each under the name of its array."""
    members = [_Member(layer, layer.name) for layer in layer_state.stateful_layers(model)]
    return {f"layers/{label}": layer for label, layer in _labelled(members)}


def _first_paths(found: Iterable[tuple[str, Variable]]) -> dict[int, str]:
    """The path of each variable, by its `id`. One that is shared has the first that leads to it."""
    paths: dict[int, str] = {}
    taken: set[str] = set()
    for path, variable in found:
        if id(variable) not in paths:
            while path in taken:  # a name that looks like a label of another
                path += "'"
            paths[id(variable)] = path
            taken.add(path)
    return paths


def _layer_paths(layer: keras.Layer) -> Iterator[tuple[str, Variable]]:
    layers = [inner for inner in inner_layers(layer) if inner.variables]
    within = {id(variable) for inner in layers for variable in inner.variables}
    held = {id(one): one for one in [*layer.variables, *layers] if id(one) not in within}
    members: dict[int, _Member] = {}
    for attribute, value in _held_in(attributes_of(layer)):
        if isinstance(value, keras.random.SeedGenerator):
            value = value.state
        if id(value) in held:
            members.setdefault(id(value), _Member(value, value.name, attribute))
    for key, value in held.items():
        members.setdefault(key, _Member(value, value.name))
    for label, value in _labelled(list(members.values())):
        if isinstance(value, keras.Layer):
            yield from ((f"{label}/{path}", variable) for path, variable in _layer_paths(value))
        else:
            yield label, value


def _held_in(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What lists and dicts hold, each with the keys that lead to it."""
    if depth > _DEEPEST:
        return
    if isinstance(value, Mapping):
        for key in sorted((key for key in value if isinstance(key, str | int)), key=str):
            yield from _held_in(value[key], f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _held_in(member, name, depth + 1)
    else:
        yield name, value


def _labelled(members: Sequence[_Member]) -> list[tuple[str, Any]]:
    """Tells the members of one owner apart, by no more than it takes. Sorted by label.

    That is a name without its numbers, then the attribute, and last the place among those that are
    still alike. The numbers show in which order those were made. Where that is not the order of
    their places, the label has both, so that a change to either is seen.
    """
    stems = collections.Counter(member.stem for member in members)
    alike = collections.defaultdict(list)
    for member in members:
        is_clear = stems[member.stem] == 1 or not member.attribute
        alike[member.stem if is_clear else f"{member.attribute}.{member.stem}"].append(member)
    labelled = []
    for label, group in alike.items():
        made = sorted(range(len(group)), key=[member.numbers for member in group].__getitem__)
        for turn, place in enumerate(made):
            index = f"[{place}]" if place == turn else f"[{place},{turn}]"
            labelled.append((label + index * (len(group) > 1), group[place].value))
    return sorted(labelled, key=lambda item: item[0])


def _optimizer_paths(
    optimizer: Optimizer, paths: Mapping[int, str]
) -> Iterator[tuple[str, Variable]]:
    """A slot is named for its list and for the path, among `paths`, of the variable it serves."""
    trained = [
        paths.get(backend.tensors.key_of(variable), f"[{place}]")
        for place, variable in enumerate(trained_by(optimizer))
    ]
    within = {id(v) for _, inner in optimizers_of(optimizer) for v in inner.variables}
    rest = {id(v): v for v in _lasting(optimizer) if id(v) not in within}
    lists = attributes_of(optimizer)
    if isinstance(optimizer, DistributedOptimizer):
        lists["sums"] = [v for v in rest.values() if re.fullmatch(r"sum_\d+", v.name)]
        lists["masters"] = counters_of(optimizer)[0].masters
    for attribute, slots in sorted(lists.items()):
        if isinstance(slots, list | tuple) and len(slots) == len(trained):
            for path, slot in zip(trained, slots, strict=True):
                if rest.pop(id(slot), None) is not None:
                    yield f"{attribute.lstrip('_')}/{path}", slot
    # Any others that have only their place to go by fit only while the variables keep their order.
    order = f"@{zlib.crc32(' '.join(trained).encode()):08x}"
    for label, variable in _labelled([_Member(v, v.name) for v in rest.values()]):
        yield label + order * label.endswith("]"), variable


def _metrics_of(model: keras.Model) -> Named:
    flat = [one for metric in model.metrics for one in _compiled_in(metric)]
    metrics = {id(metric): _Member(metric, metric.name) for metric in flat}
    paths = _first_paths(
        (f"{label}/{name}", variable)
        for label, metric in _labelled(list(metrics.values()))
        for name, variable in _labelled([_Member(v, v.name) for v in metric.variables])
    )
    return {paths[id(variable)]: variable for variable in model.metrics_variables}


def _compiled_in(metric: keras.Metric) -> list[keras.Metric]:
    return metric.metrics if metric.name == "compile_metrics" else [metric]
