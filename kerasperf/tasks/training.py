"""`train` and `benchmark`: from a config, through `model.fit`, to a run record."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from kerasperf.analysis import record
from kerasperf.analysis.speed import without_nan
from kerasperf.callbacks.throughput import Throughput, share_among_workers
from kerasperf.distribute import job
from kerasperf.runtime.devices import current_device
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.tasks import results
from kerasperf.tasks import task as tasks
from kerasperf.tasks.config import PATHS, RunConfig
from kerasperf.tasks.optimization import create_optimizer, optimizer_class
from kerasperf.tasks.progress import Progress
from kerasperf.training.compilation import compile

Summary = dict[str, Any]


def train(config: RunConfig, callbacks: Sequence[Any] = ()) -> Summary:
    """Trains on the user's data, saves the model, and evaluates it if there is data for that."""
    task = tasks.create(config)
    if not task.has_real_data:
        raise InputError(
            f"Training {config.model} needs data: give {task.data_flags}. To time it on synthetic "
            "data, use `kerasperf benchmark`."
        )
    model, summary = _fit(task, callbacks, in_epochs=True)
    folder = _folder_of(config)
    if folder:  # before the evaluation, so that a fault in its data cannot lose the training
        task.save(folder)
        model.save(folder / record.MODEL)
        record.write_json(folder / record.SUMMARY, summary)
    if task.has_evaluation_data:
        with explained_errors(task):
            summary["metrics"].update(without_nan(task.evaluate(model)))
    if folder:
        record.write_json(folder / record.SUMMARY, summary)
    return summary


def benchmark(config: RunConfig, callbacks: Sequence[Any] = ()) -> Summary:
    """Times training steps, or forward passes, and saves no model."""
    task = tasks.create(config)
    if not task.has_real_data:
        notice(f"timing synthetic data. To time real data, give {task.data_flags}.")
    _, summary = _fit(task, callbacks, in_epochs=False)
    if folder := _folder_of(config):
        record.write_json(folder / record.SUMMARY, summary)
    return summary


def compile_model(task: tasks.Task, model: Any, optimizer: Any) -> None:
    """Compiles `model` with the task's loss and the run's settings."""
    config = task.config
    compile(
        model,
        optimizer,
        task.loss(),
        task.metrics() or None,
        jit_compile="auto" if config.xla is None else config.xla,
        steps_per_execution=config.steps_per_execution,
        loss_scale=config.loss_scale,
        sparse=config.sparse,
        compression=config.compression,
        accumulation_steps=config.accumulation_steps,
    )


@contextlib.contextmanager
def explained_errors(task: tasks.Task) -> Iterator[None]:
    """Turns TensorFlow's errors into plain ones, where their cause is known."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise MemoryError from error
    except tf.errors.OpError:
        task.explain_data_error()
        raise


def _folder_of(config: RunConfig) -> Path | None:
    """The folder that this worker writes to, if any."""
    return None if config.results_dir is None or job.rank() > 0 else Path(config.results_dir)


def _fit(task: tasks.Task, extra: Sequence[Any], *, in_epochs: bool) -> tuple[Any, Summary]:
    config = task.config
    optimizer_class(config.optimizer)  # a mistyped name fails before the data is read
    # Hosts may mount the same files in different places.
    job.require_same("settings", {k: v for k, v in vars(config).items() if k not in PATHS})
    keras.utils.set_random_seed(config.seed)
    data = task.training_data()
    steps, per_epoch = _plan_steps(config, data.steps_per_epoch)
    model = task.create_model()
    if folder := _folder_of(config):
        results.claim(folder)
    throughput = Throughput(
        folder,
        tensorboard=config.tensorboard and folder is not None,
        warmup_steps=config.warmup_steps,
        count_objects=data.count_objects,
        batch_size=config.batch_size if config.forward_only else None,
    )
    callbacks = [throughput, *extra, _StopAfter(steps)]
    if in_epochs and config.eval_every and task.has_evaluation_data:
        callbacks.insert(0, _Evaluate(task))
    if config.forward_only:
        model = _ForwardOnly(model, config)
        share_among_workers(callbacks)
    else:
        compile_model(task, model, create_optimizer(config, steps, per_epoch))

    per_epoch = per_epoch if in_epochs else steps
    with Progress(steps) as progress, explained_errors(task):
        history = model.fit(
            data.dataset,
            epochs=math.ceil(steps / per_epoch),
            steps_per_epoch=per_epoch,
            callbacks=[*callbacks, progress],
            shuffle=False,
            verbose=0,
        )
    if throughput.summary["skipped_steps"] * config.accumulation_steps >= steps:
        notice("every update was skipped, as its gradients were not finite: nothing was learnt.")
    summary = {
        **results.describe(config, model),
        "data": "real" if task.has_real_data else "synthetic",
        "objects": task.objects,
        **throughput.summary,
        "examples": task.examples(),
        "metrics": {"loss": _last(history.history.get("loss", []))},
    }
    return model, without_nan(summary)


def _plan_steps(config: RunConfig, steps_per_epoch: int | None) -> tuple[int, int]:
    """The steps of the run and of an epoch, in whole calls and whole updates."""
    if config.steps is None and steps_per_epoch is None:
        raise InputError("Synthetic data has no epochs. Give --steps.")
    whole = math.lcm(config.steps_per_execution, config.accumulation_steps)
    per_epoch = math.ceil((steps_per_epoch or config.steps or 1) / whole) * whole
    steps = math.ceil((config.steps or per_epoch * (config.epochs or 1)) / whole) * whole
    if config.steps not in (None, steps):
        notice(f"running {steps} steps, so that the last update and the last call are whole.")
    return steps, per_epoch


def _last(values: Sequence[float]) -> float | None:
    return values[-1] if values else None


class _StopAfter(keras.callbacks.Callback):
    """Ends the run within its last epoch."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self._left = steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._left -= self.model.steps_per_execution
        if self._left <= 0:
            self.model.stop_training = True


class _Evaluate(keras.callbacks.Callback):
    """Adds the task's metrics to the logs every `eval_every` epochs. The last one is `train`'s."""

    def __init__(self, task: tasks.Task) -> None:
        super().__init__()
        self._task = task

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if (epoch + 1) % self._task.config.eval_every == 0 and not self.model.stop_training:
            for name, value in self._task.evaluate(self.model).items():
                if isinstance(value, float):
                    logs[f"val_{name.removeprefix('eval_')}"] = value


class _ForwardOnly(keras.Model):
    """Runs a model's inference pass as its training step, so that `fit` times it alike."""

    def __init__(self, model: Any, config: RunConfig) -> None:
        super().__init__(name=model.name)
        self.timed = model
        xla = current_device().is_gpu if config.xla is None else config.xla
        self.compile(None, jit_compile=xla, steps_per_execution=config.steps_per_execution)

    def train_step(self, data: Any) -> dict[str, Any]:
        outputs = keras.tree.flatten(self.timed(data[0], training=False))
        return {"mean_output": tf.reduce_mean(tf.cast(outputs[0], tf.float32))}
