"""Keeps the statistics that a forward pass updates finite, and the same on all workers.

The forward pass writes them before anyone knows that the batch overflows, so skipping the update
is not enough to keep them from becoming NaN. What counts is that a step writes a weight which no
gradient trains, whatever the weight or its layer is called.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence

import keras
from keras import ops

from kerasperf import backend
from kerasperf.backend import derived
from kerasperf.backend.adapter import is_stock
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.interface.tensors import Tensor, Variable
from kerasperf.backend.internals import layers_of
from kerasperf.distribute import job
from kerasperf.optimizers.batch.layers import recurrent_states
from kerasperf.optimizers.batch.part import totals, unflattened
from kerasperf.optimizers.batch.step import running


def possible_statistics(model: keras.Model) -> list[Variable]:
    """The weights that no gradient trains, but for those of Keras's own layers when frozen.

    A recurrent layer's state belongs to one worker's sequences. So may a weight that a model keeps
    for its own `train_step`, such as a queue of examples.
    """
    frozen = [
        layer
        for layer in layers_of(model)
        if not layer.trainable and type(layer).__module__.split(".")[0] in ("keras", "kerasperf")
    ]
    left_out = [weight for layer in frozen for weight in derived.own_weights(layer)]
    left_out += [] if is_stock(model) else derived.own_weights(model)
    keys = set(map(id, [*left_out, *recurrent_states(model)]))
    return [w for w in model.non_trainable_weights if id(w) not in keys and w.dtype != "string"]


def statistics_in_place(model: keras.Model | None) -> list[Variable]:
    """Those that the running step assigns to, as its optimizer can tell."""
    if model is None or not backend.steps.ASSIGNS_IN_PLACE:
        return []
    possible = possible_statistics(model)
    # A step of the user's own may run the model again after the optimizer.
    return backend.tensors.written_among(possible) if is_stock(model) else possible


def settling(model: keras.Model, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
    """Wraps a step that returns its state, so that the earlier values are still at hand."""
    before = [(variable, variable.value) for variable in possible_statistics(model)]
    logs, step = run(batch), running()
    if step is None or step.needs_another_pass:
        return logs
    written = [(variable, old) for variable, old in before if variable.value is not old]
    for kind in _by_type(written):
        variables, earlier = zip(*kind, strict=True)
        _write(variables, _settled(variables, _joined(earlier), "statistics", step.examples)[0])
    return logs


class KeptStatistics:
    """For a step that assigns in place: a copy of the statistics from before it."""

    def __init__(self, model: keras.Model, variables: list[Variable]) -> None:
        self.variables = variables
        self._model = model
        self._kinds: list[tuple[list[Variable], Variable]] = []
        for kind in _by_type([(variable, None) for variable in variables]):
            members = [variable for variable, _ in kind]
            with backend.tensors.untraced():
                shape, dtype = (sum(math.prod(v.shape) for v in members),), _wide(members)
                kept = keras.Variable("zeros", shape, dtype, trainable=False, autocast=False)
            self._kinds.append((members, kept))
        self.remember = backend.tensors.traced(self._remember)

    def settle(self, name: str, examples: Tensor) -> None:
        for variables, kept in self._kinds:
            values, is_good = _settled(variables, backend.tensors.value_of(kept), name, examples)
            kept.assign(values)
            write = functools.partial(_write, variables, values)
            if job.workers() > 1:
                write()
            else:
                backend.tensors.select(is_good, lambda: None, write)

    def guess(self) -> None:
        """In the place of `remember`, where the first forward pass has run and may have spoilt."""
        norms = [
            n for n in layers_of(self._model) if isinstance(n, keras.layers.BatchNormalization)
        ]
        means = {id(getattr(norm, "moving_mean", None)) for norm in norms}

        def guessed(v: Variable) -> Tensor:
            if "float" not in v.dtype:
                return v
            # A variance of 1 is harmless. Elsewhere, minus infinity may be a mask's.
            return (
                ops.where(ops.isfinite(v), v, 0)
                if id(v) in means
                else ops.where(v < math.inf, v, 1)
            )

        for variables, kept in self._kinds:
            kept.assign(_joined(list(map(guessed, variables))))

    def _remember(self) -> None:
        """Makes the present values, which a user may have loaded, those to fall back on."""
        for variables, kept in self._kinds:
            kept.assign(_joined(variables))


def _by_type(pairs: list[tuple[Variable, Tensor]]) -> list[list[tuple[Variable, Tensor]]]:
    """Those that are settled together."""
    kinds = collections.defaultdict(list)
    for variable, value in pairs:
        kinds["float" in variable.dtype, variable.aggregation == "sum"].append((variable, value))
    return [kinds[kind] for kind in sorted(kinds)]


def _settled(
    variables: Sequence[Variable], before: Tensor, name: str, examples: Tensor
) -> tuple[Tensor, Tensor]:
    """The job's values, or `before` if anything has ceased to be finite; and whether the first."""
    values = _joined(variables)
    if job.workers() > 1:
        values = _of_job(values, before, name, examples, adds=variables[0].aggregation == "sum")
    is_good = ops.greater(1 if job.workers() > 1 else examples, 0)  # a filler leaves no mark
    if "float" in variables[0].dtype:
        is_finite = ops.logical_or(ops.isfinite(values), ops.logical_not(ops.isfinite(before)))
        is_good = ops.logical_and(is_good, ops.all(is_finite))
    return ops.where(is_good, values, before), is_good


def _of_job(values: Tensor, before: Tensor, name: str, examples: Tensor, *, adds: bool) -> Tensor:
    """The mean by the workers' examples, or if it `adds`, the sum of their changes."""
    wide, is_float = backend.tensors.WIDEST_FLOAT, "float" in str(values.dtype)
    origin = before if adds or not is_float else ops.zeros_like(before)
    weight = ops.cast(ops.greater(examples, 0) if adds else examples, wide)
    own = ops.where(weight > 0, ops.cast(values - origin, wide) * weight, 0)
    total, weights = totals([own, weight], name, is_awaited=False)
    change = total if adds else ops.divide_no_nan(total, weights)
    settled = origin + ops.cast(change if is_float else ops.round(change), before.dtype)
    return ops.where(weights > 0, settled, before)


def _wide(values: Sequence[Tensor]) -> str:
    types = [keras.backend.standardize_dtype(value.dtype) for value in values]
    return keras.backend.result_type("float32" if "float" in types[0] else "int64", *types)


def _joined(values: Sequence[Tensor]) -> Tensor:
    dtype = _wide(values)
    return ops.concatenate([ops.reshape(ops.cast(value, dtype), [-1]) for value in values])


def _write(variables: Sequence[Variable], values: Tensor) -> None:
    pieces = unflattened(values, [variable.shape for variable in variables])
    for variable, piece in zip(variables, pieces, strict=True):
        variable.assign(ops.cast(piece, variable.dtype))
