"""Prints each recording's transcript: `python example.py AUDIO...`"""

import itertools
import json
import sys
from pathlib import Path

import av
import numpy as np
import runtime
import soxr

FOLDER = Path(__file__).parent
SETTINGS = json.loads((FOLDER / "assets.extra/export.json").read_bytes())
# FFmpeg also reads playlists, which would have it open other files and hosts.
ONLY_AUDIO = {
    "format_whitelist": "wav,w64,flac,ogg,mp3,aiff,au,caf,nistsphere,mov,matroska,aac,asf,amr,voc,"
    "ircam,wv,ape,shn,iff,avr,pvf,sds,wve"
}
predict = runtime.load(FOLDER)


def read(path: str) -> tuple[np.ndarray, int]:
    """The mean of a file's channels at the model's rate, and that rate."""
    rate, blocks, end = SETTINGS["rate"], [], 0.0
    with (
        open(path, "rb") as file,
        av.open(file, "r", container_options=ONLY_AUDIO, metadata_errors="ignore") as container,
    ):
        stream, kind = container.streams.audio[0], container.format.name.partition(",")[0]
        tick = float(stream.time_base or 0)
        for packet in container.demux(stream):
            seconds = (packet.duration or 0) * tick
            if packet.pts is not None:
                end = (packet.pts - (stream.start_time or 0)) * tick + seconds
            try:
                blocks += [(frame.sample_rate, one_channel(frame)) for frame in packet.decode()]
            except av.InvalidDataError:
                if kind != "mp3":  # where joined files have tags between them
                    raise
                blocks.append((stream.rate, np.zeros(round(seconds * stream.rate), np.float32)))
        if kind == "ogg":
            end = (stream.duration or 0) * tick
    parts = [np.zeros(0, np.float32)]
    for own, group in itertools.groupby(blocks, lambda block: block[0]):
        parts.append(np.concatenate([samples for _, samples in group]))
        # The last frame of these is padded, and that silence would change all the features.
        spare = len(parts[-1]) - round(end * own)
        if kind in ("mov", "ogg") and 0 < spare <= len(blocks[-1][1]):
            parts[-1] = parts[-1][:-spare]
        parts[-1] = parts[-1] if own == rate else soxr.resample(parts[-1], own, rate)
    return np.concatenate(parts), rate


def one_channel(frame: av.AudioFrame) -> np.ndarray:
    values = frame.to_ndarray()
    values = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    full = 1 if values.dtype.kind == "f" else 2 ** (8 * values.dtype.itemsize - 1)
    return (values.mean(axis=0) / full - (values.dtype.kind == "u")).astype(np.float32)


def transcribe(waveform: np.ndarray, rate: int) -> str:
    """Takes one channel at any loudness, with `rate` samples a second."""
    waveform = np.asarray(waveform, np.float32)
    if waveform.ndim != 1:
        raise ValueError(f"Give one channel, such as their mean. Received: {waveform.shape}.")
    if rate != SETTINGS["rate"]:
        waveform = soxr.resample(waveform, rate, SETTINGS["rate"])
    found = predict(waveform=waveform)
    if "transcript" in found:
        return bytes(found["transcript"]).decode()
    from ctc_search import prefix_search  # of the formats, only a SavedModel holds a beam search

    alphabet = json.loads((FOLDER / "assets.extra/speech.json").read_bytes())["alphabet"]
    labels = prefix_search(found["logits"], SETTINGS["beam_size"])
    return " ".join("".join(alphabet[label] for label in labels).split())


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


if __name__ == "__main__":
    for path in sys.argv[1:] or sys.exit(__doc__):
        print(printable(path), printable(transcribe(*read(path))), sep="\t")
