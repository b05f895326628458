"""What a task hands to a format."""

import dataclasses
from collections.abc import Callable, Mapping
from types import ModuleType

import keras
import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """As much of the way from input to answer as a graph can hold, and an example for the rest.

    Attributes:
        model: The model alone, which a SavedModel also holds.
        model_inputs: Its `keras.InputSpec`, or a tuple of them.
        predict: The graph, from `inputs` to named outputs.
        inputs: Each with its name.
        probes: Values of `inputs`, on which a converted graph must agree with TensorFlow.
        example: The name of a file in `shipped`, which goes along as `example.py`.
        requirements: The packages that the example needs, beside the format's runtime.
        settings: What the example reads from `export.json`.
        modules: Those that it imports from its folder. They import nothing of kerasperf.
    """

    model: keras.Model
    model_inputs: keras.InputSpec | tuple[keras.InputSpec, ...]
    predict: Callable[..., dict[str, tf.Tensor]]
    inputs: tuple[tf.TensorSpec, ...]
    probes: tuple[Mapping[str, np.ndarray], ...]
    example: str
    requirements: tuple[str, ...] = ()
    settings: Mapping[str, int] = dataclasses.field(default_factory=dict)
    modules: tuple[ModuleType, ...] = ()
