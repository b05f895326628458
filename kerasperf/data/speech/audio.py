"""Reads audio files, whatever their names, as one channel at one rate."""

import contextlib
import itertools
import os
import re
import stat
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kerasperf.data.speech.joined import Part, Window, find_parts
from kerasperf.runtime.errors import import_extra
from kerasperf.runtime.storage.copies import local_copy
from kerasperf.runtime.storage.paths import is_url, status

MAX_SECONDS = 120
MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_CHANNELS = 64
SLACK_SECONDS = 0.1  # by which a stated length may be off: it is rounded, or counts padding

# With one of these a file is meant as audio, even a broken one.
SUFFIXES = (
    *(".flac", ".wav", ".wave", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc"),
    *(".au", ".caf", ".sph", ".w64", ".rf64", ".m4a", ".aac", ".wma", ".webm", ".amr"),
)

_OPTIONS = {
    # FFmpeg also reads playlists, which would have it open other files and hosts.
    "format_whitelist": "wav,w64,flac,ogg,mp3,aiff,au,caf,nistsphere,mov,matroska,aac,asf,amr,voc,"
    "ircam,wv,ape,shn,iff,avr,pvf,sds,wve",
    "max_probe_packets": "1",  # or it searches each WAV for DTS, which takes ten times as long
}
_STREAMED_BYTES = 0x7F00_0000  # a program that writes to a pipe puts a size above this
_PCM_MAGIC = (b"FORM", b".snd", b"NIST", b"RF64")  # other than WAV's
_OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)
_RUN_UP_SECONDS = 0.5  # that a decoder needs, after a seek, to give what it would have anyway
_MOST_LOST = 0.05  # of an MP3, where the tags between joined files do not decode
_TAG = re.compile(rb"(?s)(?:TAG.{125})?ID3[\x02-\x04]\x00.([\x00-\x7f]{4})")  # up to its size


class BrokenAudio(Exception):
    """One file cannot be used. The message is the cause, without the file's name."""


class Span(NamedTuple):
    """Samples of a file, at the file's own rate.

    Attributes:
        seeks: Whether the file's timestamps tell where a sample is. Those of joined files do not.
        channel: The one to read, from 0; by default, their mean.
    """

    start: int
    samples: int
    rate: int
    seeks: bool = True
    channel: int | None = None

    @property
    def seconds(self) -> float:
        return self.samples / self.rate


def read_header(path: str) -> Span:
    """The whole of a file. It is decoded only if neither its header nor its packets tell that."""
    with _descriptor(path) as descriptor:
        with _opened(descriptor) as stream:
            parts = find_parts(descriptor, _format(stream))
            if not parts[1:]:
                return _measured(stream, descriptor, parts[0])
        spans = [_span_of(descriptor, part) for part in parts]
    rate = spans[0].rate
    return Span(0, round(sum(span.seconds for span in spans) * rate), rate, seeks=False)


def _span_of(descriptor: int, part: Part) -> Span:
    with _opened(descriptor, part) as stream:
        return _measured(stream, descriptor, part)


def _measured(stream: Any, descriptor: int, part: Part) -> Span:
    rate, stated, size = _own_rate(stream), _stated_seconds(stream), part[1] - part[0]
    promised = round((stream.bit_rate or 0) * stated / 8)
    if stream.codec_context.name.startswith("pcm_"):
        _check_whole(descriptor, promised, size)
        if stated:
            return Span(0, round(stated * rate), rate)
    if stated and stream.container.format.name == "flac":
        return Span(0, round(stated * rate), rate)
    packets = _Packets(stream)
    kind = _format(stream)
    # An MP3 with no Xing header, or two joined, states only a guess from its first bit rate.
    is_exact = kind in ("mov", "matroska") or (kind == "mp3" and promised > 1.01 * size)
    if is_exact and stated > packets.seconds + SLACK_SECONDS:
        return Span(0, round(stated * rate), rate)  # `decode` says that it is cut short
    if kind == "matroska":  # whose times are rounded to milliseconds
        is_known = packets.seconds > MAX_SECONDS and packets.seeks
    else:
        is_known = abs(stated - packets.seconds) <= SLACK_SECONDS + packets.lead + packets.tail
    if is_known:
        # In an MP3 alone, the last packet's duration counts its padding.
        seconds = stated if kind == "ogg" else packets.seconds - packets.tail * (kind == "mp3")
        return Span(0, max(0, round((seconds - packets.lead) * rate)), rate, packets.seeks)
    with _opened(descriptor, part) as again:
        seconds = sum(frame.samples / frame.sample_rate for frame in _frames(again))
    return Span(0, round(seconds * rate), rate, packets.seeks)


def resampled_length(samples: Any, rate: Any, new_rate: Any) -> Any:
    """How many samples `decode` gives. Takes numbers or arrays."""
    return np.rint(samples / rate * new_rate).astype(np.int64)


def decode(path: str, span: Span, rate: float) -> np.ndarray:
    """One channel as float32, resampled to `rate`."""
    pieces, seconds = [], 0.0
    with _descriptor(path) as descriptor, np.errstate(all="ignore"):
        every = _blocks_of_parts(descriptor, span)
        for own, blocks in itertools.groupby(every, lambda block: block[0]):
            piece = np.concatenate([samples for _, samples in blocks])  # joined files may differ
            seconds += len(piece) / own
            pieces.append(piece if own == rate else _library("soxr").resample(piece, own, rate))
    if span.seconds - seconds > SLACK_SECONDS:
        raise BrokenAudio(f"it is cut short, at {seconds:.2f} of {span.seconds:.2f} s")
    length = int(resampled_length(span.samples, span.rate, rate))
    signal = np.concatenate([*pieces, np.zeros(0, np.float32)])[:length]
    if not np.isfinite(signal).all():
        raise BrokenAudio("it has samples that are not finite")
    return np.pad(signal, (0, length - len(signal)))


def require_libraries() -> None:
    """Raises `InputError` now, rather than in a pipeline's thread, if one is not installed."""
    _library("av")
    _library("soxr")


def _library(name: str) -> Any:
    return import_extra(name, "speech", "Reading audio")


class _Packets:
    """What a stream's packets tell without being decoded.

    Attributes:
        seconds: Their length.
        lead, tail: The seconds of it that are the encoder's padding.
        seeks: Whether their timestamps agree with that length.
    """

    def __init__(self, stream: Any) -> None:
        ticks, lead, tail, first, end = 0, 0, 0, None, 0
        for packet in stream.container.demux(stream):
            if not packet.size:
                continue
            duration = packet.duration or 0
            ticks += duration - 2**32 * (duration >= 2**31)  # a short Ogg's last can be negative
            first, end = packet.pts if first is None else first, (packet.pts or 0) + duration
            if packet.has_sidedata("skip_samples"):
                before, after = struct.unpack_from("<2I", packet.get_sidedata("skip_samples"))
                lead, tail = lead + before, tail + after
        self.seconds = float(ticks * stream.time_base)
        self.lead, self.tail = lead / stream.rate, tail / stream.rate
        self.seeks = abs((end - (first or 0) - ticks) * stream.time_base) <= SLACK_SECONDS / 10


def _format(stream: Any) -> str:
    return stream.container.format.name.partition(",")[0]


def _stated_seconds(stream: Any) -> float:
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    container = stream.container
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _own_rate(stream: Any) -> int:
    """Opus always decodes at 48 kHz. Its header has the rate of what was encoded."""
    head = stream.codec_context.extradata or b""
    if not head.startswith(b"OpusHead"):
        return stream.rate
    encoded = int.from_bytes(head[12:16], "little") or stream.rate
    return next((rate for rate in _OPUS_RATES if rate >= encoded), stream.rate)


def _check_whole(descriptor: int, promised: int, size: int) -> None:
    """For PCM. FFmpeg passes what is left of a cut WAV off as the whole."""
    magic, place = os.pread(descriptor, 4, 0), 12
    if magic in _PCM_MAGIC and magic in os.pread(descriptor, 2**16, max(4, promised)):
        raise BrokenAudio("it is several files end to end; join them with sox")
    while magic == b"RIFF" and place + 8 <= size:
        name, length = struct.unpack("<4sI", os.pread(descriptor, 8, place))
        if name == b"data":
            promised, size = length, size - place - 8
            end = 8 + int.from_bytes(os.pread(descriptor, 4, 4), "little")
            if os.pread(descriptor, 4, end) == b"RIFF":
                raise BrokenAudio("it is several WAV files end to end; join them with sox")
            break
        place += 8 + length + length % 2
    if size + 1 < promised < _STREAMED_BYTES:
        raise BrokenAudio(f"it is cut short, with {size} of its {promised} bytes of audio")


def _frames(stream: Any) -> Iterator[Any]:
    damaged = _library("av").InvalidDataError
    is_mp3, lost, tag_end = stream.container.format.name == "mp3", 0, 0
    for packets, packet in enumerate(stream.container.demux(stream)):
        # The tag of a joined file may hold a picture, in which FFmpeg finds false frames.
        if is_mp3 and packet.size and (tag := _TAG.match(bytes(packet))):
            size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[1])))
            tag_end = (packet.pos or 0) + tag.end() + size
        if packet.size and (packet.pos or 0) < tag_end:
            yield _silence(stream, packet)
            continue
        try:
            yield from packet.decode()
        except damaged:
            lost += 1
            if not is_mp3 or lost > 2 + _MOST_LOST * packets:
                raise
            yield _silence(stream, packet)


def _silence(stream: Any, packet: Any) -> Any:
    """A frame in place of `packet`, so that what follows keeps its time."""
    samples = round((packet.duration or 0) * stream.time_base * stream.rate)
    zeros = np.zeros((1, max(1, samples)), np.float32)
    frame = _library("av").AudioFrame.from_ndarray(zeros, "flt", "mono")
    frame.sample_rate, frame.pts = stream.rate, packet.pts
    return frame


def _blocks_of_parts(descriptor: int, span: Span) -> Iterator[tuple[int, np.ndarray]]:
    """As `_blocks`, from each of the joined files that `span` reaches."""
    with _opened(descriptor) as stream:
        if _own_rate(stream) != span.rate:
            raise BrokenAudio("it has changed since its header was checked")
        parts = [] if span.seeks else find_parts(descriptor, _format(stream))
        if not parts[1:]:
            yield from _blocks(stream, span)
            return
    start = span.start / span.rate  # from the start of the part
    for part in parts:
        whole = _span_of(descriptor, part)
        first = max(0, round(start * whole.rate))
        if (last := min(whole.samples, round((start + span.seconds) * whole.rate))) < 0:
            return
        if first < last:
            with _opened(descriptor, part) as stream:
                own = whole._replace(start=first, samples=last - first, channel=span.channel)
                yield from _blocks(stream, own)
        start -= whole.seconds


def _blocks(stream: Any, span: Span) -> Iterator[tuple[int, np.ndarray]]:
    """The samples of `span`, a frame at a time, each with its rate."""
    start, place = span.start / span.rate, 0.0
    end, origin = start + span.seconds, stream.start_time or 0
    if has_sought := span.seeks and start > 2 * _RUN_UP_SECONDS:
        ticks = int((start - _RUN_UP_SECONDS) / stream.time_base)
        stream.container.seek(origin + ticks, stream=stream)
    for frame in _frames(stream):
        own = frame.sample_rate
        if has_sought and place < start - _RUN_UP_SECONDS / 2:
            place = float(((frame.pts or 0) - origin) * stream.time_base)
            if place > start:
                raise BrokenAudio(f"it cannot be read from {start:.2f} s on; encode it again")
        first, last = round((start - place) * own), round((end - place) * own)
        if first < frame.samples and last > 0:
            yield own, _one_channel(frame, span.channel)[max(first, 0) : last]
        if last <= frame.samples:
            return
        place += frame.samples / own


def _one_channel(frame: Any, channel: int | None) -> np.ndarray:
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if channel is not None:
        if channel >= len(values):
            raise BrokenAudio(f"it has {len(values)} channels, and number {channel + 1} is wanted")
        values = values[channel : channel + 1]
    full = 1 if values.dtype.kind == "f" else 2 ** (8 * values.dtype.itemsize - 1)
    centred = values.astype(np.float32) - np.float32(full * (values.dtype.kind == "u"))
    return np.asarray((centred * np.float32(1 / (full * len(values)))).sum(axis=0))


@contextlib.contextmanager
def _descriptor(path: str) -> Iterator[int]:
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
        yield descriptor
    except OSError as error:
        raise BrokenAudio(f"it cannot be read as audio ({error.strerror})") from None
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _opened(descriptor: int, part: Part | None = None) -> Iterator[Any]:
    """Yields the first audio stream of a file, or of a part of it."""
    av = _library("av")
    try:
        # Given a name, FFmpeg would go by its suffix, or take it for a URL.
        with (
            Window(descriptor, part or (0, os.fstat(descriptor).st_size)) as file,
            av.open(file, container_options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            stream = next(iter(container.streams.audio), None)
            if stream is None or stream.codec_context is None:
                raise BrokenAudio("it cannot be read as audio (it has no sound in a known codec)")
            if not MIN_RATE <= stream.rate <= MAX_RATE:
                raise BrokenAudio(
                    f"its rate is {stream.rate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}"
                )
            if stream.channels > MAX_CHANNELS:
                raise BrokenAudio(f"it has {stream.channels} channels; the limit is {MAX_CHANNELS}")
            stream.codec_context.thread_count = 1  # clips are decoded side by side already
            yield stream
    except av.FFmpegError as error:
        raise BrokenAudio(f"it cannot be read as audio ({error.strerror})") from None
