"""What is kept of the tensors that pass one point of a model."""

import dataclasses
import enum
import math
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np
from keras import ops

from kerasperf import backend
from kerasperf.backend.interface.tensors import Tensor

LARGEST, SMALLEST = 65504.0, 2.0**-24  # of float16


class Point(enum.Enum):
    """Where values were seen, as a report words it."""

    GIVEN = "what it passes on"  # a layer's arguments before it casts them
    INPUT = "its input"
    OUTPUT = "its output"
    ADDED_LOSS = "the loss that it adds"
    LOSS = "the loss"
    OUTPUT_GRADIENT = "the gradient of its output"
    INPUT_GRADIENT = "the gradient of its input"
    WEIGHT_GRADIENT = "the gradient of its weights"

    @property
    def is_backward(self) -> bool:
        return self.name.endswith("GRADIENT")


@dataclasses.dataclass(frozen=True)
class Values:
    """Counts of the values, and the magnitudes of those that are finite and not zero."""

    size: int
    nans: int
    infinities: int
    zeros: int
    smallest: float
    largest: float
    norm: float

    @property
    def not_finite(self) -> int:
        return self.nans + self.infinities

    def __str__(self) -> str:
        ends = dict.fromkeys(f"{end:.2g}" for end in (self.smallest, self.largest))
        span = [" to ".join(ends)] * (self.largest > 0)
        counts = {"zero": self.zeros, "infinite": self.infinities, "NaN": self.nans}
        shares = [f"{_share(n, self.size)}{kind}" for kind, n in counts.items() if n]
        return ", ".join(span + shares)


@dataclasses.dataclass(frozen=True)
class Sighting:
    """Values at one point of a pass.

    Attributes:
        key: Is the same in another pass over the same batch.
        at: The layer or operation whose values they are.
        within: The layer whose `call` has called that, if any.
    """

    key: Hashable
    point: Point
    at: Any
    within: keras.Layer | None
    values: Values


def is_real(value: Any) -> bool:
    """Whether it is a tensor or an array of floats."""
    is_array = ops.is_tensor(value) or isinstance(value, np.ndarray) or hasattr(value, "indices")
    return is_array and "float" in str(getattr(value, "dtype", ""))


def on_host(tensor: Tensor) -> np.ndarray | None:
    """Its values, or those that a sparse one holds. None within a loop that the backend traces."""
    tensor = getattr(tensor, "values", tensor)
    try:
        array = ops.convert_to_numpy(backend.tensors.detached(tensor))
    except (TypeError, NotImplementedError, AttributeError):
        return None
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def values_of(tensors: Any, scale: float = 1.0) -> Values | None:
    """Of all floats in a structure, divided by `scale`."""
    found = (on_host(leaf) for leaf in keras.tree.flatten(tensors) if is_real(leaf))
    if not (arrays := [array.ravel() for array in found if array is not None and array.size]):
        return None
    sizes = np.abs(np.concatenate(arrays))
    nans, infinities = int(np.isnan(sizes).sum()), int(np.isinf(sizes).sum())
    rest = sizes[(sizes > 0) & (sizes < math.inf)]
    smallest, largest = (float(rest.min()), float(rest.max())) if rest.size else (0.0, 0.0)
    norm = largest * float(np.linalg.norm(rest / largest)) if rest.size else 0.0
    zeros = sizes.size - rest.size - nans - infinities
    magnitudes = (value / scale for value in (smallest, largest, norm))
    return Values(sizes.size, nans, infinities, zeros, *magnitudes)


def _share(count: int, size: int) -> str:
    return f"{count:,} of {size:,} " if count < size else "all " * (size > 1)
