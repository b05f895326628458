"""Finds and reads a published model's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from kerasperf.runtime.errors import InputError, import_extra
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.paths import Location, location

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_LARGEST_CONFIG = 16 * 2**20
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NO_PICKLE = "Weights in .bin, .pt or .pth files are pickles, which can run code, and are not read."

Source = str | os.PathLike[str]


def locate(source: Source, file: str) -> Location:
    """The path of `file` of `source`, downloaded if `source` is a Hub name and no folder."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(
            "`pretrained` must be a Hugging Face Hub name, such as microsoft/resnet-50, or a "
            f"folder. Received: {source!r}."
        )
    folder = location(source)
    if folder.is_dir():
        if not (folder / file).is_file():
            raise InputError(_lacks(str(folder), file))
        return folder / file
    if folder.exists():
        raise InputError(
            f"{folder} is a file. `pretrained` takes the folder that holds {WEIGHTS} and {CONFIG}."
        )
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        raise InputError(
            f"{source} is neither a folder nor a Hugging Face Hub name such as microsoft/resnet-50."
        )
    return _download(source, file)


def read_config(source: Source) -> dict[str, Any]:
    """The contents of `source`'s config.json."""
    path = locate(source, CONFIG)
    try:
        if path.stat().st_size > _LARGEST_CONFIG:
            raise InputError(f"it is larger than {_LARGEST_CONFIG // 2**20} MiB")
        config = json.loads(path.read_bytes())  # from bytes, json tells the encoding itself
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a JSON object. It holds a {type(config).__name__}.")
    return config


def open_weights(source: Source) -> Any:
    """`source`'s weights, as an open safetensors file that gives NumPy arrays."""
    safetensors = import_extra("safetensors", "hub", "Loading pretrained weights")
    path = locate(source, WEIGHTS)
    try:
        with local_copy(path) as file:  # it is mapped, and so outlasts its name
            return safetensors.safe_open(file, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Download it again; a git clone "
            "needs `git lfs pull`."
        ) from error


def _lacks(source: str, file: str) -> str:
    return f"{source} has no {file}." + (f" {_NO_PICKLE}" if file == WEIGHTS else "")


def _download(name: str, file: str) -> Path:
    hub = import_extra("huggingface_hub", "hub", f"{name} is not a folder, and downloading it")
    try:
        return Path(hub.hf_hub_download(name, file))
    except hub.errors.LocalEntryNotFoundError as error:
        raise InputError(
            f"{name} is not a folder, is not in the download cache, and could not be fetched from "
            f"the Hugging Face Hub. Without a network, copy its {WEIGHTS} and {CONFIG} into a "
            "folder and pass that."
        ) from error
    except hub.errors.EntryNotFoundError as error:
        raise InputError(_lacks(name, file)) from error
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise InputError(
            f"{name} is neither a folder nor a model that you can read on the Hugging Face Hub. "
            "Check the name; a private model needs `hf auth login`."
        ) from error
    except (OSError, RuntimeError, hub.errors.HTTPError) as error:
        raise InputError(f"{file} of {name} could not be downloaded: {error}") from error
