"""What a manifest says of one clip, under whichever names it uses."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import checked, is_url

MAX_TRANSCRIPT_CHARACTERS = 10_000

# Each field's names, the preferred first.
_NAMES = {
    "path": (
        *("wavfilename", "audiofilepath", "fname", "audiopath", "wavpath", "audiofile"),
        *("filepath", "filename", "path", "file", "audio", "wav"),
    ),
    "text": ("transcript", "text", "transcription", "sentence"),
    "offset": ("offset",),
    "duration": ("duration",),
    "files": ("files",),
    "speed": ("speed",),
}
_SPELLING = re.compile(r"[\W_]")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")


class Entry(NamedTuple):
    """A clip, and the line of `source` that lists it. `offset` and `duration` are in seconds."""

    source: str
    line: int
    path: str
    text: str
    offset: float | None = None
    duration: float | None = None

    @property
    def where(self) -> str:
        return f"{self.source}, line {self.line}"


def find_fields(names: Iterable[str]) -> dict[str, list[int]]:
    """For each field among `names`, whatever their case and spacing, the places of its name."""
    plain = [_SPELLING.sub("", name).lower() for name in names]
    best = {field: next((n for n in known if n in plain), None) for field, known in _NAMES.items()}
    return {
        field: [place for place, other in enumerate(plain) if other == name]
        for field, name in best.items()
        if name
    }


def make_entry(source: str, line: int, values: Mapping[str, Any]) -> Entry:
    """Checks the fields' values. A relative path starts at the folder of `source`."""
    where = f"{source}, line {line}"
    path, text = values.get("path"), values.get("text")
    if not isinstance(path, str) or not path.strip():
        raise InputError(f"{where}: no audio file is named (`wav_filename` or `audio_filepath`).")
    if not isinstance(text, str):
        found = "" if text is None else f" Received: {text!r:.60}."
        raise InputError(f"{where}: there is no text for `transcript` or `text`.{found}")
    if len(text) > MAX_TRANSCRIPT_CHARACTERS:
        raise InputError(
            f"{where}: the transcript has over {MAX_TRANSCRIPT_CHARACTERS:,} characters."
        )
    offset = _seconds(values.get("offset"), "offset", where)
    try:
        duration = _seconds(values.get("duration"), "duration", where)
    except InputError:
        if offset is not None:
            raise
        duration = None  # a whole file's header gives it
    try:
        path = _located(os.path.dirname(source), path)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return Entry(source, line, path, text, offset, duration)


def _located(folder: str, name: str) -> str:
    name = name.strip()
    if is_url(name):
        return checked(name)
    if is_url(folder) and not name.startswith(("/", "~/")):  # a store knows no `..`
        scheme, _, path = os.path.join(folder, name.replace("\\", "/")).partition("://")
        return f"{scheme}://{os.path.normpath(path)}"
    path = os.path.join(folder, os.path.expanduser(name) if name.startswith("~/") else name)
    if "\\" in name and not os.path.exists(path):
        return os.path.join(folder, name.replace("\\", "/"))
    return path


def _seconds(value: Any, field: str, where: str) -> float | None:
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    try:
        seconds = float(text if _THOUSANDS_OR_DECIMALS.fullmatch(text) else text.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise InputError(
            f"{where}: `{field}` must be a number of seconds, written like 1234.5. "
            f"Received: {value!r:.60}."
        )
    return seconds
