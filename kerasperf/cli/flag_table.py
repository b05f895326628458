"""Every flag: its type, its help, and the commands that take it.

A flag's name is that of a `RunConfig` field or of an argument of `kp.init`, as a rule. Their defaults stand
there and in the presets; a flag that is not given has no value.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from absl import flags

from kerasperf.backend import NAMES as BACKENDS
from kerasperf.distribute.cluster.variables import ENGINES
from kerasperf.exports.formats import FORMATS
from kerasperf.models import sources
from kerasperf.models.registry import CONV_LAYOUTS, names
from kerasperf.runs.config import SCHEDULES
from kerasperf.runtime.errors import suggestion
from kerasperf.runtime.gpu_paths import PATHS
from kerasperf.tasks.settings import PIXEL_SCALES


class Choice(flags.ArgumentParser):
    """One of a few words, each standing for itself unless `meanings` has it."""

    def __init__(self, *words: str, **meanings: Any) -> None:
        self.meanings = {**{word: word for word in words}, **meanings}

    def parse(self, argument: str) -> Any:
        if argument.lower() not in self.meanings:
            known = ", ".join(self.meanings)
            raise ValueError(f"it must be one of {known}.{suggestion(argument, self.meanings)}")
        return self.meanings[argument.lower()]


class LossScale(Choice):
    """A rule's name, or a number."""

    def parse(self, argument: str) -> Any:
        try:
            number = float(argument)
        except ValueError:
            return super().parse(argument)
        if not 0 < number < float("inf"):
            raise ValueError("a fixed scale must be a positive number.")
        return number


class Model(Choice):
    """A name in the zoo, or the user's own model."""

    def parse(self, argument: str) -> Any:
        if sources.is_own(argument):
            return sources.named(argument)
        if cure := sources.cure_for(argument):
            raise ValueError(cure)
        return super().parse(argument)


class Text(flags.ArgumentParser):
    """Any text but none, which is what an unset shell variable leaves."""

    def parse(self, argument: str) -> str:
        if not argument or "\0" in argument:
            raise ValueError("it needs a value.")
        return argument


TEXT, WHOLE, NUMBER = Text(), flags.IntegerParser(), flags.FloatParser()
SWITCH = flags.BooleanParser()

TIMES = ("benchmark", "tune")
TRAINS = ("train", *TIMES)
SCORES = (*TRAINS, "evaluate")
RUNS = (*SCORES, "predict")
JOBS = (*SCORES, "launch")


@dataclasses.dataclass(frozen=True)
class Flag:
    parser: Any
    commands: tuple[str, ...]
    help: str


# fmt: off
GROUPS: Mapping[str, Mapping[str, Flag]] = {
    "Run": {
        "model": Flag(Model(*names()), (*RUNS, "export"), f"FILE.keras, package.module:function, or one of {', '.join(names())}."),
        "results_dir": Flag(TEXT, (*RUNS, "export", "compare"), "The folder or URL of the run's record and model."),
        "input": Flag(TEXT, ("predict",), "The file or folder to predict. Text comes from standard input by default."),
        "output": Flag(TEXT, ("tune", "report", "export"), "Where to write: tune's flagfile, report's page or export's folder."),
        "format": Flag(Choice(*FORMATS), ("export",), "saved_model (default), onnx or litert."),
        "batch_size": Flag(WHOLE, RUNS, "Examples in a step, on each worker."),
        "epochs": Flag(WHOLE, TRAINS, "Passes over the data."),
        "steps": Flag(WHOLE, TRAINS, "Steps in all, in place of --epochs."),
        "warmup_steps": Flag(WHOLE, TRAINS, "The first steps, which are not timed (3)."),
        "forward_only": Flag(SWITCH, TIMES, "Time inference, not training."),
        "eval_every": Flag(WHOLE, ("train",), "Evaluate every N epochs, not only at the end."),
        "seed": Flag(WHOLE, TRAINS, "Decides weights, order and augmentation (0)."),
        "profile_steps": Flag(TEXT, TRAINS, "A:B traces steps A to B into --results_dir, and lists the costliest ops."),
        "tensorboard": Flag(SWITCH, TRAINS, "Write TensorBoard's files in --results_dir."),
        "track": Flag(Choice("mlflow", "wandb", none=None), ("train",), "Log the run to mlflow or wandb, as that tool's own variables direct."),
        "fine_tune": Flag(TEXT, ("train",), "Start from the weights of the run in this folder. The classes may be others."),
    },
    "Data files": {
        "encoding": Flag(TEXT, RUNS, "That of text data with no byte-order mark, such as cp1252 (UTF-8)."),
        "columns": Flag(TEXT, SCORES, "A table's input and answer, by name or number, such as en,de. By default, told by their names."),
    },
    "Images": {
        "data_dir": Flag(TEXT, SCORES, "Class folders, a CSV of labels, or TFRecord, TFDS, WebDataset or Parquet shards."),
        "pretrained": Flag(TEXT, RUNS, "Published weights: a Hugging Face Hub name or a folder."),
        "image_size": Flag(WHOLE, TRAINS, "The side of the model's input, in pixels."),
        "pixel_scale": Flag(Choice(*PIXEL_SCALES), (*RUNS, "export"), f"The pixels that your own model expects, where it does not show: {', '.join(PIXEL_SCALES)}."),
        "data_format": Flag(Choice("channels_last", "channels_first"), TRAINS, "channels_last (default) or channels_first."),
        "augmentation": Flag(Choice("resized_crop", "pad_crop", "none"), TRAINS, "resized_crop, pad_crop or none."),
        "mixup": Flag(NUMBER, TRAINS, "The alpha of mixup's Beta distribution; 0 is off."),
        "progressive_resizing": Flag(SWITCH, ("train",), "Train a third of the run at half the side, and a third at three quarters."),
    },
    "Text": {
        "train_source": Flag(TEXT, TRAINS, "A text file with a sentence on each line, or pairs in TSV, CSV, JSON Lines or Parquet."),
        "train_target": Flag(TEXT, TRAINS, "Their translations, line for line. Not needed with pairs."),
        "eval_source": Flag(TEXT, ("train", "evaluate"), "Sentences to translate and score."),
        "eval_target": Flag(TEXT, ("train", "evaluate"), "Their reference translations."),
        "vocabulary": Flag(TEXT, TRAINS, "A SentencePiece .model file. By default one is learnt."),
        "vocabulary_size": Flag(WHOLE, TRAINS, "The most pieces to learn."),
        "cache_dir": Flag(TEXT, TRAINS, "Where tokenised text is kept (~/.cache/kerasperf/text)."),
        "batch_tokens": Flag(WHOLE, TRAINS, "Tokens on either side of a worker's batch, in place of --batch_size."),
        "packing": Flag(SWITCH, TRAINS, "Put several pairs in each row of a batch, in place of padding."),
        "max_length": Flag(WHOLE, TRAINS, "Pairs with more tokens on a side are dropped."),
        "sharing": Flag(Choice("all", "embeddings", "none"), TRAINS, "What one matrix serves: all (default), the two embeddings, or none."),
        "length_penalty": Flag(NUMBER, ("train", "evaluate", "predict", "export"), "More favours longer translations (0.6)."),
        "bleu_tokenizer": Flag(Choice("13a", "intl", "zh", "char", "none"), ("train", "evaluate"), "SacreBLEU's: 13a (default), intl, zh, char or none."),
    },
    "Speech": {
        "train_manifest": Flag(TEXT, TRAINS, "A CSV, TSV or JSON manifest, or a Common Voice, LibriSpeech, LJSpeech or Kaldi folder."),
        "eval_manifest": Flag(TEXT, ("train", "evaluate"), "Recordings to transcribe and score."),
        "alphabet": Flag(TEXT, TRAINS, "The characters to recognise, or a file of them (a-z, space, apostrophe)."),
        "max_duration": Flag(NUMBER, TRAINS, "Longer training clips are left out, in seconds (16.7; at most 120)."),
        "speed_perturbation": Flag(NUMBER, TRAINS, "The most by which a clip's length changes, as a share up to 0.5."),
        "time_masks": Flag(WHOLE, TRAINS, "Stretches of frames hidden in each clip."),
        "frequency_masks": Flag(WHOLE, TRAINS, "Bands hidden in each clip."),
        "conv_layout": Flag(Choice(**{layout.lower(): layout for layout in CONV_LAYOUTS}), TRAINS, "The axes of DeepSpeech2's convolutions: BTFC (default), BFTC, BCTF or BCFT."),
    },
    "Text and speech": {
        "sequence_length": Flag(WHOLE, TIMES, "Tokens or frames of synthetic data."),
        "dropout": Flag(NUMBER, TRAINS, "One rate for all of the model's dropout."),
        "beam_size": Flag(WHOLE, ("train", "evaluate", "predict", "export"), "Hypotheses for each input (text 4, speech 1); 1 is greedy search."),
    },
    "Checkpoints": {
        "checkpoint_every": Flag(TEXT, ("train",), "Steps between checkpoints, or a time such as 30s, 10m (default) or 2h."),
        "checkpoint": Flag(TEXT, ("evaluate", "predict", "export", "train"), "Which of the run's models to use or to --fine_tune: best, latest, or a kept step or file."),
        "keep_checkpoints": Flag(WHOLE, ("train",), "How many of the latest are kept, beside the best (3)."),
        "max_restarts": Flag(WHOLE, ("train", "launch"), "How often a local job that lost a worker starts again (0)."),
    },
    "Measuring": {
        "parts": Flag(SWITCH, ("benchmark",), "Also time the input pipeline alone and the model alone, in turns. Needs data."),
        "repeats": Flag(WHOLE, ("benchmark", "compare"), "Runs to make, each in a new process and a numbered folder of --results_dir (compare: 5)."),
        "time_budget": Flag(NUMBER, ("tune",), "Seconds for the whole search (600)."),
        "search": Flag(TEXT, ("tune",), "What else may change, though it changes the maths: batch_size, precision."),
        "threshold": Flag(NUMBER, ("compare",), "The share of speed whose loss is a regression (0.05)."),
    },
    "Optimizer": {
        "optimizer": Flag(TEXT, TRAINS, "Any Keras optimizer by name, or one of kerasperf's."),
        "learning_rate": Flag(NUMBER, TRAINS, "The peak rate. Unlike a preset's, it is not scaled to the batch."),
        "lr_schedule": Flag(Choice(*SCHEDULES), TRAINS, f"One of {', '.join(SCHEDULES)}."),
        "lr_warmup_epochs": Flag(NUMBER, TRAINS, "Epochs over which the rate rises."),
        "lr_warmup_steps": Flag(WHOLE, TRAINS, "The same, in updates."),
        "lr_decay_epochs": Flag(TEXT, TRAINS, "After which epochs the step schedule divides the rate by ten, such as 30,60,80."),
        "lr_power": Flag(NUMBER, TRAINS, "The power of the polynomial schedule (2)."),
        "end_learning_rate": Flag(NUMBER, TRAINS, "The rate at which the polynomial schedule ends (0)."),
        "larc": Flag(NUMBER, TRAINS, "LARC's trust coefficient; 0 is off."),
        "momentum": Flag(NUMBER, TRAINS, "The momentum, or beta_1."),
        "nesterov": Flag(SWITCH, TRAINS, "Nesterov momentum."),
        "beta_2": Flag(NUMBER, TRAINS, "The decay of the squared gradient's mean."),
        "epsilon": Flag(NUMBER, TRAINS, "Added to the root of that mean."),
        "weight_decay": Flag(NUMBER, TRAINS, "For SGD and Adam the L2 coefficient; for others, the optimizer's own decay."),
        "clip_norm": Flag(NUMBER, TRAINS, "The largest global norm of a gradient; 0 is off."),
        "label_smoothing": Flag(NUMBER, TRAINS, "The share of each label spread over the classes."),
        "accumulation_steps": Flag(WHOLE, TRAINS, "Steps in one update (1)."),
    },
    "Precision": {
        "precision": Flag(TEXT, (*RUNS, "export"), "mixed_float16 (default), mixed_bfloat16 or float32; float16 or bfloat16 for 16-bit weights."),
        "loss_scale": Flag(LossScale("auto", "dynamic", "logmax", none=None), TRAINS, "auto (default), dynamic, logmax, none or a number."),
        "on_overflow": Flag(Choice("promote", "raise"), TRAINS, "promote (default) moves layers that overflow to float32; raise stops."),
    },
    "Memory": {
        "memory_budget": Flag(TEXT, TRAINS, "What each worker must fit into: auto (default), a size such as 2GiB, or none."),
        "shard_optimizer": Flag(SWITCH, TRAINS, "Divide the optimizer's state among the workers (if memory is short)."),
    },
    "Workers": {
        "workers": Flag(WHOLE, JOBS, "Processes to start on this host."),
        "min_workers": Flag(WHOLE, ("train", "launch"), "Go on without workers that are lost for good, down to this many, and take them back when they can start."),
        "virtual_workers": Flag(WHOLE, ("train", "benchmark", "launch"), "Train as so many workers, with the same bits on any number of processes up to that."),
        "engine": Flag(Choice(*ENGINES), JOBS, f"One of {', '.join(ENGINES)}. The default is auto."),
        "sparse": Flag(Choice("auto", "dense", "gather"), TRAINS, "How sparse gradients travel: auto (default), dense or gather."),
        "compression": Flag(Choice("float16", none=None), TRAINS, "float16 halves the bytes exchanged; none (default)."),
        "timeout": Flag(NUMBER, JOBS, "Seconds that a worker waits for the others (600)."),
        "isolate": Flag(SWITCH, JOBS, "Cut the job off from all networks. On by default, except in launch or with a URL."),
        "all_output": Flag(SWITCH, ("launch",), "Show every worker's output, not only rank 0's."),
    },
    "Runtime": {
        "backend": Flag(Choice(*BACKENDS), (*RUNS, "launch", "doctor"), "tensorflow or jax. By default KERAS_BACKEND, or else JAX where it has a GPU or TensorFlow is missing."),
        "xla": Flag(SWITCH, SCORES, "Compile with XLA. On TensorFlow by default only on a GPU; on JAX always."),
        "steps_per_execution": Flag(WHOLE, TRAINS, "Steps in one call into the backend (1)."),
        "intra_op_threads": Flag(WHOLE, RUNS, "Threads that share the work of one op."),
        "inter_op_threads": Flag(WHOLE, RUNS, "Ops that may run at once, on TensorFlow."),
        "data_threads": Flag(WHOLE, RUNS, "Threads of the input pipeline."),
        "gpu_threads": Flag(WHOLE, RUNS, "Threads that only launch GPU kernels, on TensorFlow."),
        "onednn": Flag(SWITCH, RUNS, "oneDNN's CPU kernels, on TensorFlow (on)."),
        "allocator": Flag(SWITCH, RUNS, "Keep freed memory in the process, on a CPU (on)."),
        "gpu_paths": Flag(TEXT, RUNS, f"On JAX, faster paths for a GPU: auto (default), all, none, or some of {', '.join(PATHS)}."),
        "compilation_cache": Flag(SWITCH, RUNS, "On JAX, keep compiled steps on disk for later runs (on)."),
        "verbose": Flag(SWITCH, RUNS, "Show the backend's start-up lines."),
    },
    "Build": {
        "mpi": Flag(SWITCH, ("install-horovod",), "Build with MPI. By default, if it is found."),
        "nccl": Flag(SWITCH, ("install-horovod",), "Build with NCCL. By default, if it and a GPU are found."),
        "force": Flag(SWITCH, ("install-horovod",), "Build and test again, whatever is cached."),
    },
}
# fmt: on

TASK_GROUPS = {
    "Images": ("classification",),
    "Text": ("translation",),
    "Speech": ("speech",),
    "Text and speech": ("translation", "speech"),
}
FLAGS = {name: flag for group in GROUPS.values() for name, flag in group.items()}
