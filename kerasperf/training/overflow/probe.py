"""Runs one training step op by op, looks at what each layer takes and gives, and leaves no mark."""

import collections
import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import internals
from kerasperf.backend.adapter import is_stock, replaced
from kerasperf.backend.derived import own_weights
from kerasperf.backend.interface.steps import Batch
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.promotion import is_container, is_one_piece, parts_of
from kerasperf.distribute import job
from kerasperf.optimizers.held import optimizers_of
from kerasperf.training.added_losses import adding_wide_losses
from kerasperf.training.logs.metrics import metrics_of
from kerasperf.training.logs.spoiled import losses_in
from kerasperf.training.overflow.values import Point, Sighting, is_real, values_of

_RESULTS = (Point.LOSS, Point.WEIGHT_GRADIENT)


@dataclasses.dataclass
class Probe:
    """What one step has shown.

    Attributes:
        sightings: In the order in which they were computed. Gradients are unscaled.
        scale: What the loss was multiplied by. A step of the user's own may not ask for that.
        is_scaled: Whether it has.
        error: What the step has raised, as TensorFlow does where two precisions meet.
    """

    sightings: list[Sighting] = dataclasses.field(default_factory=list)
    scale: float = 1.0
    is_scaled: bool = False
    error: Exception | None = None

    @property
    def is_finite(self) -> bool:
        """Whether an optimizer would take the step."""
        results = [one.values for one in self.sightings if one.point in _RESULTS]
        return self.error is None and not any(values.not_finite for values in results)

    def norm_at(self, point: Point) -> float:
        return math.hypot(*(one.values.norm for one in self.sightings if one.point is point))


def probe(
    model: keras.Model, batch: Batch, scale: float, *, backward: bool = True, draw: int = 0
) -> Probe:
    """Runs the model's own `train_step`, or Keras's.

    Args:
        backward: Whether to look at the gradients between the layers too.
        draw: Each number but 0 gives other random draws than the next step would make.
    """
    recorder = _Recorder(model, scale, backward)
    with leaving_no_mark(model), adding_wide_losses(model), recorder.watching():
        for seed in [*seeds_of(model), *internals.used_global_seed()] if draw else ():
            seed.assign(seed.numpy() + draw)
        try:
            recorder.run(batch)
        except Exception as error:  # the user's code runs here, on types that it may not take
            recorder.probe.error = error.with_traceback(None)
    return recorder.probe


def predicts(model: keras.Model, batch: Batch) -> bool:
    """Whether the model can be called outside training. That builds it, if it is not built."""
    with leaving_no_mark(model):
        try:
            model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        except Exception:
            return False
    return True


def seeds_of(model: keras.Model) -> list[Variable]:
    """The states of its layers' random generators."""
    weights = set(map(id, model.weights))
    return [one for one in model.non_trainable_variables if id(one) not in weights]


def _untracked(model: keras.Model) -> Iterator[Any]:
    """Keras does not list a `tf.Variable` that a layer holds, such as a counter of steps."""
    for layer in internals.layers_of(model):
        for value in vars(layer).values():
            members = value.values() if isinstance(value, dict) else value
            for one in members if isinstance(value, dict | list | tuple) else [value]:
                if hasattr(type(one), "read_value") and not isinstance(one, keras.Variable):
                    yield one


@contextlib.contextmanager
def leaving_no_mark(model: keras.Model) -> Iterator[None]:
    """Puts back all variables, and keeps the other workers out of it."""
    has_own_step = not is_stock(model)
    variables = [
        *(model.variables if has_own_step else model.non_trainable_variables),
        *model.metrics_variables,
        *internals.used_global_seed(),
    ]
    before = [(variable, backend.tensors.value_of(variable)) for variable in variables]
    before += [(variable, variable.read_value()) for variable in _untracked(model)]
    known = set(map(id, metrics_of(model)))
    try:
        with job.alone(), backend.steps.eagerly(), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, of the very overflow
            yield
    finally:
        internals.forget_losses(model)
        for metric in metrics_of(model):
            if id(metric) not in known:
                metric.reset_state()
        for variable, value in before:
            variable.assign(value)


class _Recorder:
    def __init__(self, model: keras.Model, scale: float, backward: bool) -> None:
        self._model, self._scale, self._backward = model, scale, backward
        self._parts = parts_of(model)
        self._keys = set(map(id, self._parts))
        self._calling: list[Any] = []
        self._counts: collections.Counter[tuple[Point, int]] = collections.Counter()
        self._logged: list[Tensor] = []
        self._gradients: list[tuple[Tensor, Variable]] = []
        self.probe = Probe()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        graphs = [part for part in self._parts if is_container(part)]
        operations = [one for graph in graphs for one in getattr(graph, "operations", ())]
        plain = {id(one): one for one in operations if not isinstance(one, keras.Layer)}
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.before_casts(self._given))
            for one in [*self._parts, *plain.values()]:
                call = functools.wraps(one.call)(functools.partial(self._call, one, one.call))
                stack.enter_context(replaced(one, call=call))
            for part in self._parts:
                add = functools.partial(self._add_loss, part, part.add_loss)
                stack.enter_context(replaced(part, add_loss=add))
            yield

    def run(self, batch: Batch) -> None:
        model = self._model
        has_own_step = model.compiled and not is_stock(model)
        with contextlib.ExitStack() as stack:
            for metric in metrics_of(model):
                update = self._log if "loss" in metric.name else _ignore
                stack.enter_context(replaced(metric, update_state=update, result=lambda: 0.0))
            if has_own_step:
                for optimizer in optimizers_of(model):
                    stack.enter_context(self._standing_in_for(optimizer))
                self._logged += losses_in(backend.steps.step_eagerly(model, batch))
            else:
                if not _has_loss(model, batch):
                    stack.enter_context(replaced(model, compute_loss=self._mean_output))
                gradients = backend.steps.gradients_eagerly(model, batch, self._scale_loss)
                self._apply(gradients, model.trainable_variables)
        if not self.probe.is_scaled:
            self._place_logged_loss()
        self._note_gradients()

    def _standing_in_for(self, optimizer: Any) -> contextlib.AbstractContextManager[None]:
        def stateless_apply(own: Any, gradients: Any, trained: Any) -> tuple[Any, Any]:
            variables = self._model.trainable_variables
            self._apply(gradients, variables if len(variables) == len(gradients) else None)
            return trained, own

        methods = {"apply": self._apply, "scale_loss": self._scale_loss}
        return replaced(optimizer, stateless_apply=stateless_apply, **methods)

    def _scale_loss(self, loss: Tensor) -> Tensor:
        self._note(Point.LOSS, self._model, None, loss)
        self.probe.scale, self.probe.is_scaled = self._scale, True
        return ops.cast(loss, "float32") * self._scale

    def _apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        variables = [None] * len(grads) if trainable_variables is None else trainable_variables
        self._gradients += zip(grads, variables, strict=True)

    def _log(self, values: Tensor = None, *_: object, **__: object) -> None:
        self._logged.append(values)

    def _mean_output(self, x: Any, y: Any, predicted: Any, *_: object, **__: object) -> Tensor:
        """Stands in for a loss, so that there is a backward pass."""
        terms = [*filter(is_real, keras.tree.flatten(predicted)), *self._model.losses]
        return sum((ops.mean(ops.cast(term, "float32")) for term in terms), ops.zeros(()))

    def _given(self, layer: keras.Layer, arguments: Any) -> None:
        if id(layer) in self._keys:
            self._note(Point.GIVEN, layer, self._within(), arguments)

    def _call(self, at: Any, call: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        within = self._within()
        self._note(Point.INPUT, at, within, (given, named))
        given, named = self._tapped(Point.INPUT_GRADIENT, at, within, (given, named))
        self._calling.append(at)
        try:
            outputs = call(*given, **named)
        finally:
            self._calling.pop()
        self._note(Point.OUTPUT, at, within, outputs)
        return self._tapped(Point.OUTPUT_GRADIENT, at, within, outputs)

    def _add_loss(self, layer: keras.Layer, add: Callable[[Any], None], loss: Any) -> None:
        self._note(Point.ADDED_LOSS, layer, None, loss)
        add(loss)

    def _within(self) -> keras.Layer | None:
        return self._calling[-1] if self._calling else None

    def _tapped(self, point: Point, at: Any, within: keras.Layer | None, tensors: Any) -> Any:
        def tap(tensor: Any) -> Any:
            if not is_real(tensor) or internals.carries_logits(tensor):
                return tensor
            see = functools.partial(self._note, point, at, within)
            mask, same = internals.mask_of(tensor), backend.steps.tapped(tensor, see)
            if mask is not None:
                internals.set_mask(same, mask)
            return same

        if not self._backward or is_container(at):
            return tensors
        return keras.tree.map_structure(tap, tensors)

    def _note(self, point: Point, at: Any, within: keras.Layer | None, tensors: Any) -> None:
        self._counts[point, id(at)] += 1
        if values := values_of(tensors, self.probe.scale if point.is_backward else 1.0):
            key = point, id(at), self._counts[point, id(at)]
            self.probe.sightings.append(Sighting(key, point, at, within, values))

    def _place_logged_loss(self) -> None:
        """A step that scales nothing shows its loss only after the backward pass."""
        seen = self.probe.sightings
        backward = [one for one in seen if one.point.is_backward]
        seen[:] = [one for one in seen if not one.point.is_backward]
        self._note(Point.LOSS, self._model, None, self._logged)
        seen += backward

    def _note_gradients(self) -> None:
        owners = {
            backend.tensors.key_of(weight): part
            for part in self._parts
            for weight in (part.weights if is_one_piece(part) else own_weights(part))
        }
        for gradient, variable in reversed(self._gradients):
            owner = owners.get(backend.tensors.key_of(variable), self._model)
            self._note(Point.WEIGHT_GRADIENT, owner, None, gradient)


def _has_loss(model: keras.Model, batch: Batch) -> bool:
    has_labels = keras.utils.unpack_x_y_sample_weight(batch)[1] is not None
    is_given = model.compiled and model.loss is not None and has_labels
    return is_given or not is_stock(model, "compute_loss")


def _ignore(*_: object, **__: object) -> None:
    pass
