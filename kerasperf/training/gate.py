"""Meets the models that were never handed to `kp.compile`, as they begin to train."""

import functools
import secrets
import sys
from collections.abc import Callable
from typing import Any

import keras

from kerasperf.backend.adapter import Adapter, wrap_class
from kerasperf.distribute import job
from kerasperf.distribute.sharding.fingerprints import gather
from kerasperf.optimizers.distributed import DistributedOptimizer
from kerasperf.optimizers.held import optimizers_of
from kerasperf.training.adapting import adapt, is_adapted
from kerasperf.training.job_adapt.adapt import adapt_on_all_data
from kerasperf.training.job_predict.predict import predict_all_rows
from kerasperf.training.plain_fit import train_plain

_TRAINING = ("fit", "train_on_batch")


@functools.cache
def install() -> None:
    """Is called by `kp.init`, once the job is joined."""
    watch_models()
    if job.has_peers():
        seed = gather(secrets.randbits(31))[0]
        if sys.modules.get("tensorflow"):  # Keras loads it wherever it is installed
            from kerasperf.distribute.sharding.tf_data.fixed_orders import seed_fixed_shuffles

            seed_fixed_shuffles(seed)


@functools.cache
def watch_models() -> None:
    """From now on a `DistributedOptimizer` in any `compile` does all that `kp.compile` does."""
    for method in (*_TRAINING, "evaluate"):
        wrap_class(keras.Model, method, functools.partial(_entered, method))
    if job.has_peers():
        adapt_on_all_data()
        predict_all_rows()


def _entered(
    method: str, run: Callable[..., Any], model: keras.Model, *given: Any, **named: Any
) -> Any:
    if any(isinstance(one, DistributedOptimizer) for one in optimizers_of(model)):
        if not is_adapted(model):
            adapt(model)
            return Adapter.of(model).call(method, run, *given, **named)
    elif method in _TRAINING and model.compiled and job.has_peers() and job.workers() > 1:
        return train_plain(run, model, *given, **named)
    return run(model, *given, **named)
