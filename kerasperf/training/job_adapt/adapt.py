"""Makes `adapt` on a worker's part of the data end as it would on all of it."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasperf.backend.adapter import replaced, wrap_class
from kerasperf.backend.internals import layers_of
from kerasperf.distribute import job, sharding
from kerasperf.distribute.cluster.meeting import Need, all_come
from kerasperf.distribute.gathering import as_array
from kerasperf.distribute.sharding import lineage
from kerasperf.distribute.sharding.lineage import Unit
from kerasperf.training.job_adapt import merging, states

_KINDS = (*states.KINDS, layers.TextVectorization, keras.utils.FeatureSpace)
_KERAS_BATCH = 128  # what Normalization makes of a dataset of single rows
_is_adapting = contextvars.ContextVar("is_adapting", default=False)  # one `adapt` calls others


def adapt_on_all_data() -> None:
    """Wraps `adapt` on Keras's layers, for this process."""
    for kind in _KINDS:
        wrap_class(kind, "adapt", _adapt)


def _adapt(stock: Callable[..., None], layer: Any, *given: Any, **named: Any) -> None:
    if job.size() == 1 or job.is_exact() or _is_adapting.get():  # each then has all the data
        return stock(layer, *given, **named)
    _, (_, data), *rest = inspect.signature(stock).bind(layer, *given, **named).arguments.items()
    parts = [part for part in layers_of(layer) if isinstance(part, states.KINDS)]
    call = [f"{type(layer).__name__}.adapt", *map(states.kind_of, parts)]
    if deal := lineage.deal_of(data):
        together = all_come(call, Need.DATA)
    else:  # any data may be a part, so only its line tells this call from one on a single rank
        together = all_come([*call, _calling_line()], Need.MAYBE)
    token = _is_adapting.set(True)
    try:
        if together:
            data = lineage.without_repeats(data, deal) if deal else data
            with _merging(parts, _unit_for(layer, data, deal.unit) if deal else None):
                _adapt_part(layer, functools.partial(stock, layer), data, dict(rest))
        else:
            stock(layer, *given, **named)
    finally:
        _is_adapting.reset(token)
    states.note_adapted(parts, alone=not together)


def _calling_line() -> str:
    """Without its file, which may lie elsewhere on another host."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith(("kerasperf.", "tensorflow.")):
            return f"{frame.f_code.co_name}:{line}"
    return ""


@contextlib.contextmanager
def _merging(parts: list[Any], unit: Unit | None) -> Iterator[None]:
    """Within this, these layers end on what all workers have given them."""
    with contextlib.ExitStack() as stack:
        for part in parts:
            if isinstance(part, layers.Normalization):
                methods = {"adapt": functools.partial(_adapt_normalization, part)}
            elif isinstance(part, layers.Discretization):
                methods = merging.Quantiles(part, by_rows=unit is Unit.ROW).methods()
            else:
                methods = merging.TokenCounts(part, is_shard=unit is not None).methods()
            stack.enter_context(replaced(part, **methods))
        yield


def _unit_for(layer: Any, data: Any, unit: Unit) -> Unit:
    """A FeatureSpace batches a dataset of single rows itself."""
    if isinstance(layer, keras.utils.FeatureSpace) and sharding.is_dataset(data):
        specs = keras.tree.flatten(data.element_spec)
        return Unit.ROW if any(spec.shape.rank == 0 for spec in specs) else unit
    return unit


def _adapt_part(layer: Any, stock: Callable[..., None], data: Any, options: dict[str, Any]) -> None:
    if isinstance(layer, layers.Normalization):
        _adapt_normalization(layer, data)
    elif isinstance(layer, keras.utils.FeatureSpace):
        _adapt_features(layer, stock, data, options)
    else:
        _adapt_by_updates(layer, stock, data, options)


def _adapt_normalization(layer: Any, data: Any) -> None:
    if sharding.is_dataset(data):
        spec = data.element_spec[0] if isinstance(data.element_spec, tuple) else data.element_spec
        data = data.batch(_KERAS_BATCH) if spec.shape.rank == 1 else data
    moments = merging.Moments(layer)
    for batch in _batches(data, tuple | list):
        batch = as_array(batch)
        batch = batch.astype("float32") if batch.dtype == np.float16 else batch
        layers.Normalization.adapt(layer, batch)
        moments.add(batch.shape)
    moments.finish()


def _adapt_by_updates(
    layer: Any, stock: Callable[..., None], data: Any, options: dict[str, Any]
) -> None:
    """As Keras does, which fails on a worker that has no rows."""
    is_binned = isinstance(layer, layers.Discretization)
    is_whole = _is_array(data) or (isinstance(data, list | tuple) and not is_binned)
    if (is_whole and _has_rows(data)) or (is_binned and layer.num_bins is None):
        return stock(data, **options)
    layer.reset_state()
    for batch in _batches(data, tuple | list if is_binned else tuple, options.get("steps")):
        layer.update_state(batch)
    layer.finalize_state()


def _adapt_features(
    space: Any, stock: Callable[..., None], data: Any, options: dict[str, Any]
) -> None:
    try:
        stock(data, **{**options, "verbose": options.get("verbose", 1) if job.rank() == 0 else 0})
    except StopIteration:  # Keras found no first row, so it gets one that no layer counts
        with contextlib.ExitStack() as stack:
            for part in space.preprocessors.values():
                if hasattr(part, "update_state"):
                    stack.enter_context(replaced(part, update_state=lambda _: None))
                elif isinstance(part, layers.Normalization):
                    finish = merging.Moments(part).finish
                    stack.enter_context(replaced(part, adapt=lambda _, finish=finish: finish()))
            stock({name: [0.0] for name in space.features}, verbose=0)


def _batches(data: Any, labelled: Any, steps: int | None = None) -> Iterator[Any]:
    """Those that have rows. One of the type `labelled` has its inputs first."""
    is_one = _is_array(data) or not hasattr(data, "__iter__")
    for batch in [data] if is_one else itertools.islice(data, steps):
        inputs = batch[0] if isinstance(batch, labelled) else batch
        if _has_rows(inputs):
            yield inputs


def _is_array(data: Any) -> bool:
    # TensorFlow's tensors count on JAX too.
    is_tensorflows = type(data).__module__.startswith("tensorflow") and hasattr(data, "shape")
    return isinstance(data, np.ndarray) or keras.ops.is_tensor(data) or is_tensorflows


def _has_rows(batch: Any) -> bool:
    if isinstance(batch, list | tuple):
        return len(batch) > 0
    return list(getattr(batch, "shape", ()))[:1] != [0]
