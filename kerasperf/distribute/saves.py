"""Lets every worker save a model to the same path without tearing the file."""

import functools
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any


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
        path = Path(filepath).resolve()
        partial = path.with_name(f".{uuid.uuid4().hex[:8]}-{Path(filepath).name}")
        try:
            save(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return None

    return save_atomically
