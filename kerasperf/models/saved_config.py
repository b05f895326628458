"""Reads the config of a `.keras` file as plain data, to tell what loading it would import."""

import json
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Keras's own, but each imports another framework or runs another file.
_BRIDGES = ("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper")
LAMBDA = "a Python lambda"


def read(file: Path) -> dict[str, Any]:
    """The model's config, without its optimizer and loss. Empty where Keras could read none."""
    try:
        with zipfile.ZipFile(file) as archive:
            config = json.loads(archive.read("config.json"))
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError, RuntimeError):
        return {}
    return {**config, "compile_config": None} if isinstance(config, dict) else {}


def outside_code(config: dict[str, Any]) -> list[str]:
    """The classes and functions in it that are neither Keras's nor ours, each with its module.

    Even in safe mode, Keras imports any module that a config names within KerasHub, KerasCV,
    KerasNLP or itself, such as that of another backend. So one of its own must be loaded already.
    """
    return list(dict.fromkeys(filter(None, map(_outside, _objects_in(config)))))


def _objects_in(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting: list[Any] = [config]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            if "class_name" in value:
                yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _outside(entry: dict[str, Any]) -> str | None:
    kind, module = str(entry["class_name"]), entry.get("module", "keras")
    name = str(entry.get("config")) if kind == "function" else kind
    if kind == "__lambda__":
        return LAMBDA
    if not isinstance(module, str) or module == "builtins":  # Keras imports nothing for these
        is_ours = module == "builtins" and name.startswith("kerasperf>")
        return None if is_ours or (module == "builtins" and _is_keras_function(name)) else name
    package = module.partition(".")[0]
    is_known = package == "kerasperf" or (package == "keras" and module in sys.modules)
    return None if is_known and kind not in _BRIDGES else f"{module}.{name}"


def _is_keras_function(name: str) -> bool:
    import keras

    homes = (keras.activations, keras.losses, keras.metrics, keras.ops)
    return any(hasattr(home, name) for home in homes)
