"""The settings of a stored run, finished or not, and those it hands on. Imports no backend."""

import math
from typing import Any

from kerasperf.analysis import record
from kerasperf.models import sources
from kerasperf.runs import presets, results
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, absolute, exists, location
from kerasperf.tasks.settings import PIXEL_SCALES

# What the weights were trained for, and so what a run that starts from them keeps by default.
_HANDED_ON = ("model", "image_size", "data_format", "alphabet")
_OF_THE_ZOO, _OF_OWN_MODELS = ("sharing", "conv_layout"), ("task", "pixel_scale")
_VOCABULARY, _IMAGES = "vocabulary.model", "images.json"


def read(folder: Location, **given: Any) -> RunConfig:
    """The settings of the run in `folder`, with the `given` ones in their place."""
    given["results_dir"] = str(folder)
    if exists(folder / record.SUMMARY) or not exists(folder / record.CONFIG):
        summary = record.read_summary(folder)
        return presets.reconfigure(summary, str(folder / record.SUMMARY), **given)
    if not results.has_trained(folder):
        raise InputError(f"The run in {folder} has reached no checkpoint yet, so it has no model.")
    stored = {"config": record.read_json(folder / record.CONFIG)}
    return presets.reconfigure(stored, str(folder / record.CONFIG), **given)


def for_fine_tuning(source: str, folder: str | None, model: str | None) -> dict[str, Any]:
    """The default flags of a run in `folder` that starts from the weights of the run `source`.

    `model` is the flag's value. A model that only the record names is no `sources.Named`.
    """
    giver, source = location(source), absolute(source)
    if folder is not None and absolute(folder) == source:
        raise InputError(
            "--fine_tune starts a new run, so give it another --results_dir. To make a run "
            "longer, leave --fine_tune out and raise --epochs or --steps."
        )
    if folder is not None and results.has_trained(own := location(folder)):
        giver = own if results.begun(own).get("fine_tune") == source else giver  # which may be gone
    config = read(giver)
    is_own = sources.is_own(config.model)
    if model not in (None, config.model) and not (is_own and sources.is_own(model)):
        raise InputError(f"The run in {giver} is of {config.model}, and not of {model}.")
    names = (*_HANDED_ON, *(_OF_OWN_MODELS if is_own else _OF_THE_ZOO))
    defaults = {name: value for name in names if (value := getattr(config, name)) is not None}
    if config.task == "classification" and config.pixel_scale is None:
        defaults["pixel_scale"] = _pixel_scale_in(giver / _IMAGES)
    if exists(giver / _VOCABULARY):
        defaults["vocabulary"] = str(giver / _VOCABULARY)
    return {**defaults, "fine_tune": source, "progressive_resizing": False}


def _pixel_scale_in(path: Location) -> str:
    """The scale that a run chose for itself: the nearest, since a grey model's is a blend."""
    try:
        transform = record.read_json(path)["transform"]
        found = transform["mean"][1], transform["std"][1]
        return min(PIXEL_SCALES, key=lambda n: math.dist(found, [v[1] for v in PIXEL_SCALES[n]]))
    except (LookupError, TypeError) as error:
        raise InputError(f"{path}: it lacks the transform.") from error
