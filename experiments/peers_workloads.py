"""What peers.py and gpu_check ask of every peer: the architectures, batches and optimizers."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasperf.tuning import child_processes

LEARNING_RATE, MOMENTUM = 1e-4, 0.9
CLASSES, VOCABULARY, SMOOTHING, LETTERS, MELS = 1000, 32768, 0.1, 29, 64
WORD_PIECES = 30522
SpeechGroups = Sequence[tuple[int, int, float]]  # kernel, channels and dropout
# The five groups in the middle of a speech model.
SPEECH_GROUPS = ((11, 256, 0.2), (13, 384, 0.2), (17, 512, 0.2), (21, 640, 0.3), (25, 768, 0.3))


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, as a peer must build it.

    Attributes:
        family: Names the function that builds it in each peer's module.
        batch_size, size: The defaults. A size is pixels a side, tokens a side or frames.
        optimizer: "SGD", with momentum, "Adam" or "AdamW".
        shape: The arguments of that function.
        in_zoo: If False, kerasperf takes stock Keras's model, through `kp.accelerate`.
        is_toy: Whether it is built of the zoo's parts, but too small to be in the zoo.
    """

    family: str
    batch_size: int
    size: int
    optimizer: str
    shape: Mapping[str, Any]
    in_zoo: bool = True
    is_toy: bool = False


_TOY_TRANSFORMER = {"width": 64, "dropout": 0.1, "depth": 1, "vocabulary": 128}
_TOY_SPEECH = {"jasper": False, "groups": (), "narrowing": 16}
WORKLOADS = {
    "resnet50": Workload("resnet", 16, 224, "SGD", {"depths": (3, 4, 6, 3)}),
    "resnet152": Workload("resnet", 16, 224, "SGD", {"depths": (3, 8, 36, 3)}),
    "transformer_base": Workload("transformer", 16, 32, "Adam", {"width": 512, "dropout": 0.1}),
    "transformer_big": Workload("transformer", 16, 32, "Adam", {"width": 1024, "dropout": 0.3}),
    "wave2letter_plus": Workload("speech", 4, 256, "SGD", {"jasper": False}),
    "jasper10x5": Workload("speech", 4, 256, "SGD", {"jasper": True}),
    "ResNet50": Workload("application", 16, 224, "SGD", {"name": "ResNet50"}, False),
    "MobileNetV2": Workload("application", 16, 224, "SGD", {"name": "MobileNetV2"}, False),
    "EfficientNetB0": Workload("application", 16, 224, "SGD", {"name": "EfficientNetB0"}, False),
    "stock_conv1d": Workload("speech", 4, 256, "SGD", {"jasper": False}, False),
    "stock_attention": Workload(
        "transformer", 16, 32, "Adam", {"width": 512, "dropout": 0.1}, False
    ),
    "distilbert": Workload("distilbert", 8, 128, "AdamW", {}, False),
    "toy_stock_resnet": Workload("resnet", 4, 16, "SGD", {"depths": (1,)}, False),
    "toy_stock_attention": Workload("transformer", 4, 8, "Adam", _TOY_TRANSFORMER, False),
    "toy_resnet": Workload("resnet", 4, 16, "SGD", {"depths": (1,)}, is_toy=True),
    "toy_transformer": Workload("transformer", 4, 8, "Adam", _TOY_TRANSFORMER, is_toy=True),
    "toy_wave2letter": Workload("speech", 4, 32, "SGD", _TOY_SPEECH, is_toy=True),
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one process is asked to do."""

    model: str
    precision: str
    batch_size: int
    size: int
    steps: int
    warmup_steps: int = 1
    takes_turns: bool = False
    gpu_paths: str = "auto"

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.model]

    def batch(self) -> tuple[Any, np.ndarray]:
        """The inputs and the labels of every step. No example is padded."""
        random, rows, size = np.random.default_rng(0), self.batch_size, self.size
        if self.workload.family in ("resnet", "application"):
            images = random.standard_normal((rows, size, size, 3), np.float32)
            return images, random.integers(CLASSES, size=rows, dtype=np.int32)
        if self.workload.family == "distilbert":
            ids = random.integers(4, WORD_PIECES, (rows, size), np.int32)
            inputs = {"token_ids": ids, "padding_mask": np.ones((rows, size), bool)}
            return inputs, random.integers(2, size=rows, dtype=np.int32)
        if self.workload.family == "transformer":
            vocabulary = self.workload.shape.get("vocabulary", VOCABULARY)
            source, target = random.integers(4, vocabulary, (2, rows, size), np.int32)
            return (source, target), target
        features = random.standard_normal((rows, size, MELS), np.float32)
        labels = random.integers(LETTERS - 1, size=(rows, size // 8), dtype=np.int32)
        return (features, np.full(rows, size, np.int32)), labels


@dataclasses.dataclass
class Trace:
    """What it did and ran on. `peak_bytes` is its memory, on the GPU if there is one."""

    parameters: int
    framework: str
    device: str
    peak_bytes: int | None = None
    skipped: int = 0  # of the timed steps, which then spend no time on the update
    starts: list[float] = dataclasses.field(default_factory=list)  # of the steps after the first
    ends: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)

    def end_step(self, loss: float, updated: bool, trial: Trial) -> None:
        """Notes the time, and waits for this process's next turn if it takes turns."""
        self.losses.append(loss)
        self.skipped += not updated and len(self.losses) > trial.warmup_steps
        self.ends.append(time.time())
        if trial.takes_turns and len(self.ends) >= trial.warmup_steps:
            child_processes.end_turn()
        self.starts.append(time.time())


def position_signal(length: int, width: int) -> np.ndarray:
    angles = np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
