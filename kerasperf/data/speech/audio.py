"""Reads audio files, whatever their names, as one channel at one rate."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kerasperf.runtime.errors import import_extra
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.paths import is_url, status

MAX_SECONDS = 120
MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64
SLACK_SECONDS = 0.1  # by which a stated length may be off: it is rounded, or an MP3's estimate

# With one of these a file is meant as audio. The last are here to be named as unread.
SUFFIXES = (
    *(".flac", ".wav", ".wave", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc"),
    *(".au", ".caf", ".sph", ".w64", ".rf64", ".m4a", ".aac", ".wma", ".webm", ".amr"),
)

_BLOCK_SAMPLES = 1 << 20
# libsndfile reads what is left of a cut file, and tells of the loss in its log alone.
_CUT = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_STREAMED_BYTES = 0x7F00_0000  # a program that writes to a pipe puts a size above this


class BrokenAudio(Exception):
    """One file cannot be used. The message is the cause, without the file's name."""


class Span(NamedTuple):
    """Samples of a file, at the file's own rate."""

    start: int
    samples: int
    rate: int

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


def read_header(path: str) -> Span:
    """The whole of a file, which is not decoded."""
    with _opened(path) as file:
        cut = _CUT.search(file.extra_info)
        if cut and int(cut[2]) + 1 < int(cut[1]) < _STREAMED_BYTES:
            raise BrokenAudio(f"it is cut short, with {cut[2]} of its {cut[1]} bytes of audio")
        if not 0 <= file.frames < 2**48:
            raise BrokenAudio("its header does not give its length; encode it again")
        return Span(0, file.frames, file.samplerate)


def resampled_length(samples: Any, rate: Any, new_rate: Any) -> Any:
    """How many samples `decode` gives. Takes numbers or arrays."""
    return np.rint(samples / rate * new_rate).astype(np.int64)


def decode(path: str, span: Span, rate: float) -> np.ndarray:
    """The mean of the channels as float32, resampled to `rate`."""
    signal = np.zeros(span.samples, np.float32)
    with _opened(path) as file, np.errstate(all="ignore"):
        if file.samplerate != span.rate:
            raise BrokenAudio("it has changed since its header was checked")
        if span.start:
            file.seek(span.start)
        done, weight = 0, np.float32(1 / file.channels)
        while done < span.samples:
            count = min(span.samples - done, _BLOCK_SAMPLES // file.channels)
            block = file.read(count, "float32", always_2d=True)
            if not len(block):
                break
            for channel in block.T:
                signal[done : done + len(block)] += channel * weight
            done += len(block)
    if span.samples - done > SLACK_SECONDS * span.rate:
        raise BrokenAudio(f"it is cut short, at {done / span.rate:.2f} of {span.seconds:.2f} s")
    if rate != span.rate:
        resampled = _library("soxr").resample(signal, span.rate, rate)
        signal = np.zeros(resampled_length(span.samples, span.rate, rate), np.float32)
        signal[: len(resampled)] = resampled[: len(signal)]
    if not np.isfinite(signal).all():
        raise BrokenAudio("it has samples that are not finite")
    return signal


def require_libraries() -> None:
    """Raises `InputError` now, rather than in a pipeline's thread, if one is not installed."""
    _library("soundfile")
    _library("soxr")


def _library(name: str) -> Any:
    return import_extra(name, "speech", "Reading audio")


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    soundfile = _library("soundfile")
    try:
        found = status(path)
        if not stat.S_ISREG(found.st_mode):
            raise BrokenAudio("it is not a regular file")
        if not found.st_size:
            raise BrokenAudio("it is empty")
        with local_copy(path) if is_url(path) else contextlib.nullcontext(path) as local:
            descriptor = os.open(local, os.O_RDONLY)
    except FileNotFoundError:
        raise BrokenAudio("it does not exist") from None
    except (OSError, ValueError) as error:
        raise BrokenAudio(f"it cannot be opened ({getattr(error, 'strerror', error)})") from None
    try:
        # Given a name, soundfile would go by its suffix. It closes the descriptor, even on failure.
        with soundfile.SoundFile(descriptor) as file:
            if not MIN_RATE <= file.samplerate <= MAX_RATE:
                raise BrokenAudio(
                    f"its rate is {file.samplerate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}"
                )
            if file.channels > MAX_CHANNELS:
                raise BrokenAudio(f"it has {file.channels} channels; the limit is {MAX_CHANNELS}")
            yield file
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise BrokenAudio(f"it cannot be read as audio ({cause})") from None
