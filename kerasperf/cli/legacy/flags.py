"""Translates the command lines of NVIDIA's ResNet50 script and of tf_cnn_benchmarks.

The tables hold each flag. The functions below them work out what depends on several flags.
The result is a kerasperf command, which `legacy_command.py` runs.
"""

# ruff: noqa: E501  (a flag a line)

import dataclasses
import itertools
import math
import os
import shlex
from collections.abc import Sequence
from typing import Any

from kerasperf.analysis import record
from kerasperf.cli.flag_table import FLAGS, GROUPS, NUMBER, SWITCH, TEXT, WHOLE, Choice
from kerasperf.cli.legacy import lines as legacy_lines
from kerasperf.cli.legacy.reading import AMOUNT, ANY, COUNT, POSITIVE, Given, Old, read
from kerasperf.distribute.cluster.discovery import discover
from kerasperf.distribute.launch import launcher
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import exists, is_url, location

DEVICE = Choice("gpu", "cpu")
_IMAGENET_IMAGES = 1_281_167
_STEP_SCHEDULE = {"lr_schedule": "step", "lr_decay_epochs": "30,60,80,90"}
_EXCHANGE = "each worker keeps all the weights, and the job's engine averages the gradients"
_PIPELINE = "kerasperf's own tf.data pipeline reads the images"
_SIGNS_OF_A_RUN = (record.SUMMARY, record.MODEL, record.CHECKPOINTS)
_QUANTIZED = "kerasperf does not quantize"


def _each(names: str, old: Old) -> dict[str, Old]:
    return dict.fromkeys(names.split(), old)


# fmt: off
BOTH = {
    "model": Old(TEXT),
    "batch_size": Old(COUNT, 0),
    "data_dir": Old(TEXT, to="data_dir"),
    "data_format": Old(Choice(nhwc="NHWC", nchw="NCHW")),
    "display_every": Old(POSITIVE, 10),
    "iter_size": Old(POSITIVE, to="accumulation_steps"),
    "momentum": Old(AMOUNT, 0.9),
    "num_gpus": Old(POSITIVE, 1),
    "results_dir": Old(TEXT),
    "weight_decay": Old(AMOUNT),
    # kerasperf's own flags, as far as they cannot contradict the translation.
    **{
        name: Old(FLAGS[name].parser, to=name)
        for name in ("image_size", "profile_steps", "engine", "timeout", "isolate", *GROUPS["Runtime"])
        if name != "steps_per_execution"
    },
    "xla": Old(SWITCH, False, to="xla"),
}

NVIDIA = {
    "mode": Old(Choice("train_and_evaluate", "train", "evaluate", "predict", "training_benchmark", "inference_benchmark"), "train_and_evaluate"),
    "arch": Old(TEXT, refusal="of the script's models, kerasperf has resnet50", fine=("resnet50",)),
    "iter_unit": Old(Choice("epoch", "batch"), "epoch"),
    "num_iter": Old(POSITIVE, 1),
    "run_iter": Old(WHOLE, refusal="a run goes on to its end. Stop it with SIGTERM, and the same line resumes it", fine=(-1,)),
    "warmup_steps": Old(COUNT, 50, to="warmup_steps"),
    "model_dir": Old(TEXT),
    "log_filename": Old(TEXT, "log.json"),
    "to_predict": Old(TEXT, to="input"),
    "synthetic_data_size": Old(POSITIVE),
    "amp": Old(SWITCH, False),
    "precision": Old(Choice("fp32", "fp16"), "fp32"),
    "static_loss_scale": Old(NUMBER),
    "use_static_loss_scaling": Old(SWITCH),
    "lr_init": Old(AMOUNT, 0.1),
    "lr_warmup_epochs": Old(AMOUNT, 5, to="lr_warmup_epochs"),
    "cosine_lr": Old(SWITCH, False),
    "label_smoothing": Old(AMOUNT, to="label_smoothing"),
    "mixup": Old(AMOUNT, to="mixup"),
    "weight_init": Old(Choice("fan_in", "fan_out"), "fan_out"),
    "seed": Old(COUNT, to="seed"),
    "cpu": Old(SWITCH, False),
    "gpu_id": Old(COUNT, refusal="choose the GPU with CUDA_VISIBLE_DEVICES", fine=(0,)),
    "dali": Old(SWITCH, instead=_PIPELINE),
    "data_idx_dir": Old(ANY, instead=_PIPELINE),
    "gpu_memory_fraction": Old(ANY, instead="GPU memory is taken as it is needed"),
    "export_dir": Old(ANY, refusal="run `kerasperf export` afterwards"),
    "finetune_checkpoint": Old(ANY, refusal="kerasperf reads no TensorFlow 1 checkpoint. See --pretrained of `kerasperf train`"),
    "use_final_conv": Old(SWITCH, refusal="the classifier is a dense layer"),
    **_each("quantize symmetric use_qdq", Old(SWITCH, refusal=_QUANTIZED)),
    "quant_delay": Old(COUNT, refusal=_QUANTIZED, fine=(0,)),
}

CNN_BENCHMARKS = {
    "num_batches": Old(POSITIVE, 100),
    "num_epochs": Old(AMOUNT),
    "num_warmup_batches": Old(COUNT, 10, to="warmup_steps"),
    "forward_only": Old(SWITCH, to="forward_only"),
    "eval": Old(SWITCH, False),
    "train_dir": Old(TEXT),
    "save_model_secs": Old(COUNT, 0),
    "save_model_steps": Old(POSITIVE, to="checkpoint_every"),
    "max_ckpts_to_keep": Old(POSITIVE, 5, to="keep_checkpoints"),
    "tf_random_seed": Old(COUNT, 1234, to="seed"),
    "optimizer": Old(Choice("sgd", "momentum", "rmsprop", "adam"), "sgd"),
    "init_learning_rate": Old(AMOUNT),
    "resnet_base_lr": Old(AMOUNT, 0.128),
    "num_learning_rate_warmup_epochs": Old(AMOUNT, 0),
    "adam_beta1": Old(AMOUNT, 0.9),
    "adam_beta2": Old(AMOUNT, 0.999),
    "adam_epsilon": Old(AMOUNT, 1e-8),
    "rmsprop_momentum": Old(AMOUNT, 0.9),
    "use_fp16": Old(SWITCH, False),
    "fp16_loss_scale": Old(AMOUNT, 128),
    "fp16_enable_auto_loss_scale": Old(SWITCH, False),
    "fp16_vars": Old(SWITCH, False),
    "distortions": Old(SWITCH, False),
    "loss_type_to_report": Old(Choice("total_loss", "base_loss"), "total_loss"),
    "device": Old(DEVICE, "gpu"),
    "data_name": Old(Choice("imagenet", "cifar10")),
    **_each("num_intra_threads num_inter_threads datasets_num_private_threads per_gpu_thread_count", Old(COUNT, 0)),
    "gpu_thread_mode": Old(Choice("gpu_private", "gpu_shared", "global"), instead="each GPU has private threads", fine=("gpu_private",)),
    "variable_update": Old(
        Choice("parameter_server", "replicated", "distributed_replicated", "independent", "distributed_all_reduce", "collective_all_reduce", "horovod"),
        "parameter_server", instead=_EXCHANGE, fine=("parameter_server", "replicated", "horovod", "independent"),
    ),
    "local_parameter_device": Old(DEVICE, instead="each worker keeps the weights on its own device"),
    "all_reduce_spec": Old(ANY, instead="the job's engine chooses the all-reduce: NCCL on GPUs where it has that", fine=("",)),
    **_each("gradient_repacking agg_small_grads_max_bytes agg_small_grads_max_group allreduce_merge_scope network_topology horovod_device", Old(ANY, instead=_EXCHANGE)),
    **_each("hierarchical_copy compact_gradient_transfer staged_vars", Old(SWITCH, instead=_EXCHANGE)),
    **_each("use_datasets datasets_use_prefetch datasets_use_caching fuse_decode_and_crop", Old(SWITCH, instead=_PIPELINE, fine=())),
    **_each("batch_group_size datasets_prefetch_buffer_size datasets_parallel_interleave_cycle_length", Old(ANY, instead=_PIPELINE)),
    **_each("use_tf_layers use_resource_vars single_l2_loss_op compute_lr_on_cpu winograd_nonfused batchnorm_persistent", Old(SWITCH, instead="the model is built of kerasperf's Keras layers", fine=())),
    **_each("mkl allow_growth force_gpu_compatible sync_on_finish", Old(SWITCH, instead="kerasperf sets TensorFlow up for the device", fine=())),
    **_each("kmp_blocktime kmp_affinity kmp_settings autotune_threshold", Old(ANY, instead="kerasperf sets TensorFlow up for the device")),
    "print_training_accuracy": Old(SWITCH, instead="accuracy goes to metrics.jsonl in --results_dir"),
    **_each("summary_verbosity save_summaries_steps benchmark_log_dir eval_dir", Old(ANY, instead="the run's record goes to --results_dir", fine=("0",))),
    **_each("trace_file tfprof_file", Old(ANY, instead="--profile_steps=A:B writes a trace into --results_dir", fine=("",))),
    **_each("job_name ps_hosts worker_hosts controller_host", Old(ANY, refusal="start a job on several hosts with mpiexec, srun or TF_CONFIG", fine=("",))),
    **_each("piecewise_learning_rate_schedule num_epochs_per_decay learning_rate_decay_factor minimum_learning_rate", Old(ANY, refusal="see --lr_schedule of `kerasperf train`", fine=("0",))),
    "gradient_clip": Old(ANY, refusal="kerasperf clips by norm, not by value. See --clip_norm of `kerasperf train`"),
    "resize_method": Old(ANY, refusal="images are resized bilinearly", fine=("bilinear",)),
    "variable_consistency": Old(ANY, refusal="every step sees the latest weights", fine=("strong",)),
    "trt_mode": Old(ANY, refusal="kerasperf does not use TensorRT", fine=("",)),
}

ALIASES = {
    "use_xla": "xla", "xla_compile": "xla", "use_tf_amp": "amp", "use_dali": "dali",
    "loss_scale": "static_loss_scale", "use_cosine": "cosine_lr", "use_cosine_lr": "cosine_lr",
}

_V1 = "is v1 in tf_cnn_benchmarks and v1.5 here, which has its strides on the 3x3 convolutions and does more arithmetic"
# tf_cnn_benchmarks' name: ours, its batch size, its constant learning rate, and how ours differs.
MODELS = {
    "resnet50": ("resnet50", 64, None, _V1), "resnet50_v1.5": ("resnet50", 64, None, None),
    "resnet101": ("resnet101", 32, None, _V1), "resnet101_v1.5": ("resnet101", 32, None, None),
    "resnet152": ("resnet152", 32, None, _V1), "resnet152_v1.5": ("resnet152", 32, None, None),
    "inception3": ("inception3", 32, 0.005, None),
    "resnet20": ("resnet20", 128, 0.1, "pads its shortcuts with zeros in tf_cnn_benchmarks, and projects them here"),
}
_THREADS = {
    "num_intra_threads": "intra_op_threads", "num_inter_threads": "inter_op_threads",
    "datasets_num_private_threads": "data_threads", "per_gpu_thread_count": "gpu_threads",
}
# fmt: on


@dataclasses.dataclass
class Translation:
    """An old command line, and the kerasperf command that is made of it."""

    given: dict[str, Given]
    table: dict[str, Old]
    command: str = "benchmark"
    workers: int = 1
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    hides_gpus: bool = False
    notices: list[str] = dataclasses.field(default_factory=list)
    lines: legacy_lines.Lines = dataclasses.field(init=False)

    def __getitem__(self, name: str) -> Any:
        return self.given[name].value if name in self.given else self.table[name].default

    def differs(self, typed: str, how: str) -> None:
        """For what a timing can do without, but a trained model cannot."""
        if self.command == "train":
            raise InputError(f"{typed} {how}. Training would give another model than it asks for.")
        if self.command == "benchmark":
            self.notices.append(f"{typed} {how}.")

    @property
    def global_batch(self) -> int:
        """The images in one update."""
        return self.flags["batch_size"] * self.workers * (self["iter_size"] or 1)

    @property
    def arguments(self) -> list[str]:
        """The command's flags, as words."""
        return [
            f"--{'' if value else 'no'}{name}" if isinstance(value, bool) else f"--{name}={value}"
            for name, value in self.flags.items()
            if value is not None and self.command in FLAGS[name].commands
        ]

    def __str__(self) -> str:
        line = shlex.join(["kerasperf", self.command, *self.arguments])
        return f"CUDA_VISIBLE_DEVICES= {line}" if self.hides_gpus else line


def translate(arguments: Sequence[str]) -> Translation:
    """The command that does what the old script would. Raises `InputError` if there is none."""
    given = read(arguments, {**BOTH, **NVIDIA, **CNN_BENCHMARKS}, ALIASES)
    first, second = (
        [given[n].typed for n in given if n in own] for own in (NVIDIA, CNN_BENCHMARKS)
    )
    if first and second:
        raise InputError(
            f"{first[0]} is a flag of NVIDIA's ResNet50 script, and {second[0]} one of "
            "tf_cnn_benchmarks. Give the flags of one script, or a command first."
        )
    is_nvidia = bool(first) or not (second or "model" in given)
    new = Translation(given, {**BOTH, **(NVIDIA if is_nvidia else CNN_BENCHMARKS)})
    for name, (value, typed) in given.items():
        old = new.table[name]
        if old.refusal and value not in old.fine:
            raise InputError(f"{typed} cannot be honoured: {old.refusal}.")
        if old.instead and value not in old.fine:
            new.notices.append(f"{typed} has no meaning here: {old.instead}.")
    new.flags = {"model": None, "batch_size": None, "label_smoothing": 0, "mixup": 0}
    new.flags.update(
        {old.to: new[n] for n, old in new.table.items() if old.to and new[n] is not None}
    )
    (_from_nvidia if is_nvidia else _from_cnn_benchmarks)(new)
    return new


def _from_nvidia(new: Translation) -> None:
    mode, has_data = new["mode"], new["data_dir"] is not None
    new.command = "benchmark" if "benchmark" in mode else mode.removesuffix("_and_evaluate")
    if not has_data and new.command in ("train", "evaluate"):
        raise InputError(
            f"Without a command, these are flags of NVIDIA's ResNet50 script, whose --mode={mode} "
            "needs --data_dir. `kerasperf --help` lists the commands."
        )
    if not new["batch_size"] and mode != "predict":
        raise InputError("NVIDIA's ResNet50 script needs --batch_size: the images for each GPU.")
    if mode == "evaluate" and new["iter_unit"] == "batch":
        raise InputError("--iter_unit=batch cannot be honoured: evaluation reads all the images.")
    _place(new, "NHWC", on_cpu=new["cpu"])
    new.flags.update(model=new["model"] or "resnet50", batch_size=new["batch_size"] or 1)
    new.flags["epochs" if has_data and new["iter_unit"] == "epoch" else "steps"] = new["num_iter"]
    if not has_data:
        new.flags.setdefault("image_size", new["synthetic_data_size"])
    folder = new["results_dir"] if new.command == "benchmark" else new["model_dir"]
    _store(new, folder or new["results_dir"] or (None if new.command == "benchmark" else "."))

    scale, is_static = new["static_loss_scale"], new["use_static_loss_scaling"]
    if scale is None and is_static:
        scale = 256  # the default of the versions in which that flag chose
    is_dynamic = scale in (None, -1) or is_static is False
    _set_precision(
        new, new["amp"] or new["precision"] == "fp16", "dynamic" if is_dynamic else scale
    )
    decay = 1e-4 if new["weight_decay"] is None else new["weight_decay"]
    new.flags.update(optimizer="SGD", momentum=new["momentum"], nesterov=False, weight_decay=decay)
    new.flags["learning_rate"] = _rounded(new["lr_init"] * new.global_batch / 256)
    steps = _STEP_SCHEDULE if has_data else {"lr_schedule": "constant"}  # all is epoch 0
    new.flags.update({"lr_schedule": "cosine"} if new["cosine_lr"] else steps)
    if new["weight_init"] == "fan_out" and "weight_init" in new.given:
        new.differs("--weight_init=fan_out", "is not available: kernels start from fan_in")
    elif new["weight_init"] == "fan_out" and new.command == "train":
        new.notices.append("kernels start as with --weight_init=fan_in, not the script's default.")
    new.flags["forward_only"] = mode == "inference_benchmark" or None
    name = new["log_filename"]
    is_whole = is_url(name) or os.path.isabs(name)
    log = location(name) if is_whole else location(new["results_dir"] or ".", name)
    new.lines = legacy_lines.NvidiaLines(_display(new, decay), mode, log)


def _from_cnn_benchmarks(new: Translation) -> None:
    if new["model"] not in MODELS:
        raise InputError(
            f"--model={new['model'] or 'trivial'} cannot be honoured. Of tf_cnn_benchmarks' models "
            f"kerasperf has {', '.join(MODELS)}. For its others, give a command first."
        )
    model, batch_size, rate, difference = MODELS[new["model"]]
    has_data, trains = new["data_dir"] is not None, not (new["eval"] or new["forward_only"])
    if new["eval"] and not (has_data and new["train_dir"]):
        raise InputError("--eval needs --train_dir and --data_dir.")
    if new["train_dir"] and has_data and not new["forward_only"]:
        new.command = "train" if trains else "evaluate"
    elif new["train_dir"]:
        new.notices.append("--train_dir is not used: this run only times the model.")
    _place(new, "NCHW", on_cpu=new["device"] == "cpu")
    _store(new, new["results_dir"] if new.command == "benchmark" else new["train_dir"])
    new.flags.update(model=model, batch_size=new["batch_size"] or batch_size)
    if difference:
        new.differs(f"--model={new['model']}", difference)
    if new["variable_update"] == "independent" and new.workers > 1:
        raise InputError(f"--variable_update=independent cannot be honoured: {_EXCHANGE}.")
    if "variable_update" in new.given and new["variable_update"] == "parameter_server":
        new.flags["shard_optimizer"] = True
    if new["fp16_vars"] and not new["use_fp16"]:
        raise InputError("--fp16_vars needs --use_fp16.")
    if new["distortions"] and has_data and not new["eval"]:
        raise InputError("--distortions cannot be honoured: kerasperf has no colour jitter.")
    if new["distortions"]:
        new.notices.append("--distortions has no meaning here: these images are not augmented.")
    if (
        new["data_name"]
        and not has_data
        and (new["data_name"] == "cifar10") != (model == "resnet20")
    ):
        raise InputError(f"--data_name={new['data_name']} does not suit --model={model}.")
    for theirs, ours in _THREADS.items():
        shared_by = 1 if ours == "gpu_threads" else min(new["num_gpus"], new.workers)
        new.flags.setdefault(ours, math.ceil(new[theirs] / shared_by) or None)
    if new["save_model_secs"]:
        new.flags["checkpoint_every"] = f"{new['save_model_secs']}s"

    _set_length(new)
    is_dynamic = new["fp16_enable_auto_loss_scale"]
    _set_precision(new, new["use_fp16"], "dynamic" if is_dynamic else new["fp16_loss_scale"])
    if new["fp16_vars"]:
        new.flags["precision"] = "float16"
    decay = 4e-5 if new["weight_decay"] is None else new["weight_decay"]
    _set_optimizer(new, rate, decay)
    reports_l2 = new["loss_type_to_report"] == "total_loss"
    new.lines = legacy_lines.CnnLines(
        _display(new, decay if reports_l2 else 0),
        new["loss_type_to_report"],
        ranks_in_process=new.workers if new["num_gpus"] > 1 else 1,
    )


def _set_length(new: Translation) -> None:
    epochs, steps = new["num_epochs"], new["num_batches"]
    if epochs and "num_batches" in new.given:
        raise InputError("Give one of --num_batches and --num_epochs, not both.")
    if epochs and new["data_dir"] and epochs % 1:
        raise InputError(f"--num_epochs={epochs} cannot be honoured: give whole epochs.")
    if epochs and new["data_dir"]:
        new.flags["epochs"] = int(epochs)
        return
    if epochs:
        steps = math.ceil(epochs * _IMAGENET_IMAGES / (new.flags["batch_size"] * new.workers))
    new.flags["steps"] = new["num_warmup_batches"] + steps


def _set_optimizer(new: Translation, rate: float | None, decay: float) -> None:
    """tf_cnn_benchmarks' optimizer, and the model's own schedule unless a rate is given."""
    name = new["optimizer"]
    adam = {"beta_2": new["adam_beta2"], "epsilon": new["adam_epsilon"]}
    new.flags["weight_decay"] = decay
    new.flags.update(
        {
            "sgd": {"optimizer": "SGD", "momentum": 0, "nesterov": False},
            "momentum": {"optimizer": "SGD", "momentum": new["momentum"], "nesterov": True},
            "adam": {"optimizer": "Adam", "momentum": new["adam_beta1"], **adam},
            "rmsprop": {"optimizer": "RMSprop", "momentum": new["rmsprop_momentum"]},
        }[name]
    )
    if name == "rmsprop":
        new.differs("--optimizer=rmsprop", "has Keras's epsilon and weight decay here")
    # In these modes the script sums the workers' gradients, where kerasperf averages them.
    mode = new["variable_update"]
    summed = new.workers if mode in ("replicated", "horovod", "collective_all_reduce") else 1
    warm_up, schedule = 0, {"lr_schedule": "constant"}
    if new["init_learning_rate"] is not None:
        rate, warm_up = new["init_learning_rate"], new["num_learning_rate_warmup_epochs"]
    elif rate is None:
        rate, warm_up = new["resnet_base_lr"] * new.global_batch / 256, 5
        rate /= summed if mode == "replicated" else 1  # only there does it make up for the sum
        schedule = _STEP_SCHEDULE if new["data_dir"] else schedule
    follows_scale = name in ("sgd", "momentum")
    new.flags.update(schedule, learning_rate=_rounded(rate * (summed if follows_scale else 1)))
    if new["data_dir"]:
        new.flags["lr_warmup_epochs"] = warm_up
    else:
        new.flags["lr_warmup_steps"] = int(warm_up * _IMAGENET_IMAGES / new.global_batch)


def _place(new: Translation, default_layout: str, *, on_cpu: bool) -> None:
    """Chooses the workers, their device and the layout."""
    wanted, placement, gpus = new["num_gpus"], discover(), launcher.visible_gpus()
    new.workers, new.hides_gpus = placement.size if placement else wanted, on_cpu and bool(gpus)
    if placement and wanted not in (1, placement.size):
        new.notices.append(
            f"--num_gpus={wanted} has no meaning here: the {placement.size} ranks that "
            f"{placement.launcher} started are the workers, with a device each."
        )
    elif not placement and wanted > 1:
        new.flags["workers"] = wanted
        if not (gpus or on_cpu):
            new.notices.append(
                f"--num_gpus={wanted}: this host has no GPU, so {wanted} workers share its cores "
                "and its memory, each with its own model and batch."
            )
    if (new["data_format"] or default_layout) == "NCHW":
        if gpus and not on_cpu:
            new.flags["data_format"] = "channels_first"
        elif "data_format" in new.given:
            new.notices.append("--data_format=NCHW has no meaning on a CPU: the layout is NHWC.")


def _store(new: Translation, folder: str | None) -> None:
    """The old scripts wrote over a benchmark's results. Here each keeps its own."""
    new.flags["results_dir"] = folder
    if folder is None or new.command != "benchmark":
        return
    later = (os.path.join(folder, f"run-{number}") for number in itertools.count(2))
    for candidate in itertools.chain([folder], later):
        path = location(candidate)
        if not any(exists(path / name) for name in _SIGNS_OF_A_RUN):
            break
    if candidate != folder:
        new.flags["results_dir"] = candidate
        new.notices.append(
            f"{folder} holds a run already, so this one's record goes to {candidate}"
        )


def _set_precision(new: Translation, is_half: bool, loss_scale: str | float) -> None:
    new.flags["precision"] = "mixed_float16" if is_half else "float32"
    new.flags["loss_scale"] = loss_scale if is_half else None
    if is_half and new.command in ("evaluate", "predict"):
        new.notices.append("a stored model runs in the precision that it was trained in.")


def _display(new: Translation, weight_decay: float) -> legacy_lines.Display:
    batch_size, warmup_steps = new.flags["batch_size"], new.flags["warmup_steps"]
    return legacy_lines.Display(batch_size, warmup_steps, new["display_every"], weight_decay)


def _rounded(rate: float) -> float:
    """Without the noise of binary fractions, which would make the printed command hard to read."""
    return float(f"{rate:.12g}")
