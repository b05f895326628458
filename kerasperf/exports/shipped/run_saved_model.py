"""Runs the export with TensorFlow."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf


def load(folder: Path) -> Callable[..., dict[str, np.ndarray]]:
    """Returns a function from arrays, given by name, to a dict of arrays."""
    model = tf.saved_model.load(str(folder))

    def predict(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        outputs = model.signatures["predict"](**{k: tf.constant(v) for k, v in inputs.items()})
        return {name: value.numpy() for name, value in outputs.items()}

    return predict
