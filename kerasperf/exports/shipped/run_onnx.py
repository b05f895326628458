"""Runs the export with ONNX Runtime."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

FILE = "model.onnx"


def load(folder: Path) -> Callable[..., dict[str, np.ndarray]]:
    """Returns a function from arrays, given by name, to a dict of arrays."""
    session = onnxruntime.InferenceSession(folder / FILE, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))
