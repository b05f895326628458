"""Builds a run's optimizer and learning-rate schedule."""

import inspect
from typing import Any

import keras

from kerasperf import optimizers
from kerasperf.distribute import job
from kerasperf.optimizers.l2 import WithL2
from kerasperf.optimizers.schedules import InverseSquareRoot
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError, suggestion

_WRAPPERS = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer", "DistributedOptimizer", "LARC")
_LONGEST_WARM_UP = 0.2  # the share of a run that a preset's warm-up may take
_STEP_DECAYS = (1 / 3, 2 / 3, 8 / 9)  # epochs 30, 60 and 80 of 90
_EXPONENTIAL_DECAY = {"decay_rate": 0.9, "decay_steps": 5000, "staircase": True}
_OTHER_NAMES = {"momentum": "beta_1", "beta_2": "adam_beta_2"}
_NOT_FOR_MUON = ["^logits/", "projection/table$"]  # as for embeddings, a row is one class's
_NOT_DECAYED = ["^gamma$", "^beta$"]
# By a variable's path. The speech recipes decay convolution and dense kernels, and gamma.
_WITHOUT_L2, _WITHOUT_L2_IN_SPEECH = "(^|/)(gamma|beta)$", "(^|/)(bias|beta)$|gru_cell/"


def optimizer_class(name: str) -> Any:
    """Keras's optimizer or ours by this name, in any case."""
    known = {
        found: getattr(package, found)
        for package in (keras.optimizers, optimizers)
        for found in dir(package)
        if inspect.isclass(getattr(package, found))
        and issubclass(getattr(package, found), keras.optimizers.Optimizer)
        and found not in _WRAPPERS
    }
    for found, kind in known.items():
        if found.lower() == name.lower().replace("_", ""):
            return kind
    raise InputError(
        f"`optimizer` must be one of {', '.join(sorted(known))}. "
        f"Received: {name!r}.{suggestion(name, known)}"
    )


def create_optimizer(config: RunConfig, steps: int, steps_per_epoch: int) -> Any:
    """The plain optimizer for a run of this many steps, each a micro-batch."""
    kind = optimizer_class(config.optimizer)
    accepted = inspect.signature(kind).parameters
    peak = peak_learning_rate(config, default=accepted["learning_rate"].default)
    options: dict[str, Any] = {"global_clipnorm": config.clip_norm or None}
    for flag in ("momentum", "nesterov", "beta_2", "epsilon"):
        name = flag if flag in accepted else _OTHER_NAMES.get(flag, flag)
        value = getattr(config, flag)
        if value is not None and name not in accepted:
            raise InputError(f"{kind.__name__} has no setting for --{flag}.")
        if value is not None:
            options[name] = value
    if kind is optimizers.ConvMuon:
        options["exclude_layers"] = _NOT_FOR_MUON
    is_speech = config.task_name == "speech"
    is_sgd = kind is keras.optimizers.SGD
    # Adam and LARC rescale an L2 term with the gradient, so no decay apart from it can stand in.
    adds_l2 = kind is keras.optimizers.Adam or (is_sgd and (config.larc or is_speech))
    if config.weight_decay is not None and not adds_l2:
        # Keras decays weights apart from the gradient. SGD's recipes put an L2 term in the loss,
        # which momentum adds up to this much.
        carried = config.momentum if is_sgd else None
        options["weight_decay"] = config.weight_decay / (1 - (carried or 0))
    optimizer = kind(learning_rate=create_schedule(config, peak, steps, steps_per_epoch), **options)
    if not (is_speech and kind is optimizers.NovoGrad):  # that recipe decays every weight
        optimizer.exclude_from_weight_decay(var_names=_NOT_DECAYED)
    if config.larc:
        optimizer = optimizers.LARC(optimizer, config.larc)
    if config.weight_decay and adds_l2:
        exclude = _WITHOUT_L2_IN_SPEECH if is_speech else _WITHOUT_L2
        optimizer = WithL2(optimizer, config.weight_decay, exclude)
    return optimizer


def peak_learning_rate(config: RunConfig, default: float) -> float:
    """The user's rate as it is; else the preset's, scaled to the global batch."""
    if config.learning_rate is not None:
        return config.learning_rate
    if config.base_learning_rate is None:
        return default
    if config.base_batch is None or config.batch_size is None:
        return config.base_learning_rate
    global_batch = config.batch_size * job.virtual_size() * config.accumulation_steps
    return config.base_learning_rate * global_batch / config.base_batch


def create_schedule(config: RunConfig, peak: float, steps: int, steps_per_epoch: int) -> Any:
    """The learning rate by update."""
    updates = max(1, steps // config.accumulation_steps)
    per_epoch = steps_per_epoch / config.accumulation_steps
    if config.lr_warmup_steps is not None:
        warm_up: float = config.lr_warmup_steps
    elif config.lr_warmup_epochs is not None:
        warm_up = config.lr_warmup_epochs * per_epoch
    else:
        warm_up = min(config.base_warmup_epochs * per_epoch, _LONGEST_WARM_UP * updates)
    schedules = keras.optimizers.schedules
    decay: Any = peak
    if config.lr_schedule == "cosine":
        decay = schedules.CosineDecay(peak, updates)
    elif config.lr_schedule == "inverse_sqrt":
        decay = InverseSquareRoot(peak, max(1, round(warm_up)))
    elif config.lr_schedule == "polynomial":
        end = min(config.end_learning_rate, peak)
        decay = optimizers.PolynomialDecay(peak, updates, end, config.lr_power)
    elif config.lr_schedule == "exponential":
        decay = schedules.ExponentialDecay(peak, **_EXPONENTIAL_DECAY)
    elif config.lr_schedule == "step":
        ends = [share * updates for share in _STEP_DECAYS]
        if config.lr_decay_epochs:
            ends = sorted(int(epoch) * per_epoch for epoch in config.lr_decay_epochs.split(","))
        last_before = [max(0, round(end) - 1) for end in ends]
        rates = [peak / 10**n for n in range(len(ends) + 1)]
        decay = schedules.PiecewiseConstantDecay(last_before, rates)
    return optimizers.WarmUp(decay, round(warm_up))
