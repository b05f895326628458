"""`train` and `benchmark`: from a config, through `model.fit`, to a run record."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from kerasperf import backend
from kerasperf.analysis import goodput, record
from kerasperf.analysis.speed import without_nan
from kerasperf.backend import choice, derived, promotion
from kerasperf.callbacks.throughput.callback import Throughput, share_among_workers
from kerasperf.callbacks.timeline.callback import Timeline
from kerasperf.distribute import job
from kerasperf.distribute.agreement import from_first
from kerasperf.distribute.sharding.parts import as_dealt
from kerasperf.models import sources
from kerasperf.runs import (
    best,
    divergence,
    evaluations,
    fine_tuning,
    presets,
    results,
    step_plan,
    storing,
)
from kerasperf.runs.config import PATHS, RunConfig
from kerasperf.runs.description import describe
from kerasperf.runs.forward_only import ForwardOnly
from kerasperf.runs.optimization import create_optimizer, optimizer_class
from kerasperf.runs.progress import Progress
from kerasperf.runs.tracking.tracker import Tracker
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import Location, absolute, exists, location
from kerasperf.tasks import task as tasks
from kerasperf.training.compilation import compile
from kerasperf.training.job_callbacks import share_weights
from kerasperf.training.memory.planner import plan_of
from kerasperf.training.overflow import promoted_layers

Summary = dict[str, Any]


@job.restoring_virtual()
def train(config: RunConfig, callbacks: Sequence[Any] = ()) -> Summary:
    """Trains on the user's data, saves the model, and evaluates it if there is data for that.

    In the folder of a run that was stopped, or that was shorter, it does what is left of those.
    """
    task = _task_with_data(config)
    summary = from_first(lambda: results.trained_before(config, {}))
    if summary is not None:
        identity = task.training_data().identity_in_any_release
        from_first(lambda: results.trained_before(config, identity))
        if (scores := _stored_scores(task, summary)) is not None:
            notice(
                f"the run in {config.results_dir} has finished. Nothing is changed. To train "
                "anew, give another --results_dir."
            )
            return {**summary, "metrics": evaluations.with_loss(summary, scores)}
    has_ended = summary is not None and results.PENDING not in summary
    with results.held(config), Tracker(config) as tracker:
        if summary is None:
            model, summary = _fit(task, callbacks, in_epochs=True, tracker=tracker)
            summary["evaluations"] = from_first(lambda: _evaluations_when_shorter(task))
            # Before the evaluation, so that a fault in its data cannot lose the training.
            _store(task, {**summary, results.PENDING: True}, model)
        else:
            tracker.start(config, summary["steps"], summary["steps"])
            model = _trained_model(task, summary)
        began = time.time()
        if task.has_evaluation_data:
            scores = score(task, model)
            evaluations.add(summary, task, evaluations.conditions(task, summary["steps"]), scores)
        if not has_ended:  # a later score on other data is no part of the run's time
            summary.update(goodput.with_evaluation(summary, began, job.size()))
        _store(task, summary)
        tracker.conclude(summary)
    return summary


def in_own_folder(configure: results.Configure) -> RunConfig:
    """The settings of a run that was given no folder, with one in `results/`.

    That is the folder of an earlier run with the same settings and the same data, wherever the
    data lies now; or else a new one. All workers call it together.
    """
    config, found = configure({}), from_first(lambda: results.folders_like(configure))
    if found:
        identity = _task_with_data(config).training_data().identity_in_any_release
        found = from_first(lambda: results.trained_on(found, identity))
    folder = found[0] if found else from_first(lambda: results.new_folder(config))
    config = configure(from_first(lambda: results.implied_by(location(folder))))
    return dataclasses.replace(config, results_dir=absolute(folder))


def score(task: tasks.Task[RunConfig], model: Any) -> dict[str, Any]:
    """The task's metrics for a compiled model. One that has diverged gets none."""
    with explained_errors(task), divergence.finite_outputs(model, task.config):
        scores = task.evaluate(model)
        divergence.require_finite_loss(scores)
    return without_nan(scores)


def benchmark(config: RunConfig, callbacks: Sequence[Any] = ()) -> Summary:
    """Times training steps, or forward passes, and saves no model."""
    task = _create_task(config)
    if not task.has_real_data:
        notice(f"timing synthetic data. To time real data, give {task.data_flags}.")
    with results.held(config):
        _, summary = _fit(task, callbacks, in_epochs=False)
        _store(task, summary)
    return summary


def compile_model(task: tasks.Task[RunConfig], model: Any, optimizer: Any) -> None:
    """Compiles `model` with the task's loss and the run's settings."""
    config = task.config
    compile(
        model,
        optimizer,
        loss=task.loss(),
        metrics=task.metrics() or None,
        jit_compile=_jit_compile(config),
        steps_per_execution=config.steps_per_execution,
        loss_scale=config.loss_scale,
        sparse=config.sparse,
        compression=config.compression,
        accumulation_steps=config.accumulation_steps,
        on_overflow=config.on_overflow,
        memory_budget=config.memory_budget,
        **({} if config.shard_optimizer is None else {"shard_optimizer": config.shard_optimizer}),
    )


@contextlib.contextmanager
def explained_errors(task: tasks.Task[RunConfig]) -> Iterator[None]:
    """Turns the errors of the backend and of tf.data into plain ones, if their cause is known."""
    try:
        yield
    except Exception as error:
        if backend.setup.is_out_of_memory(error):
            raise MemoryError from error
        task.explain_data_error()
        raise


def _jit_compile(config: RunConfig) -> bool | str:
    if config.xla is False and backend.setup.NEEDS_XLA:
        notice(f"XLA stays on: without it, {backend.name()} would run one op at a time.")
        return "auto"
    return "auto" if config.xla is None else config.xla


def _folder_of(config: RunConfig) -> Location | None:
    """The folder that this worker writes to, if any."""
    return None if config.results_dir is None or job.rank() > 0 else location(config.results_dir)


def _create_task(config: RunConfig) -> tasks.Task[RunConfig]:
    task = tasks.create(config)
    optimizer_class(config.optimizer)  # a mistyped name fails before the data is read
    # Hosts may mount the same files in different places.
    settings = {k: v for k, v in vars(config).items() if k not in PATHS}
    job.require_same("settings", {**settings, "model": sources.without_folder(config.model)})
    fine_tuning.find_layers(task)
    if choice.is_installed("tensorflow"):  # or Keras would load it, loudly, to seed it too
        backend.setup.load_tensorflow()
    keras.utils.set_random_seed(config.seed)
    return task


def _task_with_data(config: RunConfig) -> tasks.Task[RunConfig]:
    task = _create_task(config)
    if not task.has_real_data:
        raise InputError(
            f"Training {config.model} needs data: give {task.data_flags}. To time it on synthetic "
            "data, use `kerasperf benchmark`."
        )
    return task


def _store(task: tasks.Task[RunConfig], summary: Summary, model: Any = None) -> None:
    if (folder := _folder_of(task.config)) and model is not None:
        storing.store_model(folder, task, model, summary)
    elif folder:
        storing.store_summary(folder, summary)


def _stored_scores(task: tasks.Task[RunConfig], summary: Summary) -> dict[str, Any] | None:
    """Those of a finished run on the evaluation data that it has now, if they are known."""
    if results.PENDING in summary:
        return None
    if not task.has_evaluation_data:
        return {}
    wanted = evaluations.conditions(task, summary["steps"])
    return from_first(lambda: evaluations.known(summary, wanted))


def _evaluations_when_shorter(task: tasks.Task[RunConfig]) -> list[Summary]:
    """Those of a run that had finished before it was made longer."""
    if (folder := _folder_of(task.config)) is None or not exists(folder / record.SUMMARY):
        return []
    summary = record.read_summary(folder)
    return [{"step": summary.get("steps"), **one} for one in evaluations.listed(summary, task)]


def _trained_model(task: tasks.Task[RunConfig], summary: Summary) -> Any:
    """The model of a run that is still to be evaluated. Its summary is readied for that."""
    is_pending = summary.pop(results.PENDING, False)
    left = "only its evaluation is left" if is_pending else "it has no score on this data yet"
    notice(f"the model in {task.config.results_dir} is trained; {left}.")
    summary["evaluations"] = evaluations.listed(summary, task)
    latest = (*PATHS, "columns", "encoding", *task.evaluation_settings)
    summary["config"] |= {name: vars(task.config)[name] for name in latest}
    model, path = task.create_model(), location(str(task.config.results_dir), record.MODEL)

    def load() -> list[promotion.Place]:
        model.set_weights((stored := task.open_model(path)).get_weights())
        return promotion.places_of(stored)

    promotion.promote(model, promotion.parts_at(model, from_first(load)))
    share_weights(model)
    derived.refresh(model)
    compile_model(task, model, "sgd")
    return model


def _fit(
    task: tasks.Task[RunConfig],
    extra: Sequence[Any],
    *,
    in_epochs: bool,
    tracker: Tracker | None = None,
) -> tuple[Any, Summary]:
    config, folder = task.config, _folder_of(task.config)
    saves = in_epochs and config.results_dir is not None
    from_first(lambda: results.check_unused(folder, resumes=saves) if folder else None)
    plan = step_plan.from_checkpoint(task) if saves else step_plan.from_start(task)
    config, data, model = task.config, plan.data, task.create_model()
    if plan.resumed:
        from_first(lambda: results.trained_before(config, data.identity_in_any_release))
    elif config.fine_tune is not None:
        fine_tuning.take_weights(task, model)
    throughput = Throughput(
        folder,
        tensorboard=config.tensorboard and folder is not None,
        warmup_steps=config.warmup_steps,
        verbose=False,
        count_objects=data.count_objects,
        batch_size=config.batch_size if config.forward_only else None,
    )
    may_pick_best = saves and task.has_evaluation_data and (config.eval_every or plan.resumed)
    under = evaluations.conditions(task, None) if may_pick_best else None
    callbacks = [throughput, *extra, *step_plan.callbacks_for(task, plan, saves=saves, under=under)]
    if in_epochs and config.eval_every and task.has_evaluation_data:
        callbacks.insert(0, _Evaluate(task))
    if config.profile_steps:
        callbacks.append(Timeline(str(config.results_dir), config.profile_steps))
    if config.forward_only:
        model = ForwardOnly(model, _jit_compile(config), config.steps_per_execution)
        share_among_workers(callbacks)
    else:
        # With --fine_tune, the rate is low already.
        is_trained = task.fine_tunes(model) and config.fine_tune is None
        recipe = presets.for_fine_tuning(config) if is_trained else config
        compile_model(task, model, create_optimizer(recipe, plan.steps, plan.per_epoch))
    if folder and not plan.resumed:
        results.begin(folder, config, data.identity)
    if folder and saves:
        storing.store_start(folder, task, model, data.identity, resumed=plan.resumed is not None)
    if folder and under and plan.resumed:
        best.carry_over(folder, task, under)

    per_epoch = plan.per_epoch if in_epochs else plan.steps
    steps = plan.steps_taken + plan.end - plan.first
    if tracker and config.track and saves:
        tracker.start(config, plan.steps_taken, steps)
        callbacks.append(tracker)
    dataset = as_dealt(data.dataset) if job.virtual() else data.dataset  # synthetic data too
    if in_epochs:
        dataset = task.over_the_run(model, dataset, plan.steps - plan.end + plan.first, plan.steps)
    with Progress(steps, plan.steps_taken) as progress, explained_errors(task):
        history = model.fit(
            dataset,
            epochs=math.ceil(plan.end / per_epoch),
            steps_per_epoch=per_epoch,
            callbacks=[*callbacks, progress],
            shuffle=False,
            verbose=0,
        )
    if throughput.summary["skipped_steps"] * config.accumulation_steps >= steps:
        notice("every update was skipped, as its gradients were not finite: nothing was learnt.")
    examples, loss = task.examples(), _last(history.history.get("loss", []))
    if in_epochs:
        with explained_errors(task):
            divergence.check_trained(model, config, data.dataset, loss)
    summary = {
        **describe(config, model),
        "data": "real" if task.has_real_data else "synthetic",
        "data_identity": results.brief(data.identity),
        "objects": task.objects,
        **throughput.summary,
        **task.rates(throughput.summary),
        "examples": examples,
        "memory_plan": plan_of(model),
        "promoted_layers": [] if config.forward_only else promoted_layers(model),
        "metrics": {"loss": loss},
    }
    return model, without_nan(summary)


def _last(values: Sequence[float]) -> float | None:
    return values[-1] if values else None


class _Evaluate(keras.callbacks.Callback):
    """Adds the task's metrics to the logs every `eval_every` epochs. The last one is `train`'s."""

    def __init__(self, task: tasks.Task[RunConfig]) -> None:
        super().__init__()
        self._task = task

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        if (epoch + 1) % self._task.config.eval_every == 0 and not self.model.stop_training:
            for name, value in self._task.evaluate(self.model).items():
                if isinstance(value, float):
                    logs[f"val_{name.removeprefix('eval_')}"] = value
