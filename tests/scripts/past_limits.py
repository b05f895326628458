"""Gives each reader an input just past its limit, under a cap on memory and CPU time.

Prints, for each row of docs/limits.md, the limit as the code has it and the refusal.
"""

import csv
import json
import os
import resource
import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import soundfile
from PIL import Image

import kerasperf as kp
from kerasperf.analysis import record, runs
from kerasperf.analysis.report import curves, report
from kerasperf.callbacks.timeline import steps
from kerasperf.cli import commands, flagfiles, report_command
from kerasperf.data import images, speech, tables, text
from kerasperf.data.images import pixels, record_labels
from kerasperf.data.speech import alphabet, audio, augmentation, entries
from kerasperf.data.text import corpus, lines, vocabulary
from kerasperf.distribute.launch import launcher
from kerasperf.models import published_files
from kerasperf.runtime import text_files

# Less than the largest inputs would take if they were read or decoded.
EXTRA_BYTES, EXTRA_SECONDS = 200 * 2**20, 10
FEATURES = speech.Features.named("jasper")
CASES = {}


def case(row, limit, attempt):
    CASES[row] = f"{limit:,}" if isinstance(limit, int) else limit, attempt


def mib(count):
    return f"{count >> 20:,} MiB"


def write(name, content, size=None):
    """A file that begins with `content`. Up to `size` it is filled with zeros that take no disk."""
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if size:
        os.truncate(path, size)
    return path


def black_png(side):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    rows = zlib.compress(bytes((1 + -(-side // 8)) * side), 1)
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def classify(path):
    (batch,) = images.images_to_predict(path, images.ImageTransform(size=8), 1)
    return batch.errors[0]


def clip(frames=800, rate=8000, channels=1):
    soundfile.write("clip.wav", np.zeros((frames, channels), "int16"), rate)
    return "clip.wav"


def transcribe(path):
    return next(speech.clips_to_predict(path, FEATURES, 1)).errors[0]


def manifest(path, transcript="a"):
    with open("clips.csv", "w", newline="") as file:
        csv.writer(file).writerows([("wav_filename", "transcript"), (path, transcript)])
    return speech.Recordings("clips.csv")


def read_flags(content, size=None):
    write("empty.flags", "")
    flagfiles.read("--flagfile", [str(write("a.flags", content, size))])


def many_runs(count):
    Path(f"runs{count}").mkdir()
    for number in range(count):
        write(f"runs{count}/{number}/{record.METRICS}", "")
    return f"runs{count}"


case(
    "Pixels in an image",
    pixels.MAX_PIXELS,
    lambda: classify(write("wide.png", black_png(int(pixels.MAX_PIXELS**0.5) + 1))),
)
case(
    "An image file",
    mib(pixels.MAX_BYTES),
    lambda: classify(write("long.png", black_png(8), pixels.MAX_BYTES + 1)),
)
case(
    "A label in a TFRecord",
    record_labels.MAX_LABEL,
    lambda: record_labels.find_classes(
        [record_labels.StoredLabels("train-*", {0: {}, record_labels.MAX_LABEL + 1: {}})]
    ),
)
case(
    "Characters in a line of text",
    text_files.MAX_LINE_CHARACTERS,
    lambda: list(
        lines.read_lines(write("a.en", "a" * (text_files.MAX_LINE_CHARACTERS + 1), 2**30))
    ),
)
case(
    "`--max_length`",
    corpus.MAX_TOKENS,
    lambda: text.ParallelCorpus("a.en", "a.en", max_length=corpus.MAX_TOKENS + 1),
)
case(
    "A vocabulary file",
    mib(vocabulary.MAX_FILE_BYTES),
    lambda: text.Vocabulary.load(write("pieces.model", "", 2**30)),
)
case(
    "A clip",
    f"{audio.MAX_SECONDS} s",
    lambda: transcribe(clip(8000 * (audio.MAX_SECONDS + 1))),
)
case(
    "Sample rate",
    f"{audio.MIN_RATE:,} to {audio.MAX_RATE:,} Hz",
    lambda: manifest(clip(rate=audio.MAX_RATE + 1)),
)
case("Audio channels", audio.MAX_CHANNELS, lambda: manifest(clip(channels=audio.MAX_CHANNELS + 1)))
case(
    "A manifest or a table of labels",
    mib(tables.MAX_FILE_BYTES),
    lambda: speech.Recordings(write("a.csv", "wav_filename", tables.MAX_FILE_BYTES + 1)),
)
case(
    "Characters in a manifest's line or JSON item",
    text_files.MAX_LINE_CHARACTERS,
    lambda: speech.Recordings(
        write("a.jsonl", '{"text": "' + "a" * text_files.MAX_LINE_CHARACTERS, 2**30)
    ),
)
case(
    "Characters in a transcript",
    entries.MAX_TRANSCRIPT_CHARACTERS,
    lambda: manifest(clip(), "a" * (entries.MAX_TRANSCRIPT_CHARACTERS + 1)),
)
case(
    "Characters in an alphabet",
    alphabet.MAX_CHARACTERS,
    lambda: speech.Alphabet(" " + "".join(chr(0x4E00 + n) for n in range(alphabet.MAX_CHARACTERS))),
)
case(
    "`--speed_perturbation`",
    str(augmentation.MAX_SPEED),
    lambda: speech.Augmentation(speed=augmentation.MAX_SPEED + 0.01),
)
case(
    "`--time_masks`, `--frequency_masks`",
    augmentation.MAX_MASKS,
    lambda: speech.Augmentation(time_masks=augmentation.MAX_MASKS + 1),
)
case("A flagfile", mib(flagfiles.MAX_BYTES), lambda: read_flags("", 2**30))
case(
    "Characters in a flagfile's line",
    flagfiles.MAX_LINE,
    lambda: read_flags("--model=" + "a" * flagfiles.MAX_LINE),
)
case(
    "Flagfiles that one brings in",
    flagfiles.MAX_FILES,
    lambda: read_flags("--flagfile=empty.flags\n" * flagfiles.MAX_FILES),
)
case(
    "`config.json` of published weights",
    mib(published_files._LARGEST_CONFIG),
    lambda: published_files.read_config(write("weights/config.json", "{", 2**30).parent),
)
case(
    "A run's JSON file, such as `summary.json`",
    mib(record.MAX_JSON_BYTES),
    lambda: record.read_summary(write(f"run/{record.SUMMARY}", "{", 2**30).parent),
)
case(
    "`metrics.jsonl`, for `report`",
    f"{curves.MAX_BYTES >> 30} GiB",
    lambda: curves.read(write(record.METRICS, "{", curves.MAX_BYTES + 1), 1),
)
case(
    "Runs on a side of `compare`", runs.MOST_RUNS, lambda: runs.find(many_runs(runs.MOST_RUNS + 1))
)
case(
    "Runs in a report",
    report.MOST_RUNS,
    lambda: report_command.report(
        commands.Call("report", {}, [many_runs(report.MOST_RUNS + 1)], [])
    ),
)
case(
    "Steps in a trace",
    steps.MOST_STEPS,
    lambda: steps.parse_steps("profile_steps", (1, steps.MOST_STEPS + 1)),
)
case(
    "Workers on a host",
    launcher.MOST_WORKERS,
    lambda: launcher.launch(["true"], launcher.MOST_WORKERS + 1),
)


def cap():
    """Caps this process a little above what it has used to start, and to read sound inputs."""
    Image.new("RGB", (8, 8)).save("small.png")
    assert classify("small.png") is None and transcribe(clip()) is None
    most_bytes = psutil.Process().memory_info().data + EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    most_seconds = int(time.process_time()) + EXTRA_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (most_seconds, most_seconds))
    try:
        bytearray(pixels.MAX_BYTES)
    except MemoryError:
        return
    sys.exit("The cap on memory does not hold.")


def refusal(attempt):
    try:
        return str(attempt())
    except kp.InputError as error:
        return str(error)


cap()
print(json.dumps({row: [limit, refusal(attempt)] for row, (limit, attempt) in CASES.items()}))
