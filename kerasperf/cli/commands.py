"""The commands. Each takes the given flags, its other arguments, and the words as typed."""

import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kerasperf.backend import choice
from kerasperf.callbacks.checkpoint.timing import parse_interval
from kerasperf.callbacks.timeline.steps import parse_steps
from kerasperf.cli import backend_flag, output
from kerasperf.cli.flag_table import GROUPS, TASK_GROUPS
from kerasperf.distribute import job
from kerasperf.distribute.agreement import from_first
from kerasperf.distribute.cluster.variables import SLOTS
from kerasperf.distribute.launch import launcher
from kerasperf.models import sources
from kerasperf.runs import presets, results, stored_config
from kerasperf.runs.config import RunConfig, overlay
from kerasperf.runs.tracking.service import require_installed
from kerasperf.runtime.errors import InputError, check_count
from kerasperf.runtime.storage.paths import is_url, location
from kerasperf.training.initialization import init

Run = Callable[[RunConfig], dict[str, Any]]
BENCHMARK_STEPS = 20
_SETTINGS = {field.name for field in dataclasses.fields(RunConfig)}
_FIXED = ("model", "pretrained", "pixel_scale")  # by a run, for all that later uses it
_SIZES = ("image_size", "sequence_length")  # of synthetic data, for any model
INIT_ARGUMENTS = set(inspect.signature(init).parameters) - {"precision"}


@dataclasses.dataclass(frozen=True)
class Call:
    """One use of a command.

    Attributes:
        command: Its name.
        flags: The values that were given, on the command line or in flagfiles.
        rest: The arguments after the flags.
        typed: All its arguments, as they were typed.
        callbacks: Makes further callbacks, once the backend has started.
        relaunch: The arguments that workers get, if not the command and `typed`.
        finished: Gets the summary on every rank, after the table is printed.
    """

    command: str
    flags: dict[str, Any]
    rest: list[str]
    typed: list[str]
    callbacks: Callable[[], Sequence[Any]] = tuple
    relaunch: list[str] | None = None
    finished: Callable[[dict[str, Any]], None] | None = None


def train(call: Call) -> int:
    flags, defaults = dict(call.flags), dict[str, Any]()
    if flags.get("track"):
        require_installed(flags["track"])
    if "fine_tune" in flags:
        if "pretrained" in flags:
            raise InputError("Give one of --fine_tune and --pretrained, not both.")
        source, folder = flags.pop("fine_tune"), flags.get("results_dir")
        defaults = stored_config.for_fine_tuning(source, folder, flags.get("model"))
        defaults["fine_tune_checkpoint"] = flags.get("checkpoint")
    elif "checkpoint" in flags:
        raise InputError("In `train`, --checkpoint goes with --fine_tune. A resume needs neither.")
    elif "pretrained" in flags and results.begun(location(flags["pretrained"])):
        raise InputError(f"{flags['pretrained']} holds a run. Give it as --fine_tune.")
    if "results_dir" in flags:
        own = location(flags["results_dir"])
        defaults |= results.implied_by(own) | results.kept_when_longer(own, flags)
    return _fit(dataclasses.replace(call, flags=flags), defaults)


def benchmark(call: Call, run: Run | None = None) -> int:
    steps = BENCHMARK_STEPS + call.flags.get("warmup_steps", RunConfig.warmup_steps)
    return _fit(call, {} if {"epochs", "steps"} & set(call.flags) else {"steps": steps}, run)


def evaluate(call: Call) -> int:
    config = config_to_use(call)
    backend_flag.choose(call.flags)
    if _starts_workers(call):
        return _start_workers(call, config)
    _join(call, config)
    from kerasperf.runs import stored

    metrics = stored.evaluate(config, call.callbacks(), checkpoint=call.flags.get("checkpoint"))
    return _finish(call, {"metrics": metrics}, output.table(output.metric_rows(metrics)))


def predict(call: Call) -> int:
    config = config_to_use(call)
    if job.in_job():
        raise InputError("`predict` runs in one process. Start it without a launcher.")
    backend_flag.choose(call.flags)
    _join(call, config)
    from kerasperf.runs import stored

    source, checkpoint = call.flags.get("input"), call.flags.get("checkpoint")
    for line in stored.predict(config, source, checkpoint=checkpoint):
        print(line, flush=True)
    return 0


def launch(call: Call) -> int:
    if not call.rest or "workers" not in call.flags:
        raise InputError("Give the workers and a script: kerasperf launch --workers=N script.py")
    command = call.rest
    if command[0].endswith(".py"):
        if not Path(command[0]).is_file():
            raise InputError(f"{command[0]}: there is no such script.")
        command = [sys.executable, *command]
    backend_flag.choose(call.flags, has_default=False)
    return launcher.launch(command, **{k: v for k, v in call.flags.items() if k != "backend"})


def install_horovod(call: Call) -> int:
    from kerasperf.distribute.launch import horovod_install

    choice.use("tensorflow")
    print(horovod_install.install_horovod(**call.flags))
    return 0


def _config(call: Call, defaults: dict[str, Any]) -> RunConfig:
    settings = overlay(defaults, _settings_in(call))
    if "model" not in settings:
        raise InputError(f"Give --model. `kerasperf {call.command} --help` lists the models.")
    _check_task_flags(call, settings["model"], settings.get("task"))
    return presets.configure(**settings)


def _fit(call: Call, defaults: dict[str, Any], run: Run | None = None) -> int:
    config, trains = _config(call, defaults), call.command == "train"
    parse_interval(config.checkpoint_every, "checkpoint_every")
    for name in ("tensorboard", "profile_steps"):
        if getattr(config, name) and config.results_dir is None and not trains:
            raise InputError(f"--{name} needs a --results_dir to write to.")
    if config.profile_steps:
        parse_steps("profile_steps", config.profile_steps)
    may_grow = bool({"epochs", "steps"} & call.flags.keys())  # and not by a preset's length
    if config.results_dir is not None and not job.in_job():  # before the backend's slow start
        is_trained = trains and results.trained_before(config, {}, may_grow=may_grow)
        if not is_trained:
            results.check_unused(location(config.results_dir), resumes=trains)
    backend_flag.choose(call.flags)
    if _starts_workers(call):
        return _start_workers(call, config)
    _join(call, config)
    from kerasperf.runs import training

    if trains and config.results_dir is None:  # only the data tells which run this is
        config = training.in_own_folder(lambda implied: _config(call, defaults | implied))
    elif trains and job.in_job():
        from_first(lambda: results.trained_before(config, {}, may_grow=may_grow))
    usual = training.train if trains else training.benchmark
    summary = run(config) if run else usual(config, call.callbacks())
    return _finish(call, summary, output.run_text(summary))


def config_to_use(call: Call) -> RunConfig:
    given = _settings_in(call)
    if "results_dir" not in given:
        if sources.is_own(given.get("model")):
            given["task"] = "classification"  # the others need a run's vocabulary or alphabet
        elif not {"model", "pretrained"} <= set(given):
            raise InputError("Give --results_dir, your own --model, or --model with --pretrained.")
        _check_task_flags(call, given["model"], given.get("task"))
        return presets.configure(**{"precision": "float32", **given})
    folder = location(given.pop("results_dir"))
    if "eval_source" in given:  # a file of pairs needs no target, and least of all the run's own
        given.setdefault("eval_target", None)
    elif "eval_target" in given:
        raise InputError("--eval_target needs --eval_source.")
    if call.command == "predict" or given.keys() & {"data_dir", "eval_source", "eval_manifest"}:
        given.setdefault("encoding", None)  # the run's was that of other files
    fixed = {name: given.pop(name) for name in _FIXED if name in given}
    config = stored_config.read(folder, **given)
    for name, value in fixed.items():
        has_moved = name == "model" and _is_moved(config.model, value)
        if value != getattr(config, name) and not has_moved:
            raise InputError(f"--{name}={value} is not that of the run in {folder}. Leave it out.")
    _check_task_flags(call, config.model, config.task)
    return dataclasses.replace(config, **fixed)  # the flag's --model may be imported


def _is_moved(was: str, now: str) -> bool:
    """Whether a model's file is gone from where its run had it, and this one has its name."""
    is_alike = sources.is_file(was) and sources.without_folder(was) == sources.without_folder(now)
    return is_alike and (is_url(was) or not os.path.exists(was))


def _check_task_flags(call: Call, model: str, task: str | None = None) -> None:
    """Another task's flag would be ignored, and its user would think that it had been used."""
    task = task or presets.task_of(model, call.flags)
    for group, owners in TASK_GROUPS.items():
        for name in GROUPS[group].keys() & call.flags.keys():
            if task not in owners and not (task == "custom" and name in _SIZES):
                raise InputError(f"--{name} does not apply to {model}, whose task is {task}.")


def _settings_in(call: Call) -> dict[str, Any]:
    return {name: value for name, value in call.flags.items() if name in _SETTINGS}


def _starts_workers(call: Call) -> bool:
    check_count("workers", call.flags.get("workers", 1))
    check_count("max_restarts", restarts := call.flags.get("max_restarts", 0), 0)
    if SLOTS in os.environ:  # a worker of an elastic job, and perhaps the only one left
        return False
    if "min_workers" in call.flags:  # the launcher refuses it within another's job
        return True
    if restarts and job.in_job():
        raise InputError(
            "--max_restarts is for jobs that kerasperf starts. Have your scheduler run the same "
            "command again instead."
        )
    return bool(restarts or call.flags.get("workers", 1) > 1) and not job.in_job()


def _start_workers(call: Call, config: RunConfig) -> int:
    """Runs this same command as a job."""
    downloads = "pretrained" in call.flags and not os.path.isdir(str(config.pretrained))
    urls = list(filter(is_url, [*vars(config).values(), *call.flags.values()]))
    urls += [call.flags["track"]] if call.flags.get("track") else []
    if urls and call.flags.get("isolate"):
        raise InputError(f"Isolated workers could not reach {urls[0]}. Leave --isolate out.")
    may_fetch = urls or "://" in str(call.typed)  # workers read the flagfiles again
    passed = ("engine", "timeout", "max_restarts", "min_workers")
    options = {k: v for k, v in call.flags.items() if k in passed}
    arguments = call.relaunch or [call.command, *call.typed]
    once = ["--max_restarts=0"] if "max_restarts" in options else []  # restarting is not theirs
    return launcher.launch(
        [sys.executable, "-m", "kerasperf", *arguments, *once],
        call.flags.get("workers", 1),
        isolate=call.flags.get("isolate", False if downloads or may_fetch else None),
        **options,
    )


def _join(call: Call, config: RunConfig) -> None:
    if config.profile_steps and call.command in ("train", "benchmark"):
        os.environ.setdefault("HOROVOD_TIMELINE", "DYNAMIC")  # lets Timeline switch Horovod's on
    init(config.precision, **{k: value for k, value in call.flags.items() if k in INIT_ARGUMENTS})
    if call.flags.get("workers", job.size()) != job.size() and SLOTS not in os.environ:
        raise InputError(
            f"--workers={call.flags['workers']} does not match the {job.size()} ranks that the "
            "launcher started. Leave the flag out."
        )


def _finish(call: Call, summary: dict[str, Any], text: str) -> int:
    if job.rank() == 0:
        print(text, flush=True)
    if call.finished:
        call.finished(summary)
    return 0
