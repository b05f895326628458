"""Watches what a step asks of its metrics.

Most of Keras's metrics are sums over examples, so the workers can add up what each has added. Of
any other metric nothing is known. Its calls are recorded, and made later on the whole batch.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.metrics import Metric

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.reductions import Reduction
from kerasperf.backend.interface.steps import Logs
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.distribute import job
from kerasperf.optimizers.batch.step import Step, is_probing
from kerasperf.runtime.errors import InputError

Source = tuple[Metric, str | None]  # of a logged value: a metric, and the key in its result


def metrics_of(model: keras.Model) -> list[Metric]:
    """Each once, with those that were given to `compile` in the place of their container."""
    container: Any = internals.compiled_metrics(model)
    found = [m for one in model.metrics for m in (one.metrics if one is container else [one])]
    return list({id(metric): metric for metric in found}.values())


def adds_up(metric: Metric) -> bool:
    """Whether its state for a batch is the sum of its states for the batch's parts."""
    is_keras_own = type(metric).update_state.__module__.startswith("keras.")
    return getattr(metric, "adds_up", is_keras_own)


@dataclasses.dataclass
class Call:
    """One of `update_state`, with None in the place of each of its tensors.

    Attributes:
        places: Those of its tensors among the flattened arguments.
        masked: For each tensor, whether its mask follows it.
        spans_window: Whether one call is to be made for all the micro-batches of an update.
    """

    metric: Metric
    arguments: Any
    places: list[int]
    masked: list[bool]
    spans_window: bool = False


class Watch:
    """Stands between one trace of a step and the model's metrics.

    Attributes:
        before: Each variable of a metric, its value before the step, and whether it adds up. A
            trace is used again, so one that this step has made may then be anything but 0.
        calls, tensors: The calls that were put off, and the tensors and masks of each.
        means: Each `Mean` that was given one number for the batch; that number; and what it is a
            mean over, or None for a sum.
    """

    def __init__(self, step: Step, *, accumulates: bool) -> None:
        self._step, self._accumulates = step, accumulates
        self._watched: set[int] = set()
        self._stack = contextlib.ExitStack()
        self._is_within = False
        self._results: dict[int, tuple[Tensor, Source]] = {}
        self.before: dict[int, tuple[Variable, Tensor, bool]] = {}
        self.calls: list[Call] = []
        self.tensors: list[list[Tensor]] = []
        self.means: list[tuple[Metric, Tensor, Tensor | None]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        model = self._step.model

        def built(build: Callable[..., None], *arguments: Any) -> None:
            build(*arguments)
            self._watch_all()

        with self._stack:
            for container in internals.metric_containers(model):
                build = functools.partial(built, container.build)
                self._stack.enter_context(replaced(container, build=build))
            self._watch_all()
            yield

    def sources_of(self, logs: Logs) -> dict[str, Source]:
        """The entries of flat `logs` that are results of metrics."""
        sources = {}
        for key, value in logs.items():
            for result, (metric, inner) in self._results.values():
                is_hidden = not backend.tensors.belongs_to(result, self._step.examples)
                if result is value or (is_hidden and key == (inner or metric.name)):
                    sources[key] = metric, inner
        return sources

    def _watch_all(self) -> None:
        for metric in metrics_of(self._step.model):
            if id(metric) not in self._watched:
                self._watched.add(id(metric))
                update = functools.partial(self._update, metric, metric.update_state)
                result = functools.partial(self._result, metric, metric.result)
                add = functools.partial(self._add_variable, metric, metric.add_variable)
                methods = {"update_state": update, "result": result, "add_variable": add}
                self._stack.enter_context(replaced(metric, **methods))
                for variable in metric.variables:
                    self._note(metric, variable)

    def _add_variable(
        self, metric: Metric, add: Callable[..., Variable], *given: Any, **named: Any
    ) -> Variable:
        self._note(metric, variable := add(*given, **named))
        return variable

    def _note(self, metric: Metric, variable: Variable) -> None:
        noted = variable, backend.tensors.value_of(variable), adds_up(metric)
        self.before.setdefault(id(variable), noted)

    @contextlib.contextmanager
    def _within(self) -> Iterator[None]:
        assert self._step.terms is not None
        self._is_within = True
        try:
            with self._step.terms.paused():
                yield
        finally:
            self._is_within = False

    def _result(self, metric: Metric, result: Callable[[], Any]) -> Any:
        if self._is_within:
            return result()
        with self._within():
            value = result() if adds_up(metric) else _result_so_far(result)
        parts = value if isinstance(value, dict) else {None: value}
        parts = {key: as_tensor(part) for key, part in parts.items()}
        self._results.update({id(part): (part, (metric, key)) for key, part in parts.items()})
        return parts if isinstance(value, dict) else parts[None]

    def _update(
        self, metric: Metric, update: Callable[..., Any], *given: Any, **named: Any
    ) -> None:
        if is_probing():
            return
        if self._is_within:
            update(*given, **named)
        elif not (backend.steps.is_rehearsing() or self._step.needs_another_pass):
            with self._within():
                self._choose(metric, update, given, named)

    def _choose(
        self, metric: Metric, update: Callable[..., Any], given: Any, named: dict[str, Any]
    ) -> None:
        stock, step = type(metric).update_state, self._step
        if any(metric is one.tracker for one in internals.compiled_losses(step.model)):
            return update(given[0], step.examples)  # Keras may not know the batch's size
        if not adds_up(metric) and job.workers() == 1:
            return update(*given, **named)
        if not adds_up(metric):
            return self._put_off(metric, (given, named))
        values = inspect.signature(update).bind(*given, **named).arguments
        weight = values.get("sample_weight")
        if stock is keras.metrics.Mean.update_state and weight is None and job.workers() > 1:
            value = ops.convert_to_tensor(values["values"])
            if not len(value.shape) and backend.tensors.belongs_to(value, step.examples):
                amount = amount_of(metric.name, step)
                return self.means.append((metric, backend.tensors.detached(value), amount))
        if stock is keras.metrics.MeanMetricWrapper.update_state:
            function = internals.function_of(metric)
            y, predicted = values["y_true"], values["y_pred"]
            if not _is_keras_function(function) and not len(
                ops.shape(value := function(y, predicted))
            ):
                if self._accumulates:
                    return self._put_off(metric, (given, named), spans_window=True)
                kind, amount = backend.tensors.reduction_of(function, y, predicted, trains=False)
                is_plain = weight is None and internals.mask_of(predicted) is None
                if kind is Reduction.OTHER or not is_plain:
                    return self._put_off(metric, (given, named))
                amount = step.examples if kind is Reduction.MEAN else amount
                return self.means.append((metric, value, amount))
        return update(*given, **named)

    def _put_off(self, metric: Metric, arguments: Any, *, spans_window: bool = False) -> None:
        leaves = keras.tree.flatten(arguments)
        places = [place for place, leaf in enumerate(leaves) if _is_array(leaf)]
        masks = [internals.mask_of(leaves[place]) for place in places]
        tensors = [
            backend.tensors.detached(tensor)
            for place, mask in zip(places, masks, strict=True)
            for tensor in (leaves[place], mask)
            if tensor is not None
        ]
        if not all(backend.tensors.belongs_to(t, self._step.examples) for t in tensors):
            raise InputError(
                f"The metric `{metric.name}` is updated within a condition, a loop or a compiled "
                "function of the step, where it cannot be given the batches of all workers. Update "
                "it in the step itself. If its variables are plain sums, give it `adds_up = True`."
            )
        rest = [None if place in places else leaf for place, leaf in enumerate(leaves)]
        layout = keras.tree.pack_sequence_as(arguments, rest)
        masked = [mask is not None for mask in masks]
        self.calls.append(Call(metric, layout, places, masked, spans_window))
        self.tensors.append(tensors)


def amount_of(name: str, step: Step) -> Tensor | None:
    """What a number that a step logs under that name is a mean over. None for a sum."""
    own = step.terms.of_step if step.terms is not None and "loss" in name else None
    return step.examples if own is None else own.amount


def _is_array(value: Any) -> bool:
    return ops.is_tensor(value) or isinstance(value, np.ndarray)


def _is_keras_function(function: Any) -> bool:
    """Those give a number for each example, unlike a loss object."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.isfunction(function) and function.__module__.startswith("keras.")


def as_tensor(result: Any) -> Tensor:
    """A metric may give its variable, which later steps would change in the logs."""
    is_variable = hasattr(result, "assign")
    return backend.tensors.value_of(result) if is_variable else ops.convert_to_tensor(result)


def _result_so_far(result: Callable[[], Any]) -> Any:
    try:
        return result()
    except Exception:  # it has not had a batch yet. A true fault shows again after the step
        return 0.0
