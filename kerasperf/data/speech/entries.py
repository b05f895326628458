"""What a manifest says of one clip, under whichever names it uses."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kerasperf.data import split_column
from kerasperf.data.speech.audio import SLACK_SECONDS
from kerasperf.data.tables import Hints, plain_name
from kerasperf.data.walking import located
from kerasperf.runtime.errors import InputError

MAX_TRANSCRIPT_CHARACTERS = 10_000


def _spellings(words: Sequence[str], units: Sequence[str]) -> tuple[str, ...]:
    before = ("", "segment", "seg", "clip", "audio", "utterance", "utt", "time", "t")
    return tuple(map("".join, itertools.product(before, words, ("", "time"), units)))


_START, _END = ("start", "begin", "onset", "offset"), ("end", "stop")
_SECONDS, _MILLI = ("", "s", "sec", "secs", "second", "seconds"), ("ms", "msec", "milliseconds")
# Each field's names, the preferred first.
_NAMES = {
    "path": (
        *("wavfilename", "audiofilepath", "fname", "audiopath", "wavpath", "audiofile"),
        *("filepath", "filename", "path", "file", "audio", "wav"),
    ),
    "text": ("transcript", "text", "transcription", "sentence"),
    "offset": ("offset",),
    "duration": _spellings(["duration"], _SECONDS),
    "start": tuple(name for name in _spellings(_START, _SECONDS) if name != "offset"),
    "end": _spellings(_END, _SECONDS),
    "duration_ms": _spellings(["duration"], _MILLI),
    "start_ms": _spellings(_START, _MILLI),
    "end_ms": _spellings(_END, _MILLI),
    "in_samples": _spellings(_START + _END, ("sample", "samples", "frame", "frames")),
    "files": ("files",),
    "speed": ("speed",),
}
TIMES = ("offset", "duration", "start", "end")  # in seconds
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2},\d{3}")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")


@dataclasses.dataclass(slots=True)
class Entry:
    """A clip, and the line of `source` that lists it.

    Attributes:
        offset, duration: In seconds.
        may_be_cut: Whether they may tell where in a longer recording the file was cut from.
        channel: The one to read, from 0; by default, their mean.
        split: The name of the manifest's column of splits, and the clip's value in it.
    """

    source: str
    line: int
    path: str
    text: str
    offset: float | None = None
    duration: float | None = None
    may_be_cut: bool = False
    channel: int | None = None
    split: tuple[str | None, object] = (None, None)

    @property
    def where(self) -> str:
        return f"{self.source}, line {self.line}"


def find_fields(names: Sequence[str], hints: Hints) -> dict[str, list[int]]:
    """For each field among `names`, whatever their case and spacing, the places of its name."""
    plain = list(map(plain_name, names))
    present = set(plain)
    best = {
        field: next((n for n in known if n in present), None) for field, known in _NAMES.items()
    }
    fields = {
        field: [place for place, other in enumerate(plain) if other == name]
        for field, name in best.items()
        if name
    }
    if hints.columns:
        fields = {field: at for field, at in fields.items() if field not in ("path", "text")}
        for field, place in zip(("path", "text"), hints.places(names) or (), strict=False):
            fields[field] = [place]
    taken = [*fields.get("path", ()), *fields.get("text", ())]
    if (split := split_column.find(names, taken)) is not None:
        fields["split"] = [split]
    return fields


def make_entry(
    source: str, line: int, values: Mapping[str, Any], folder: str | None = None
) -> Entry:
    """Checks the fields' values. A relative path starts at `folder`, or at that of `source`."""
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
    try:
        path = located(os.path.dirname(source) if folder is None else folder, path)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    split = values.get("split", (None, None))
    return Entry(source, line, path, text, *_times(values, where), split=split)


def _times(values: Mapping[str, Any], where: str) -> tuple[float | None, float | None, bool]:
    """An entry's `offset`, `duration` and `may_be_cut`."""
    offset = seconds_in(values, "offset", where)
    start = offset if offset is not None else seconds_in(values, "start", where)
    try:
        duration = seconds_in(values, "duration", where)
    except InputError:
        if start is not None:
            raise
        duration = None  # a whole file's header gives it
    if offset is not None and duration is not None:
        return offset, duration, False
    if offset is not None and seconds_in(values, "start", where) not in (None, offset):
        raise InputError(
            f"{where}: `offset` is where a clip begins, but another column gives another start. "
            "If `offset` is where it ends, name it `end`."
        )
    end = seconds_in(values, "end", where)
    if end is None:
        if start is None and str(values.get("in_samples") or "").strip():
            raise InputError(
                f"{where}: the clip's place is given in samples or frames. Give `start` and `end` "
                "in seconds."
            )
        return start, duration, start is not None and offset is None
    start = start or 0.0
    if end <= start:
        raise InputError(f"{where}: `end` is {end:g} s, which is not after `start`, {start:g} s.")
    if duration and abs(end - start - duration) > SLACK_SECONDS:
        raise InputError(
            f"{where}: from `start` to `end` is {end - start:g}, but `duration` is {duration:g}. "
            "All three must be the clip's, in seconds. Rename a column that is something else."
        )
    return start, end - start, offset is None


def seconds_in(values: Mapping[str, Any], field: str, where: str) -> float | None:
    """Reads 62.5, 62,5 and 01:02.5, or else the field's milliseconds."""
    for name, unit in ((field, 1), (f"{field}_ms", 1000)):
        value = values.get(name)
        if isinstance(value, list | dict) and field != "offset":  # such as each word's `starts`
            continue
        if text := "" if value is None else str(value).strip():
            try:
                if clock := _CLOCK.fullmatch(text):
                    parts = [float(part.replace(",", ".")) for part in clock.groups("0")]
                    seconds = 3600 * parts[0] + 60 * parts[1] + parts[2]
                else:
                    is_unclear = _THOUSANDS_OR_DECIMALS.fullmatch(text)
                    seconds = float(text if is_unclear else text.replace(",", ".")) / unit
            except ValueError:
                seconds = math.nan
            if not 0 <= seconds < 1e9:
                raise InputError(
                    f"{where}: `{name}` must be a number of {'milli' * (unit > 1)}seconds, written "
                    f"like 1234.5. Received: {value!r:.60}."
                )
            return seconds
    return None
