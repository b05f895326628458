"""What differs between TensorFlow and JAX. `interface/` says what each part must do.

    from kerasperf import backend
    backend.tensors.cond(...)

A part is loaded on first use, from the folder of the backend that Keras runs on.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from kerasperf.backend.choice import name
from kerasperf.runtime.errors import InputError

if TYPE_CHECKING:
    from kerasperf.backend.interface.inputs import Inputs
    from kerasperf.backend.interface.measuring import Measuring
    from kerasperf.backend.interface.memory import Memory
    from kerasperf.backend.interface.rows import RowOperations
    from kerasperf.backend.interface.setup import Setup
    from kerasperf.backend.interface.steps import Steps
    from kerasperf.backend.interface.tensors import Tensors

    inputs: Inputs
    measuring: Measuring
    memory: Memory
    rows: RowOperations
    setup: Setup
    steps: Steps
    tensors: Tensors

NAMES = ("tensorflow", "jax")
_PARTS = ("inputs", "measuring", "memory", "rows", "setup", "steps", "tensors")

__all__ = ["NAMES", "inputs", "measuring", "memory", "name", "rows", "setup", "steps", "tensors"]


def __getattr__(part: str) -> ModuleType:
    if part not in _PARTS:
        raise AttributeError(f"module {__name__!r} has no attribute {part!r}")
    if name() not in NAMES:
        raise InputError(
            f"This needs Keras's TensorFlow or JAX backend, and Keras runs on {name()}. Set "
            "KERAS_BACKEND=jax or KERAS_BACKEND=tensorflow."
        )
    module = globals()[part] = importlib.import_module(f"{__name__}.{name()}.{part}")
    return module
