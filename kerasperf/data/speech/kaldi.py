"""Reads a Kaldi data folder: `wav.scp`, `text`, and perhaps `segments`."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from kerasperf.data.speech.entries import Entry, make_entry
from kerasperf.data.tables import MAX_FILE_BYTES
from kerasperf.data.walking import located
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import absolute, exists, is_file, is_url
from kerasperf.runtime.text_files import open_text

RECORDINGS = "wav.scp"

_FILE = r"""(?P<file>"[^"]+"|'[^']+'|[^\s|"'-][^\s|]*)"""
_SOX = r"(?:-R |-[trbce] \S+ )*"
# No command is ever run. These only decode a file, which is then read directly.
_DECODERS = [
    re.compile(rf"(?:\S*/)?{command} ?\|")
    for command in (
        rf"cat {_FILE}",
        rf"flac (?:-[cds]+ |--(?:decode|stdout|silent) )+{_FILE}",
        rf"sph2pipe (?:-f (?:wav|rif) |-p |-c (?P<channel>[12]) )*{_FILE}",
        rf"sox (?:-R |-t (?!raw)\S+ )*{_FILE} {_SOX}-(?: rate \d+k?| channels 1)*",
        rf"ffmpeg (?:-nostdin |-y |-(?:v|loglevel) \S+ )*-i {_FILE} "
        r"(?:-(?:f|ar|ab|ac|acodec|c:a|v|loglevel) \S+ |-vn )*(?:-|pipe:1?)",
    )
]
_LEVELS_TO_RECIPE = 3  # Kaldi's scripts run in the folder above data/train, or above dump/raw/train


class _Line(NamedTuple):
    number: int
    value: str

    def packed(self) -> str:
        """One string takes half the memory, and there is one for each clip."""
        return f"{self.number} {self.value}"

    @classmethod
    def of(cls, packed: str) -> "_Line":
        number, _, value = packed.partition(" ")
        return cls(int(number), value)


def read_kaldi(folder: str, encoding: str | None) -> Iterator[Entry]:
    """Yields a clip for each line of `text`."""
    scp, source, cuts = (os.path.join(folder, name) for name in (RECORDINGS, "text", "segments"))
    recordings = _read(scp, encoding)
    segments = _read(cuts, encoding) if exists(cuts) else None
    unused, base = recordings if segments is None else segments, None
    for name, (line, text) in _lines(source, encoding):
        values, channel = {"text": text}, None
        listed = _take(unused, name, f"{source}, line {line}", scp if segments is None else cuts)
        if segments is not None:
            where = f"{cuts}, line {listed.number}"
            recording, values["offset"], end, channel = _segment(listed.value, where)
            values["end"] = end
            if recording not in recordings:
                raise InputError(f"{where}: {scp} has no recording {recording!r:.80}.")
            listed = _Line.of(recordings[recording])
        values["path"], own = _file_in(listed.value, f"{scp}, line {listed.number}")
        if base is None and not (os.path.isabs(values["path"]) or is_url(values["path"])):
            base = _recipe_folder(folder, values["path"])
        entry = make_entry(source, line, values, base)
        entry.channel = channel if own is None else own
        yield entry
    if unused:
        notice(
            f"{source} has no line for {len(unused):,} clips, such as {next(iter(unused))}, so "
            "they are left out."
        )


def _lines(path: str, encoding: str | None) -> Iterator[tuple[str, _Line]]:
    with open_text(path, encoding, max_bytes=MAX_FILE_BYTES) as text:
        for number, line in enumerate(text.lines(), 1):
            if parts := line.strip().split(maxsplit=1):
                yield parts[0], _Line(number, "".join(parts[1:]))


def _read(path: str, encoding: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, line in _lines(path, encoding):
        if name in found:
            first = _Line.of(found[name]).number
            raise InputError(
                f"{path}, line {line.number}: {name!r:.80} is on line {first} already."
            )
        found[name] = line.packed()
    return found


def _take(lines: dict[str, str], name: str, where: str, path: str) -> _Line:
    if name not in lines:
        raise InputError(f"{where}: {name!r:.80} is not in {path}, or comes here a second time.")
    return _Line.of(lines.pop(name))


def _segment(value: str, where: str) -> tuple[str, str, str, int | None]:
    """Its recording, start, end and channel. An end of -1 is that of the recording."""
    number = r"[\d.]+(?:[eE][-+]?\d+)?"
    found = re.fullmatch(rf"(\S+)\s+({number})\s+(?:-1(?:\.0*)?|({number}))(?:\s+(\d\d?))?", value)
    if not found:
        raise InputError(
            f"{where}: expected a clip, its recording, and its start and end in seconds. "
            f"Found: {value!r:.80}."
        )
    return found[1], found[2], found[3] or "", int(found[4]) if found[4] else None


def _file_in(value: str, where: str) -> tuple[str, int | None]:
    """The file that a line of wav.scp reads, and its channel if it picks one."""
    if value and not value.endswith("|") and not re.search(r"\.ark:\d+$", value):
        return value, None
    for decoder in _DECODERS:
        if found := decoder.fullmatch(" ".join(value.split())):
            channel = found.groupdict().get("channel")
            return found["file"].strip("\"'"), int(channel) - 1 if channel else None
    raise InputError(
        f"{where}: {value!r:.120} is not a file, nor flac, sph2pipe, sox or ffmpeg merely decoding "
        "one. No command is run and no archive is read: write the audio to files, and list those."
    )


def _recipe_folder(folder: str, name: str) -> str:
    """Where relative paths start: the nearest folder, from `folder` up, that has `name`."""
    candidates = [folder, os.path.dirname(absolute(folder))]
    for _ in range(_LEVELS_TO_RECIPE - 1):
        candidates.append(os.path.dirname(candidates[-1]))
    candidates = [path for path in candidates if is_url(path) == is_url(folder)]
    return next((base for base in [*candidates, ""] if is_file(located(base, name))), folder)
