"""The run record: what a results folder holds, and how it is read and written."""

import json
from typing import Any

from kerasperf.analysis.speed import without_nan
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import written_whole
from kerasperf.runtime.storage.paths import Location, PathLike, exists, location

FORMAT = 1
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
ATTEMPTS = "attempts.json"
MODEL = "model.keras"
INITIAL_MODEL = "train-layers.keras"  # a user's own model as it began, until the run has finished
CONFIG = "train-config.json"
CHECKPOINTS = "checkpoints"
TRACKING = "tracking.json"
MAX_JSON_BYTES = 64 * 2**20


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(without_nan(value), allow_nan=False, indent=indent)


def write_json(path: Location, value: dict[str, Any]) -> None:
    """Writes a stored file, with its format version. A reader sees all of it or none."""
    with written_whole(path) as partial:
        partial.write_text(to_json({"format": FORMAT, **value}, indent=2) + "\n", encoding="utf-8")


def read_json(path: Location) -> dict[str, Any]:
    """Reads what `write_json` wrote, also after an editor has changed its encoding."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path}: it is larger than the limit of {MAX_JSON_BYTES >> 20} MB.")
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}.") from error
    check_format(path, value, FORMAT)
    return value


def check_format(path: Location, value: Any, newest: int) -> None:
    """Refuses the content of a stored file unless its format version is at most `newest`."""
    version = value.get("format") if isinstance(value, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: kerasperf did not write this; it has no format version.")
    if version > newest:
        raise InputError(
            f"{path}: it has format {version}, and this kerasperf reads up to {newest}. "
            "Upgrade kerasperf."
        )


def read_summary(results_dir: PathLike) -> dict[str, Any]:
    """The summary of the finished run in `results_dir`."""
    if not exists(path := location(results_dir, SUMMARY)):
        raise InputError(f"{results_dir}: no finished run is here; there is no {SUMMARY}.")
    summary = read_json(path)
    filled = {"evaluations": [], "data_identity": {}, **summary}
    kinds = {"config": dict, "metrics": dict, "evaluations": list, "data_identity": dict}
    for key, kind in kinds.items():
        if not isinstance(filled.get(key), kind):
            raise InputError(f"{path}: its `{key}` is missing or damaged.")
    return summary
