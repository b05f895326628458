"""A manifest's clips, checked by their headers."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kerasperf.data.speech import audio
from kerasperf.data.speech.audio import SLACK_SECONDS, BrokenAudio, Span
from kerasperf.data.speech.entries import Entry
from kerasperf.data.speech.manifests import read_manifest
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.copies import cached_all
from kerasperf.runtime.storage.paths import PathLike, checked, is_url

_FETCHING_THREADS = 8
_LISTED_IN_ERROR = 200
_LISTED_IN_NOTICE = 5


class Recordings:
    """The clips of a CSV, JSON Lines or JSON array manifest, or of a LibriSpeech folder.

    Every file's header is read, and no audio. Files in a store are first copied to the local disk,
    as far as there is room.

    Attributes:
        name: The manifest's path.
        seconds: Each clip's length.
        digest: Tells apart other transcripts or lengths, but not the same data in another folder.

    Raises:
        InputError: The manifest cannot be read, or files are missing or broken. The message
            names each with its line.
    """

    def __init__(self, manifest: PathLike) -> None:
        audio.require_libraries()
        self.name = checked(manifest)
        self._entries = entries = read_manifest(self.name)
        self._origin = "" if os.path.isabs(self.name) else os.getcwd()
        self._files = cached_all([entry.path for entry in entries])
        self._spans = np.zeros((len(entries), 3), np.int64)
        divided = {entry.path for entry in entries if entry.offset is not None}
        read_header = functools.lru_cache(1024)(audio.read_header)
        fetched = _headers_in_store(self._files)
        causes, misstated = {}, []
        digest = hashlib.sha256()
        for clip, entry in enumerate(entries):
            digest.update(f"{entry.text!a}\n".encode())
            try:
                span = fetched.get(file := self._files[clip]) or read_header(file)
                if entry.path in divided:
                    span = _part(span, entry)
                elif entry.duration and abs(entry.duration - span.seconds) > SLACK_SECONDS:
                    misstated.append(clip)
                self._spans[clip] = span
            except BrokenAudio as error:
                causes[clip] = str(error)
        self.refuse(
            list(causes), "cannot be read", "Repair the files or remove the lines.", causes.get
        )
        self.mention(misstated, "differ from their `duration`; with no `offset`, all is read")
        digest.update(self._spans.tobytes())
        self.digest = digest.hexdigest()
        self.seconds: np.ndarray = self._spans[:, 1] / self._spans[:, 2]

    def __len__(self) -> int:
        return len(self._entries)

    def where(self, clip: int) -> str:
        """A clip's line and file, for messages."""
        entry = self._entries[clip]
        return f"{entry.where}: {entry.path}"

    def text(self, clip: int) -> str:
        """A clip's transcript, as the manifest has it."""
        return self._entries[clip].text

    def samples(self, rate: float) -> np.ndarray:
        """Each clip's length at `rate`."""
        return np.asarray(audio.resampled_length(self._spans[:, 1], self._spans[:, 2], rate))

    def signal(self, clip: int, rate: float) -> np.ndarray:
        """A clip's samples at `rate`, as one channel.

        Raises:
            InputError: The audio behind the header is broken.
        """
        path = file if is_url(file := self._files[clip]) else os.path.join(self._origin, file)
        try:
            return audio.decode(path, Span(*self._spans[clip].tolist()), rate)
        except BrokenAudio as error:
            raise InputError(f"{self.where(clip)}: {error}.") from None

    def refuse(
        self, clips: Sequence[int], fault: str, advice: str, cause: Callable[[int], object]
    ) -> None:
        """Raises one `InputError` that gives each of `clips` a line, if there are any."""
        if clips:
            lines = [f"  {self.where(clip)}: {cause(clip)}" for clip in clips[:_LISTED_IN_ERROR]]
            if len(clips) > len(lines):
                lines.append(f"  and {len(clips) - len(lines):,} more")
            raise InputError("\n".join([f"{self._share(clips)} {fault}. {advice}", *lines]))

    def mention(self, clips: Sequence[int], fact: str) -> None:
        """Counts `clips` in a notice, with the lines of the first, if there are any."""
        if clips:
            first = (self._entries[clip].where for clip in clips[:_LISTED_IN_NOTICE])
            places = "; ".join(where.removeprefix(f"{self.name}, ") for where in first)
            more = "; ..." if len(clips) > _LISTED_IN_NOTICE else ""
            notice(f"{self._share(clips)} {fact} ({places}{more}).")

    def _share(self, clips: Sequence[int]) -> str:
        return f"{self.name}: {len(clips):,} of {len(self):,} clips"


def _headers_in_store(files: Sequence[str]) -> dict[str, Span | None]:
    """Those of the files that have no local copy, read side by side. A broken one has None."""

    def read(url: str) -> Span | None:
        try:
            return audio.read_header(url)
        except BrokenAudio:
            return None

    urls = list(set(filter(is_url, files)))
    with ThreadPoolExecutor(_FETCHING_THREADS) as pool:
        return dict(zip(urls, pool.map(read, urls), strict=True))


def _part(whole: Span, entry: Entry) -> Span:
    offset = entry.offset or 0.0
    end = offset + entry.duration if entry.duration else whole.seconds
    if end > whole.seconds + SLACK_SECONDS or 0 < offset >= whole.seconds:
        raise BrokenAudio(
            f"it is {whole.seconds:.2f} s long, but the clip reaches {max(offset, end):.2f} s"
        )
    start = round(offset * whole.rate)
    samples = min(round((end - offset) * whole.rate), whole.samples - start)
    return Span(start, samples, whole.rate)
