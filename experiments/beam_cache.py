"""How much faster is beam search with the key/value cache?

    python experiments/beam_cache.py --model=transformer_base --lengths=10,25,50

The weights are random, and the end token is made unlikely so that every output has the length
asked for. Tracing is not timed. Both searches encode the source once, and score only the newest
position.
"""

import statistics
import time
from collections.abc import Sequence

import numpy as np
from absl import app, flags
from rich.console import Console
from rich.table import Table

import kerasperf as kp
from kerasperf.runtime.errors import import_extra

MODEL = flags.DEFINE_string("model", "transformer_base", "A Transformer's name.")
PRECISION = flags.DEFINE_string("precision", "float32", "As for kp.init.")
LENGTHS = flags.DEFINE_list("lengths", "10,25,50", "Output tokens.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 4, "Sentences.", lower_bound=1)
BEAM_SIZE = flags.DEFINE_integer("beam_size", 4, "Hypotheses a sentence.", lower_bound=1)
SOURCE_LENGTH = flags.DEFINE_integer("source_length", 32, "Source tokens.", lower_bound=1)
REPEATS = flags.DEFINE_integer("repeats", 3, "Timings of each, in turn.", lower_bound=1)
PLOT = flags.DEFINE_string("plot", None, "An image file to draw the times in.")


def measure(lengths: Sequence[int]) -> list[tuple[float, float, int]]:
    """For each length: seconds with the cache, seconds without, and the outputs that agree."""
    model = kp.models.create(MODEL.value)
    projection = model.tables[-1].table
    projection.assign(projection * (np.arange(model.vocabulary_size) != 1)[:, None])
    shape = (BATCH_SIZE.value, SOURCE_LENGTH.value)
    sources = np.random.default_rng(0).integers(4, model.vocabulary_size, shape)
    searches = [kp.models.BeamSearch(model, BEAM_SIZE.value, cache=c) for c in (True, False)]
    for search in searches:
        search(sources, max_length=3)

    rows = []
    for length in lengths:
        seconds: list[list[float]] = [[], []]
        outputs: list[list[list[int]]] = [[], []]
        for _ in range(REPEATS.value):
            for which, search in enumerate(searches):
                start = time.perf_counter()
                outputs[which] = search(sources, max_length=length)
                seconds[which].append(time.perf_counter() - start)
        if any(len(ids) != length for found in outputs for ids in found):
            raise RuntimeError(f"An output ended before {length} tokens.")
        same = sum(cached == plain for cached, plain in zip(*outputs, strict=True))
        rows.append((statistics.median(seconds[0]), statistics.median(seconds[1]), same))
    return rows


def main(_: Sequence[str]) -> None:
    pyplot = import_extra("matplotlib.pyplot", "report", "--plot") if PLOT.value else None
    kp.init(precision=PRECISION.value)
    import keras

    keras.utils.set_random_seed(0)
    lengths = [int(length) for length in LENGTHS.value]
    rows = measure(lengths)
    title = f"{MODEL.value}, {BATCH_SIZE.value} sentences, beam {BEAM_SIZE.value}"
    table = Table("tokens", "cached, s", "uncached, s", "speed-up", "same output", title=title)
    for length, (cached, plain, same) in zip(lengths, rows, strict=True):
        figures = f"{cached:.2f}", f"{plain:.2f}", f"{plain / cached:.1f}x"
        table.add_row(str(length), *figures, f"{same} of {BATCH_SIZE.value}")
    Console().print(table)
    if pyplot:
        pyplot.plot(lengths, [row[:2] for row in rows], marker="o", label=["cached", "uncached"])
        pyplot.gca().set(title=title, xlabel="output tokens", ylabel="seconds", ylim=0)
        pyplot.legend()
        pyplot.savefig(PLOT.value)


if __name__ == "__main__":
    app.run(main)
