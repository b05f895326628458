"""Lets every worker save a model to the same path without tearing the file."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerasperf.runtime.files import written_whole


def make_saves_atomic(model: Any) -> None:
    """Makes `model.save` and `model.save_weights` write under another name, then rename."""
    for method in ("save", "save_weights"):
        setattr(model, method, _atomic(getattr(type(model), method).__get__(model)))


def _atomic(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_atomically(filepath: Any, *arguments: Any, **options: Any) -> Any:
        is_one_local_file = (
            isinstance(filepath, str | os.PathLike)
            and str(filepath).endswith((".keras", ".h5"))
            and Path(filepath).parent.is_dir()
        )
        plain = all(arguments[:1]) and len(arguments) <= 1 and options in ({}, {"overwrite": True})
        if not (is_one_local_file and plain):
            return save(filepath, *arguments, **options)
        with written_whole(Path(filepath).resolve(), named=Path(filepath).name) as partial:
            save(partial)
        return None

    return save_atomically
