"""The settings of a stored run, finished or not, and those it hands on. Imports no backend."""

from typing import Any

from kerasperf.analysis import record
from kerasperf.models import registry
from kerasperf.runs import presets, results
from kerasperf.runs.config import RunConfig
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, absolute, exists, location

# What the weights were trained for, and so what a run that starts from them keeps by default.
_HANDED_ON = ("image_size", "data_format", "sharing", "alphabet", "conv_layout", "pixel_scale")
_VOCABULARY = "vocabulary.model"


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


def for_fine_tuning(source: str, folder: str | None) -> dict[str, Any]:
    """The default flags of a run in `folder` that starts from the weights of the run `source`."""
    giver, source = location(source), absolute(source)
    if folder is not None and absolute(folder) == source:
        raise InputError(
            "--fine_tune starts a new run, so give it another --results_dir. To make a run "
            "longer, leave --fine_tune out and raise --epochs or --steps."
        )
    if folder is not None and results.has_trained(own := location(folder)):
        giver = own if results.begun(own).get("fine_tune") == source else giver  # which may be gone
    config = read(giver)
    defaults = {name: value for name in _HANDED_ON if (value := getattr(config, name)) is not None}
    if config.model in registry.MODELS:  # code of the user's own is named by the user alone
        defaults["model"] = config.model
    if exists(giver / _VOCABULARY):
        defaults["vocabulary"] = str(giver / _VOCABULARY)
    return {**defaults, "fine_tune": source, "progressive_resizing": False}
