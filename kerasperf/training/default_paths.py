"""Turns the default GPU paths on within Keras's own training step.

Their kernels have only a first derivative, backwards, and cannot be exported. A step or a
`compute_loss` of the user's own may want more, so those keep the plain maths.
"""

from collections.abc import Callable

import keras

from kerasperf.backend.adapter import Adapter, is_stock
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.layers import routes
from kerasperf.runtime import settings


def take_default_paths(model: keras.Model) -> None:
    chosen = settings.current()
    has_defaults = chosen is not None and chosen.gpu_paths_are_auto and chosen.gpu_paths
    if has_defaults and is_stock(model) and is_stock(model, "compute_loss"):
        Adapter.of(model).wrap_step(_on_paths, _on_paths)


def _on_paths(run: Callable[[Batch], Logs], batch: Batch) -> Logs:
    try:
        with routes.with_default_paths():
            return run(batch)
    except (TypeError, NotImplementedError, AssertionError) as error:  # as JAX refuses a derivative
        error.add_note('If a layer takes derivatives itself, pass kp.init(gpu_paths="none").')
        raise
