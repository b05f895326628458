"""Stores the features and the alphabet that a model was trained with."""

import dataclasses
import json

from kerasperf.data.speech.alphabet import Alphabet
from kerasperf.data.speech.features import Features
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import written_whole
from kerasperf.runtime.storage.paths import PathLike, checked, location
from kerasperf.runtime.text_files import open_text

FORMAT = 1
_MAX_BYTES = 2**20


def save_settings(path: PathLike, features: Features, alphabet: Alphabet) -> None:
    """Writes every setting as JSON, so that the file does not depend on a recipe's name."""
    settings = {
        "format": FORMAT,
        "features": dataclasses.asdict(features),
        "alphabet": alphabet.characters,
    }
    with written_whole(location(path)) as partial:
        partial.write_text(json.dumps(settings, indent=2) + "\n")


def load_settings(path: PathLike) -> tuple[Features, Alphabet]:
    """Reads what `save_settings` wrote."""
    with open_text(checked(path), max_bytes=_MAX_BYTES) as file:
        text = file.read(_MAX_BYTES)
    try:
        settings = json.loads(text)
        if settings["format"] == FORMAT:
            return Features(**settings["features"]), Alphabet(settings["alphabet"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: the speech settings are damaged: {cause}") from None
    raise InputError(
        f"{path} has format {settings['format']!r:.20}, and this release reads format {FORMAT}. "
        "Upgrade kerasperf."
    )
