"""The settings of one run. Imports no backend."""

import dataclasses
import math
import re
from typing import Any

from kerasperf.runtime.errors import InputError, check_choice, check_count
from kerasperf.runtime.memory import parse_budget
from kerasperf.runtime.precision import check_precision
from kerasperf.tasks.settings import TaskSettings

SCHEDULES = ("cosine", "step", "inverse_sqrt", "polynomial", "exponential", "constant")
# Settings of which a run has one. Giving one clears the others.
ALTERNATIVES = (
    ("epochs", "steps"),
    ("lr_warmup_epochs", "lr_warmup_steps"),
    ("batch_size", "batch_tokens"),
    ("vocabulary", "vocabulary_size"),
)
# Settings that name files. A record holds them as absolute paths.
PATHS = (
    *("data_dir", "results_dir"),
    *("train_source", "train_target", "eval_source", "eval_target", "vocabulary", "cache_dir"),
    *("train_manifest", "eval_manifest"),
)


@dataclasses.dataclass(frozen=True)
class RunConfig(TaskSettings):
    """A model's preset with the user's flags laid over it. `cli/flag_table.py` describes each.

    Three have no flag. `base_learning_rate` suits a global batch of `base_batch`, and is scaled
    in proportion unless that is None. `base_warmup_epochs` shrinks to fit a short run.
    """

    epochs: int | None = None
    steps: int | None = None
    eval_every: int = 0
    forward_only: bool = False
    checkpoint_every: str = "10m"
    keep_checkpoints: int = 3
    profile_steps: str | None = None
    track: str | None = None
    fine_tune: str | None = None
    fine_tune_checkpoint: str | None = None

    optimizer: str = "SGD"
    learning_rate: float | None = None
    base_learning_rate: float | None = None
    base_batch: int | None = None
    lr_schedule: str = "cosine"
    lr_warmup_epochs: float | None = None
    lr_warmup_steps: int | None = None
    base_warmup_epochs: float = 0.0
    lr_power: float = 2.0
    lr_decay_epochs: str | None = None
    end_learning_rate: float = 0.0
    larc: float | None = None
    momentum: float | None = None
    nesterov: bool | None = None
    beta_2: float | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None

    loss_scale: str | float | None = "auto"
    on_overflow: str = "promote"
    memory_budget: str = "auto"
    shard_optimizer: bool | None = None
    xla: bool | None = None
    steps_per_execution: int = 1
    warmup_steps: int = 3
    tensorboard: bool = False

    sparse: str = "auto"
    compression: str | None = None

    def __post_init__(self) -> None:
        check_precision(self.precision)
        parse_budget(self.memory_budget)
        if self.epsilon == 0:
            raise InputError("`epsilon` must be above 0, or a zero gradient makes its weight NaN.")
        check_choice("lr_schedule", self.lr_schedule, SCHEDULES)
        if self.lr_decay_epochs and not re.fullmatch(r"[0-9]+(,[0-9]+)*", self.lr_decay_epochs):
            raise InputError(
                "`lr_decay_epochs` must be epochs such as 30,60,80. "
                f"Received: {self.lr_decay_epochs!r}."
            )
        counts = ["batch_size", "epochs", "steps", "accumulation_steps", "steps_per_execution"]
        self._check_counts(1, *counts, "image_size")
        self._check_counts(0, "eval_every", "warmup_steps", "lr_warmup_steps", "seed")
        self._check_counts(1, "vocabulary_size", "batch_tokens", "sequence_length", "beam_size")
        self._check_counts(0, "time_masks", "frequency_masks")
        self._check_counts(1, "keep_checkpoints")
        self._check_below(1, "dropout", "speed_perturbation")
        self._check_below(math.inf, "lr_power", "end_learning_rate", "larc", "max_duration")
        self._check_below(10, "length_penalty")
        self._check_below(2**31, "seed")
        self._check_below(1, "momentum", "beta_2", "epsilon", "label_smoothing")
        self._check_below(
            math.inf, "learning_rate", "lr_warmup_epochs", "weight_decay", "clip_norm", "mixup"
        )

    def _check_counts(self, minimum: int, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum)

    def _check_below(self, limit: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not 0 <= value < limit:
                upper = "finite" if limit == math.inf else f"below {limit}"
                raise InputError(f"`{name}` must be at least 0 and {upper}. Received: {value}.")


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings `below` with those `above` in their place."""
    cleared: set[str] = set()
    for group in ALTERNATIVES:
        given = [name for name in group if above.get(name) is not None]
        if len(given) > 1:
            raise InputError(f"Give one of --{given[0]} and --{given[1]}, not both.")
        cleared.update(group if given else ())
    return {**{name: value for name, value in below.items() if name not in cleared}, **above}
