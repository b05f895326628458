"""Makes the losses that layers add, such as activity regularizers, float32 in a 16-bit model.

Keras leaves them in the layer's type. It then cannot add them to the model's loss, which is in
float32, and a regularizer's sum over a batch soon passes float16's largest number.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kerasperf.backend.adapter import Adapter, replaced
from kerasperf.backend.interface.steps import Batch, Logs
from kerasperf.backend.internals import ADDS_UP_LOSS, layers_of
from kerasperf.runtime.precision import NARROW


def widen_added_losses(model: keras.Model) -> None:
    """Does so within the steps of `fit` and `evaluate`."""
    computes = {layer.compute_dtype for layer in layers_of(model)}
    if computes & set(NARROW) or not model.built:
        Adapter.of(model).wrap_step(_widened, functools.partial(_widened, model), "train")
        Adapter.of(model).wrap_step(_widened, functools.partial(_widened, model), "test")


def _widened(model: keras.Model, run: Callable[[Batch], Logs], batch: Batch) -> Logs:
    with adding_wide_losses(model):
        return run(batch)


@contextlib.contextmanager
def adding_wide_losses(model: keras.Model) -> Iterator[None]:
    """Does so for a while."""
    with contextlib.ExitStack() as stack:
        # This one is for the layers that do not exist until the step builds the model.
        stack.enter_context(_taking_wide(model, ADDS_UP_LOSS))
        for layer in layers_of(model):
            stack.enter_context(_taking_wide(layer, "add_loss"))
            if layer.activity_regularizer is not None:
                stack.enter_context(_taking_wide(layer, "activity_regularizer"))
        yield
    for layer in layers_of(model):  # a layer that was built meanwhile may have passed its own on
        if isinstance(regularizer := layer.activity_regularizer, _Widening):
            layer.activity_regularizer = regularizer.function


def _taking_wide(layer: keras.Layer, name: str) -> contextlib.AbstractContextManager[None]:
    return replaced(layer, **{name: _Widening(getattr(layer, name))})


@dataclasses.dataclass(frozen=True)
class _Widening:
    function: Callable[..., Any]

    def __call__(self, loss: Any) -> Any:
        return self.function(keras.tree.map_structure(_wide, loss))


def _wide(value: Any) -> Any:
    is_narrow = ops.is_tensor(value) and keras.backend.standardize_dtype(value.dtype) in NARROW
    return ops.cast(value, "float32") if is_narrow else value
