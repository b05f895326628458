"""How much memory does each reader take for ten times the data?

    python experiments/reader_memory.py --examples=5000 --scratch=DIR

It writes each layout at two sizes, and opens each in a forked process, whose peak counts. To
compare two releases, run it under each with the same `--scratch`, which keeps the data.
"""

import io
import multiprocessing
import os
import tarfile
import tempfile
import wave
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from absl import app, flags
from PIL import Image
from rich.console import Console
from rich.table import Table

from kerasperf.data.images import open_images
from kerasperf.data.speech import Recordings
from kerasperf.data.text import ParallelCorpus, Vocabulary
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.memory import peak_host_bytes

EXAMPLES = flags.DEFINE_integer("examples", 5000, "The smaller size.", lower_bound=1000)
SCRATCH = flags.DEFINE_string("scratch", None, "Keeps the data.", required=True)
ONLY = flags.DEFINE_list("readers", None, "Some of the table's rows; by default all.")

PER_SHARD, CLASSES, PAIRS_AN_EXAMPLE = 1000, 10, 4


def write_images(root: Path, count: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
    data, rows = encoded.getvalue(), ["filename,label"]
    for folder in ("parquet", "tar", *(f"folders/train/{label}" for label in range(CLASSES))):
        (root / folder).mkdir(parents=True)
    for shard in range(count // PER_SHARD):
        numbers = range(shard * PER_SHARD, (shard + 1) * PER_SHARD)
        images = [data + b"%d" % number for number in numbers]
        table = pa.table({"image": images, "label": [number % CLASSES for number in numbers]})
        pq.write_table(table, root / f"parquet/train-{shard}.parquet")
        with tarfile.open(root / f"tar/train-{shard}.tar", "w") as tar:
            for number, image in zip(numbers, images, strict=True):
                rows.append(f"folders/train/{number % CLASSES}/{number}.jpg,{number % CLASSES}")
                (root / rows[-1].partition(",")[0]).write_bytes(image)
                for suffix, content in (("cls", b"%d" % (number % CLASSES)), ("jpg", image)):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    (root / "labels.csv").write_text("\n".join(rows))


def write_speech(root: Path, sentences: Sequence[str]) -> None:
    (root / "wav").mkdir()
    for number in range(len(sentences)):
        with wave.open(str(root / f"wav/{number}.wav"), "wb") as clip:
            clip.setparams((1, 2, 8000, 0, "NONE", ""))
            clip.writeframes(bytes(1600))
    for name, line in {"clips.csv": "wav/{0}.wav,{1}", "wav.scp": "u{0} wav/{0}.wav"}.items():
        lines = [line.format(*numbered) for numbered in enumerate(sentences)]
        (root / name).write_text("\n".join(["path,text"] * name.endswith("csv") + lines))
    (root / "text").write_text("\n".join(f"u{n} {text}" for n, text in enumerate(sentences)))


def write(root: Path, count: int) -> None:
    chance = np.random.default_rng(0)
    words = ["".join(chance.choice(list("abcdefghij"), 5)) for _ in range(500)]
    sources = list(map(" ".join, chance.choice(words, (PAIRS_AN_EXAMPLE * count, 12)).tolist()))
    targets = [sentence[::-1] for sentence in sources]
    write_images(root, count)
    write_speech(root, sources[:count])
    (root / "source").write_text("\n".join(sources))
    (root / "target").write_text("\n".join(targets))
    (root / "pairs.tsv").write_text("\n".join(map("\t".join, zip(sources, targets, strict=True))))
    pq.write_table(pa.table({"source": sources, "target": targets}), root / "pairs.parquet")
    Vocabulary.train(zip(sources[:1000], targets, strict=False), 500).save(root / "pieces")


def text(source: str, target: str) -> Callable[[], object]:
    return lambda: ParallelCorpus(source, target, vocabulary="pieces")


READERS: dict[str, Callable[[], object]] = {
    "class folders": lambda: open_images("folders"),
    "CSV of labels": lambda: open_images("labels.csv"),
    "WebDataset": lambda: open_images("tar"),
    "Parquet images": lambda: open_images("parquet"),
    "CSV manifest": lambda: Recordings("clips.csv"),
    "Kaldi": lambda: Recordings("."),
    "two text files": text("source", "target"),
    "TSV pairs": text("pairs.tsv", "pairs.tsv"),
    "Parquet pairs": text("pairs.parquet", "pairs.parquet"),
}


def peak_mib(name: str, root: Path) -> float:
    os.chdir(root)
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        try:
            READERS[name]()
        except InputError:
            return float("nan")
    return peak_host_bytes() / 2**20


def forked(function: Callable[..., float | None], *arguments: object) -> float:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments) or 0.0


def main(_: Sequence[str]) -> None:
    counts = (EXAMPLES.value, 10 * EXAMPLES.value)
    roots = [Path(SCRATCH.value, str(count)).absolute() for count in counts]
    for root, count in zip(roots, counts, strict=True):
        if not (root / "pieces").exists():
            forked(write, root, count)
    table = Table("reader", *(f"peak at {count:,}, MiB" for count in counts), "growth, MiB")
    for name in ONLY.value or READERS:
        small, large = (forked(peak_mib, name, root) for root in roots)
        table.add_row(name, *(f"{figure:.1f}" for figure in (small, large, large - small)))
    Console().print(table)


if __name__ == "__main__":
    app.run(main)
