"""Keeps a model whose training has diverged from passing for a result."""

import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from kerasperf.analysis import record
from kerasperf.backend import promotion
from kerasperf.backend.adapter import replaced
from kerasperf.backend.interface.steps import Batch
from kerasperf.distribute import job
from kerasperf.distribute.agreement import from_first, poll
from kerasperf.distribute.replicas import name_of
from kerasperf.runs import results
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import NonFiniteOutputsError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import location

_GROWTH = 100  # of the loss since the first step, past which training has diverged
_ROWS = 8  # of a batch, on which the trained model is tried
_FIRST_LINES = 100
_ADVICE = "Train again with a lower --learning_rate, a longer warm-up or --clip_norm."


def check_trained(model: Any, config: RunConfig, data: Iterable[Batch], loss: float | None) -> None:
    """Tries a model on its training data, and raises if it has diverged. All workers call it.

    `loss` is the last epoch's mean. One bad step can spoil that, so it alone condemns no model.
    """
    batch = keras.tree.map_structure(lambda part: np.asarray(part[:_ROWS]), next(iter(data)))
    first = from_first(lambda: _first_loss(config))
    limit = math.inf if first is None else _GROWTH * max(abs(first), 1.0)

    def on_any_worker(test: Callable[[], bool]) -> bool:
        with job.alone():
            found = test()
        return any(poll("diverged", found))

    def has_grown() -> bool:
        if loss is None or loss < limit:
            return False
        model.reset_metrics()
        return not model.test_on_batch(*batch, return_dict=True)["loss"] < limit

    def overflows() -> bool:
        return not _is_finite(model.predict_on_batch(batch[0]))

    def overflows_in_training() -> bool:
        inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, batch[0])
        with keras.StatelessScope():  # which keeps the averages and the seeds as they are
            return not _is_finite(model(inputs, training=True))

    if on_any_worker(has_grown):
        start = "" if first is None else f" began at {first:.4g} and"
        raise _diverged(config, f"its loss{start} ended at {loss:.4g}")
    if not on_any_worker(overflows):
        return
    # After a few steps, batch norm's averages may not yet keep the activations in 16 bits' range.
    parts = promotion.narrow_parts(model) if config.on_overflow == "promote" else []
    if parts and not on_any_worker(overflows_in_training):
        promotion.promote(model, parts)
        if not on_any_worker(overflows):
            notice(f"in {config.precision} the model's outputs overflow, so it is kept in float32.")
            return
    raise _diverged(config, "the model's outputs are not finite")


@contextlib.contextmanager
def finite_outputs(model: Any, config: RunConfig) -> Iterator[None]:
    """Within this, a prediction that is not finite raises an error that gives the cure."""

    def checked(predict: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if not _is_finite(outputs := predict(*given, **named)):
            raise NonFiniteOutputsError
        return outputs

    names = ("predict", "predict_on_batch")
    try:
        with replaced(model, **{n: functools.partial(checked, getattr(model, n)) for n in names}):
            yield
    except NonFiniteOutputsError as error:
        is_narrow = promotion.narrow_parts(model)
        wider = f" If it only overflows in {config.precision}, give --precision=float32."
        raise NonFiniteOutputsError(
            "The model's outputs are not finite: its training may have diverged. Use an earlier "
            f"--checkpoint, or train again with a lower --learning_rate.{wider * bool(is_narrow)}"
        ) from error


def require_finite_loss(scores: Mapping[str, Any]) -> None:
    """For use within `finite_outputs`: `evaluate` predicts in a graph, where that cannot look."""
    if not math.isfinite(scores.get("eval_loss") or 0):
        raise NonFiniteOutputsError


def require_finite_weights(model: Any) -> None:
    for weight in model.trainable_weights:
        if not np.isfinite(keras.ops.convert_to_numpy(weight)).all():
            raise NonFiniteOutputsError(
                f"The model's weight `{name_of(weight)}` is not finite: its training has diverged. "
                "Use an earlier --checkpoint, or train again with a lower --learning_rate."
            )


def _is_finite(outputs: Any) -> bool:
    """Minus infinity passes, since it is how a model may rule a class out."""
    arrays = (np.asarray(part) for part in keras.tree.flatten(outputs))
    with np.errstate(invalid="ignore"):
        return all((array < np.inf).all() for array in arrays if array.dtype.kind not in "OSU")


def _first_loss(config: RunConfig) -> float | None:
    """From the log, which also knows it of a run that was resumed."""
    if config.results_dir is None:
        return None
    with (
        contextlib.suppress(OSError, ValueError),
        location(config.results_dir, record.METRICS).open("rb") as file,
    ):
        losses = (json.loads(line).get("loss") for line in itertools.islice(file, _FIRST_LINES))
        return next((loss for loss in losses if loss is not None), None)
    return None


def _diverged(config: RunConfig, sign: str) -> NonFiniteOutputsError:
    kept = ""
    if config.results_dir is not None:
        folder = results.checkpoints_of(location(config.results_dir)).folder
        kept = f" The model is not saved; --checkpoint opens those in {folder}."
    return NonFiniteOutputsError(f"Training has diverged: {sign}. {_ADVICE}{kept}")
