"""Prints each recording's transcript: `python example.py AUDIO...`"""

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
ONLY_AUDIO = {"format_whitelist": "wav,w64,flac,ogg,mp3,aiff,au,caf,nistsphere,mov,matroska,aac"}
predict = runtime.load(FOLDER)


def read(path: str) -> tuple[np.ndarray, int]:
    """The mean of a file's channels, and its rate."""
    with open(path, "rb") as file, av.open(file, "r", container_options=ONLY_AUDIO) as container:
        stream, to_floats = container.streams.audio[0], av.AudioResampler("fltp")
        frames = (part for frame in container.decode(stream) for part in to_floats.resample(frame))
        parts = [frame.to_ndarray().mean(axis=0) for frame in frames]
        return np.concatenate([*parts, []]), stream.rate


def transcribe(waveform: np.ndarray, rate: int) -> str:
    """Takes one channel at any loudness, with `rate` samples a second."""
    waveform = np.asarray(waveform, np.float32)
    if rate != SETTINGS["rate"]:
        waveform = soxr.resample(waveform, rate, SETTINGS["rate"])
    found = predict(waveform=waveform)
    if "transcript" in found:
        return bytes(found["transcript"]).decode()
    from ctc_search import prefix_search  # of the formats, only a SavedModel holds a beam search

    alphabet = json.loads((FOLDER / "assets.extra/speech.json").read_bytes())["alphabet"]
    labels = prefix_search(found["logits"], SETTINGS["beam_size"])
    return " ".join("".join(alphabet[label] for label in labels).split())


if __name__ == "__main__":
    for path in sys.argv[1:] or sys.exit(__doc__):
        print(f"{path}\t{transcribe(*read(path))}")
