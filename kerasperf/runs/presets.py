"""Each model's training recipe, as settings of `RunConfig`. Imports no backend."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kerasperf.models import registry, sources
from kerasperf.runs.config import PATHS, RunConfig, overlay
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import absolute, is_url

_IMAGENET = {
    "batch_size": 32,
    "epochs": 250,
    "optimizer": "SGD",
    "base_learning_rate": 0.256,
    "base_batch": 256,
    "base_warmup_epochs": 8,
    "momentum": 0.875,
    "weight_decay": 1 / 32768,
    "label_smoothing": 0.1,
    "mixup": 0.2,
}

_WMT = {
    "batch_tokens": 4096,
    "steps": 300_000,
    "optimizer": "LazyAdam",
    "beta_2": 0.997,
    "epsilon": 1e-9,
    "lr_schedule": "inverse_sqrt",
    "lr_warmup_steps": 8000,
    "label_smoothing": 0.1,
}

_MUON = {"optimizer": "ConvMuon", "lr_schedule": "polynomial", "lr_power": 1.0}
_SPEECH = {"beam_size": 1, "lr_schedule": "polynomial"}
_DEEPSPEECH = {**_SPEECH, "weight_decay": 5e-4, "speed_perturbation": 0.05}

PRESETS: dict[str, dict[str, Any]] = {
    "resnet20": {
        "batch_size": 64,
        "epochs": 20,
        "optimizer": "SGD",
        "base_learning_rate": 0.1,
        "base_batch": 64,
        "base_warmup_epochs": 2,
        "momentum": 0.9,
        "nesterov": True,
        "weight_decay": 5e-4,
        "label_smoothing": 0.1,
        "augmentation": "pad_crop",
        "eval_crop_fraction": 1.0,
    },
    "resnet50": _IMAGENET,
    "resnet101": _IMAGENET,
    "resnet152": _IMAGENET,
    "inception3": _IMAGENET,
    "transformer_tiny": {
        "batch_tokens": 1024,
        "epochs": 8,
        "optimizer": "LazyAdam",
        "base_learning_rate": 3e-3,
        "base_warmup_epochs": 0.6,
        "clip_norm": 1.0,
        "label_smoothing": 0.1,
        "max_length": 128,
    },
    # The peak of 2 * width**-0.5 * min(step * 8000**-1.5, step**-0.5).
    "transformer_base": {**_WMT, "base_learning_rate": 2 * (512 * 8000) ** -0.5},
    "transformer_big": {**_WMT, "base_learning_rate": 2 * (1024 * 8000) ** -0.5},
    "gnmt_tiny": {
        **_MUON,
        "batch_tokens": 1536,
        "epochs": 5,
        "base_learning_rate": 8e-3,
        "base_warmup_epochs": 0.15,
        "momentum": 0.9,
        "beta_2": 0.95,
        "weight_decay": 0.03,
        "clip_norm": 1.0,
        "label_smoothing": 0.1,
        "max_length": 128,
    },
    "gnmt": {
        "batch_tokens": 4096,
        "epochs": 6,
        "optimizer": "Adam",
        "base_learning_rate": 1e-3,
        "lr_warmup_steps": 200,
        "clip_norm": 5.0,
        "label_smoothing": 0.1,
    },
    "jasper_tiny": {
        **_SPEECH,
        "features": "wave2letter",  # Jasper's own lose a short clip's spectrum, band by band
        "batch_size": 32,
        "epochs": 10,
        "optimizer": "AdamW",
        "base_learning_rate": 3e-3,
        "lr_schedule": "cosine",
        "base_warmup_epochs": 1,
        "weight_decay": 0.01,
        "clip_norm": 5.0,
        "speed_perturbation": 0.1,
    },
    "jasper10x5": {
        **_SPEECH,
        "batch_size": 32,
        "epochs": 400,
        "optimizer": "NovoGrad",
        "base_learning_rate": 0.02,
        "end_learning_rate": 1e-5,
        "momentum": 0.95,
        "beta_2": 0.98,
        "epsilon": 1e-8,
        "larc": 0.001,
        "weight_decay": 0.001,
        "speed_perturbation": 0.1,
        "time_masks": 2,
        "frequency_masks": 2,
    },
    "wave2letter_plus": {
        **_SPEECH,
        "features": "wave2letter",
        "batch_size": 64,
        "epochs": 200,
        "optimizer": "SGD",
        "base_learning_rate": 0.05,
        "momentum": 0.9,
        "larc": 0.001,
        "weight_decay": 0.001,
    },
    "deepspeech2_small": {
        **_DEEPSPEECH,
        "features": "deepspeech2_small",
        "max_duration": 0,
        "batch_size": 32,
        "epochs": 12,
        "optimizer": "Adam",
        "base_learning_rate": 1e-4,
        "lr_schedule": "exponential",
    },
    "deepspeech2_large": {
        **_DEEPSPEECH,
        "features": "deepspeech2_large",
        "batch_size": 16,
        "epochs": 50,
        "optimizer": "SGD",
        "base_learning_rate": 0.001,
        "lr_power": 0.5,
        "momentum": 0.9,
        "larc": 0.001,
    },
}

# Quicker ways to the same score, which `configure` lays over the plain preset.
QUICK: dict[str, dict[str, Any]] = {
    "resnet20": {
        **_MUON,
        "epochs": 10,
        "base_learning_rate": 0.02,
        "base_batch": None,
        "base_warmup_epochs": 0.3,
        "momentum": 0.7,
        "weight_decay": 0.1,
        "progressive_resizing": True,
    },
    "transformer_tiny": {
        **_MUON,
        "epochs": 4,
        "batch_tokens": 2048,
        "base_learning_rate": 8e-3,
        "base_warmup_epochs": 0.15,
        "momentum": 0.9,
        "beta_2": 0.95,
        "weight_decay": 0.03,
        "dropout": 0.0,
        "packing": True,
    },
}

# For a model of the user's own, by task. No image is flipped or cut, which would spoil a digit.
_ANY = {"epochs": 10, "optimizer": "Adam", "base_learning_rate": 1e-3, "base_warmup_epochs": 0.5}
OWN: dict[str, dict[str, Any]] = {
    "classification": {**_ANY, "batch_size": 32, "augmentation": "none", "eval_crop_fraction": 1.0},
    "translation": {**_ANY, "batch_tokens": 2048, "clip_norm": 1.0, "label_smoothing": 0.1},
    "speech": {
        **_ANY,
        "features": "wave2letter",
        "batch_size": 32,
        "clip_norm": 5.0,
        "beam_size": 1,
    },
    "custom": {**_ANY, "batch_size": 32},
}
# The settings that tell its task.
_SIGNS = {
    "classification": ("data_dir", "pixel_scale", "augmentation", "mixup", "data_format"),
    "translation": (
        "train_source",
        "train_target",
        "eval_source",
        "vocabulary",
        "vocabulary_size",
        "batch_tokens",
    ),
    "speech": ("train_manifest", "eval_manifest", "alphabet"),
}
_ONLY_FOR_THE_ZOO = ("pretrained", "dropout", "sharing", "conv_layout")

# These were tuned for the preset's optimizer. Another one starts from its own defaults.
_TUNED_FOR_OPTIMIZER = (
    *("base_learning_rate", "base_batch", "end_learning_rate", "larc"),
    *("momentum", "nesterov", "beta_2", "epsilon", "weight_decay"),
)
_SHORT_RUN_STEPS = 1500
_FINE_TUNING_SHARE = 0.1  # of the preset's rate, which would undo what the weights have learnt


def configure(model: str, **given: Any) -> RunConfig:
    """Returns the preset of `model`, with the `given` settings in its place."""
    task, is_own = task_of(model, given), sources.is_own(model)
    for name in given.keys() & (_ONLY_FOR_THE_ZOO if is_own else ("pixel_scale",)):
        whose = "kerasperf's models" if is_own else "a model of your own"
        raise InputError(f"--{name} is for {whose}. With {model}, leave it out.")
    preset = {**OWN[task], "task": task} if is_own else dict(PRESETS[model])
    preset |= _quick(model, given)
    if "batch_size" in given:  # which counts pairs, and not rows of them
        preset.pop("packing", None)
    if not _keeps_optimizer(given, preset):
        preset = {k: value for k, value in preset.items() if k not in _TUNED_FOR_OPTIMIZER}
    if (given.get("pretrained") or given.get("fine_tune")) and "base_learning_rate" in preset:
        preset["base_learning_rate"] *= _FINE_TUNING_SHARE
    return RunConfig(model=model, **overlay(preset, _with_absolute_paths(given)))


def task_of(model: str, settings: Mapping[str, Any]) -> str:
    """A model of the user's own does what its data is for. With none it can only be timed."""
    if not sources.is_own(model):
        return registry.entry(model).task
    told = (task for task, signs in _SIGNS.items() if any(map(settings.get, signs)))
    return settings.get("task") or next(told, "custom")


def for_fine_tuning(config: RunConfig) -> RunConfig:
    """With the rate for a model that turns out to be trained already."""
    if config.learning_rate is not None or config.base_learning_rate is None:
        return config
    rate = config.base_learning_rate * _FINE_TUNING_SHARE
    notice(f"{config.model} is trained already, so --learning_rate is {rate:g} by default.")
    return dataclasses.replace(config, base_learning_rate=rate)


def reconfigure(summary: dict[str, Any], where: str, **given: Any) -> RunConfig:
    """Returns the settings of a stored run, with the `given` ones in their place."""
    stored = summary.get("config")
    if not isinstance(stored, dict) or "model" not in stored:
        raise InputError(f"{where}: its `config` is missing.")
    known = {field.name for field in dataclasses.fields(RunConfig)}
    stored = {name: value for name, value in stored.items() if name in known}
    try:
        return RunConfig(**overlay(stored, _with_absolute_paths(given)))
    except TypeError as error:
        raise InputError(f"{where}: its `config` has a value of the wrong type.") from error


def _quick(model: str, given: dict[str, Any]) -> dict[str, Any]:
    """A rate or a momentum that comes with no optimizer's name is meant for the plain preset's."""
    quick = dict(QUICK.get(model, {}))
    is_for_plain = "optimizer" not in given and given.keys() & {
        "learning_rate",
        *_TUNED_FOR_OPTIMIZER,
    }
    if not quick or is_for_plain or not _keeps_optimizer(given, quick):
        return {}
    if (given.get("epochs") or 0) > quick["epochs"] or (given.get("steps") or 0) > _SHORT_RUN_STEPS:
        quick.pop("dropout", None)  # a longer run would overfit without it
    return quick


def _keeps_optimizer(given: dict[str, Any], preset: dict[str, Any]) -> bool:
    name = given.get("optimizer", preset["optimizer"])
    return name.lower().replace("_", "") == preset["optimizer"].lower()


def _with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    paths = {
        name: value
        for name, value in given.items()
        if (name in PATHS and value is not None) or is_url(value)
    }
    return {**given, **{k: absolute(v) for k, v in paths.items()}}
