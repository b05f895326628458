"""All that a model gets beside its optimizer, however it was compiled."""

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.distribute import job
from kerasperf.optimizers.binding import bind_optimizers
from kerasperf.runtime.memory import Budget
from kerasperf.training.added_losses import widen_added_losses
from kerasperf.training.default_paths import take_default_paths
from kerasperf.training.feeding.feeder import Feeder
from kerasperf.training.job_adapt.states import share_states_in_fit
from kerasperf.training.job_fit import JobFit
from kerasperf.training.logs.hook import log_whole_batches
from kerasperf.training.logs.loss_weight import weigh_reported_loss
from kerasperf.training.memory.planner import plan_memory
from kerasperf.training.overflow import watch_overflow
from kerasperf.training.plain_fit import models_of_job
from kerasperf.training.virtual.resuming import keep_workers_on_resume
from kerasperf.training.virtual.turns import take_turns


def adapt(model: keras.Model, budget: Budget = "auto", on_overflow: str = "promote") -> None:
    """Adds it all to a compiled model. The next `compile` takes it off.

    Within `kp.alone()` a job's model works as one worker's, so each part asks for the job's size
    when it runs.
    """
    backend.setup.hide_fallback_line(keras.config.dtype_policy().compute_dtype)
    weigh_reported_loss(model)
    widen_added_losses(model)
    take_default_paths(model)
    take_turns(model)  # each hook lies around those before it
    log_whole_batches(model)
    plan_memory(model, budget)
    bind_optimizers(model)
    watch_overflow(model, on_overflow)
    backend.inputs.stage_batches(model)
    JobFit(model).install()  # on one process too, which may resume the run of several
    if job.size() > 1 or job.has_peers():
        models_of_job.add(model)
        share_states_in_fit(model)
    Feeder(model).install()
    keep_workers_on_resume(model)


def is_adapted(model: keras.Model) -> bool:
    return Adapter.of(model).wraps("reset_metrics", log_whole_batches)
