"""What peers.py asks of every peer: the architectures, their batches and their optimizers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

LEARNING_RATE, MOMENTUM = 1e-4, 0.9
CLASSES, VOCABULARY, SMOOTHING, LETTERS, MELS = 1000, 32768, 0.1, 29, 64
# Kernel, channels and dropout of the five groups in the middle of a speech model.
SPEECH_GROUPS = ((11, 256, 0.2), (13, 384, 0.2), (17, 512, 0.2), (21, 640, 0.3), (25, 768, 0.3))


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model of the zoo, as a peer must build it.

    Attributes:
        family: Names the function that builds it in each peer's module.
        batch_size, size: The defaults. A size is pixels a side, tokens a side or frames.
        optimizer: "SGD", with momentum, or "Adam".
        shape: The arguments of that function.
    """

    family: str
    batch_size: int
    size: int
    optimizer: str
    shape: Mapping[str, Any]


WORKLOADS = {
    "resnet50": Workload("resnet", 16, 224, "SGD", {"depths": (3, 4, 6, 3)}),
    "resnet152": Workload("resnet", 16, 224, "SGD", {"depths": (3, 8, 36, 3)}),
    "transformer_base": Workload("transformer", 16, 32, "Adam", {"width": 512, "dropout": 0.1}),
    "transformer_big": Workload("transformer", 16, 32, "Adam", {"width": 1024, "dropout": 0.3}),
    "wave2letter_plus": Workload("speech", 4, 256, "SGD", {"jasper": False}),
    "jasper10x5": Workload("speech", 4, 256, "SGD", {"jasper": True}),
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one process is asked to do."""

    model: str
    precision: str
    batch_size: int
    size: int
    steps: int

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.model]

    def batch(self) -> tuple[Any, np.ndarray]:
        """The inputs and the labels of every step. No example is padded."""
        random, rows, size = np.random.default_rng(0), self.batch_size, self.size
        if self.workload.family == "resnet":
            images = random.standard_normal((rows, size, size, 3), np.float32)
            return images, random.integers(CLASSES, size=rows, dtype=np.int32)
        if self.workload.family == "transformer":
            source, target = random.integers(4, VOCABULARY, (2, rows, size), np.int32)
            return (source, target), target
        features = random.standard_normal((rows, size, MELS), np.float32)
        labels = random.integers(LETTERS - 1, size=(rows, size // 8), dtype=np.int32)
        return (features, np.full(rows, size, np.int32)), labels


@dataclasses.dataclass
class Trace:
    """What it did: the clock (`time.time`) and the loss after each step, and what it ran on."""

    parameters: int
    framework: str
    device: str
    peak_gpu_bytes: int | None = None
    step_ends: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)


def position_signal(length: int, width: int) -> np.ndarray:
    angles = np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
