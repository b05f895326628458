"""Does the text pipeline's memory grow with the corpus?

    python experiments/text_memory.py --pairs=300000,3000000

It writes a corpus of made-up words for each size. One fresh process learns the vocabulary and
fills the cache; another opens that cache and reads every batch of an epoch. Neither loads
TensorFlow, whose own memory would hide theirs.
"""

import concurrent.futures
import multiprocessing
import string
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags
from rich.console import Console
from rich.table import Table

from kerasperf.data.text import ParallelCorpus, TextBatches
from kerasperf.runtime.errors import import_extra
from kerasperf.runtime.memory import peak_host_bytes

PAIRS = flags.DEFINE_list("pairs", "300000,3000000", "The sizes of the corpora.")
PLOT = flags.DEFINE_string("plot", None, "An image file to draw the peaks in.")

WORDS = 50_000
CHUNK = 20_000


def write_corpus(folder: Path, pairs: int) -> int:
    """Writes sentences of 5 to 30 words with Zipf's frequencies, and returns their bytes."""
    chance = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    frequencies = 1 / np.arange(1, WORDS + 1)
    lengths = chance.integers(5, 31, pairs)
    for name in ("source", "target"):
        spelled = ["".join(chance.choice(letters, n)) for n in chance.integers(2, 10, WORDS)]
        words = np.array(spelled, object)
        with (folder / name).open("w") as file:
            for start in range(0, pairs, CHUNK):
                ends = np.cumsum(lengths[start : start + CHUNK])
                drawn = chance.choice(words, ends[-1], p=frequencies / frequencies.sum())
                file.writelines(" ".join(line) + "\n" for line in np.split(drawn, ends[:-1]))
    return sum((folder / name).stat().st_size for name in ("source", "target"))


def measure(folder: Path, read_epoch: bool) -> tuple[float, float]:
    """The seconds until the first batch could be read, and this process's peak in MiB."""
    start = time.perf_counter()
    corpus = ParallelCorpus(folder / "source", folder / "target", cache_dir=folder)
    batches = TextBatches(corpus, batch_tokens=4096)
    seconds = time.perf_counter() - start
    for step in range(batches.steps_per_epoch + 1 if read_epoch else 0):
        batches.batch(step)
    return seconds, peak_host_bytes() / 2**20


def in_fresh_process(folder: Path, read_epoch: bool) -> tuple[float, float]:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, folder, read_epoch).result()


def main(_: Sequence[str]) -> None:
    pyplot = import_extra("matplotlib.pyplot", "report", "--plot") if PLOT.value else None
    sizes = [int(pairs) for pairs in PAIRS.value]
    table = Table(
        "pairs",
        "text, MiB",
        "first start, s",
        "its peak, MiB",
        "next start, s",
        "epoch's peak, MiB",
    )
    peaks = []
    for pairs in sizes:
        with tempfile.TemporaryDirectory() as name:
            text = write_corpus(Path(name), pairs) / 2**20
            first, later = (in_fresh_process(Path(name), epoch) for epoch in (False, True))
        table.add_row(f"{pairs:,}", *(f"{figure:.1f}" for figure in (text, *first, *later)))
        peaks.append((first[1], later[1]))
    Console().print(table)
    if pyplot:
        pyplot.plot(sizes, peaks, marker="o", label=["building the cache", "reading an epoch"])
        pyplot.gca().set(xlabel="pairs", ylabel="peak resident MiB", ylim=0)
        pyplot.legend()
        pyplot.savefig(PLOT.value)


if __name__ == "__main__":
    app.run(main)
