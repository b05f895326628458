"""Runs the export with LiteRT."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

FILE = "model.tflite"


def load(folder: Path) -> Callable[..., dict[str, np.ndarray]]:
    """Returns a function from arrays, given by name, to a dict of arrays."""
    return Interpreter(str(folder / FILE)).get_signature_runner()
