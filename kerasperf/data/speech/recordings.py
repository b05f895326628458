"""A manifest's clips, checked by their headers."""

import collections
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kerasperf.data.speech import audio
from kerasperf.data.speech.audio import SLACK_SECONDS, BrokenAudio, Span
from kerasperf.data.speech.entries import Entry
from kerasperf.data.speech.manifests import read_manifest
from kerasperf.data.tables import Hints
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.copies import cached_all
from kerasperf.runtime.storage.paths import PathLike, checked, is_url

_FETCHING_THREADS = 8
_LISTED_IN_ERROR = 200
_LISTED_IN_NOTICE = 5


class Recordings:
    """The clips of a manifest, or of a Common Voice, LibriSpeech, LJSpeech or Kaldi folder.

    Every file is measured, as a rule without being decoded. Files in a store are first copied to
    the local disk, as far as there is room.

    Args:
        manifest: A CSV, TSV, JSON Lines or JSON array file, which may be compressed, or a folder.
        held_out: Of data with several splits, read the one to score on, not the training one.
        columns: The names of the audio's column and the text's, where they cannot be told.
        encoding: That of a manifest with no byte-order mark; by default UTF-8.

    Attributes:
        name: The manifest's path.
        seconds: Each clip's length.
        digest: Tells apart other transcripts or lengths, but not the same data in another folder.

    Raises:
        InputError: The manifest cannot be read, or files are missing or broken. The message
            names each with its line.
    """

    def __init__(
        self,
        manifest: PathLike,
        *,
        held_out: bool = False,
        columns: str | Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        audio.require_libraries()
        self.name = checked(manifest)
        self._entries = entries = read_manifest(self.name, Hints.of(encoding, columns), held_out)
        self._origin = "" if os.path.isabs(self.name) else os.getcwd()
        self._files = cached_all([entry.path for entry in entries])
        self._spans = np.zeros((len(entries), 3), np.int64)
        self._seeks = np.ones(len(entries), bool)
        divided = collections.Counter(entry.path for entry in entries if entry.offset is not None)
        read_header = functools.lru_cache(1024)(audio.read_header)
        fetched = _headers_in_store(self._files)
        causes, misstated, cut = {}, [], []
        digest = hashlib.sha256()
        for clip, entry in enumerate(entries):
            channel = "" if entry.channel is None else entry.channel
            digest.update(f"{entry.text!a}{channel}\n".encode())
            try:
                span = fetched.get(file := self._files[clip]) or read_header(file)
                if divided[entry.path] == 1 and _is_cut_already(span, entry):
                    cut.append(clip)
                elif entry.path in divided:
                    span = _part(span, entry)
                elif entry.duration and abs(entry.duration - span.seconds) > SLACK_SECONDS:
                    misstated.append(clip)
                self._spans[clip], self._seeks[clip] = span[:3], span.seeks
            except BrokenAudio as error:
                causes[clip] = str(error)
        self.refuse(
            list(causes), "cannot be read", "Repair the files or remove the lines.", causes.get
        )
        self.mention(misstated, "differ from their `duration`; with no `offset`, all is read")
        self.mention(cut, "are as long as from their `start` to their `end`, and are read whole")
        self.mention(
            _sharing_a_file(entries, divided),
            "have the file of another line with other text, and no `start` and `end`; each is "
            "paired with the whole file",
        )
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
        start, samples, own_rate = self._spans[clip].tolist()
        span = Span(start, samples, own_rate, bool(self._seeks[clip]), self._entries[clip].channel)
        try:
            return audio.decode(path, span, rate)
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


def _sharing_a_file(entries: Sequence[Entry], divided: Container[str]) -> list[int]:
    """Segments, most likely, whose times stand in columns of names that are not known."""
    order = np.argsort(
        np.fromiter((hash(entry.path) for entry in entries), np.int64), kind="stable"
    )
    return sorted(
        int(clip)
        for earlier, clip in itertools.pairwise(order)
        if (one := entries[earlier]).path == (other := entries[clip]).path
        and (one.text != other.text and one.channel == other.channel and one.path not in divided)
    )


def _is_cut_already(whole: Span, entry: Entry) -> bool:
    """Some corpora publish the clips, and their times in recordings that they do not publish."""
    fits = abs((entry.duration or 0) - whole.seconds) <= SLACK_SECONDS
    return entry.may_be_cut and fits and (entry.offset or 0) > SLACK_SECONDS


def _part(whole: Span, entry: Entry) -> Span:
    offset = entry.offset or 0.0
    end = offset + entry.duration if entry.duration else whole.seconds
    if end > whole.seconds + SLACK_SECONDS or 0 < offset >= whole.seconds:
        raise BrokenAudio(
            f"it is {whole.seconds:.2f} s long, but the clip reaches {max(offset, end):.2f} s"
        )
    start = round(offset * whole.rate)
    samples = min(round((end - offset) * whole.rate), whole.samples - start)
    return whole._replace(start=start, samples=samples)
