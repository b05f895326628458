"""Do a run's exports answer as `kerasperf predict` does, on a test set?

    python experiments/export_parity.py RUN --images=cifar10/val
    python experiments/export_parity.py RUN --manifest=fsdd/test.csv
    python experiments/export_parity.py RUN --source=test2016.en --target=test2016.de

Each export's example runs in an environment that pip fills from its requirements.txt alone.
"""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jiwer
import sacrebleu

from kerasperf.exports.formats import FORMATS

KERASPERF = (sys.executable, "-m", "kerasperf")


class TestSet(NamedTuple):
    """`source` is what `predict` reads. The example gets `files`, or with none, `source`'s text."""

    source: Path
    files: list[str]
    metric: str
    score: Callable[[list[str]], float]


def images(folder: Path) -> TestSet:
    files = sorted(folder.glob("*/*"))

    def top1(names: list[str]) -> float:
        return 100 * share_alike(names, [file.parent.name for file in files])

    return TestSet(folder, list(map(str, files)), "top-1", top1)


def recordings(manifest: Path, folder: Path) -> TestSet:
    folder.mkdir()
    rows = list(csv.DictReader(manifest.read_text("utf-8").splitlines()))
    files = [
        str(shutil.copy(manifest.parent / row["wav_filename"], folder / f"{number}.wav"))
        for number, row in enumerate(rows)
    ]
    references = [row["transcript"] for row in rows]
    return TestSet(folder, files, "WER", lambda texts: 100 * jiwer.wer(references, texts))


def sentences(source: Path, target: Path) -> TestSet:
    references = [target.read_text("utf-8").splitlines()]
    return TestSet(source, [], "BLEU", lambda lines: sacrebleu.corpus_bleu(lines, references).score)


def share_alike(ours: list[str], theirs: list[str]) -> float:
    return sum(a == b for a, b in zip(ours, theirs, strict=True)) / len(ours)


def output_of(*command: str | Path, text: bytes = b"") -> list[str]:
    done = subprocess.run(command, input=text, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return done.stdout.decode().splitlines()


def answers(lines: list[str], data: TestSet) -> list[str]:
    if not data.files:
        return lines
    by_path = {path: answer for path, answer, *_ in (line.split("\t") for line in lines)}
    return [by_path[path] for path in data.files]


def example_lines(export: Path, environment: Path, data: TestSet) -> list[str]:
    if not environment.exists():
        venv.create(environment, with_pip=True)
    python = (environment / "bin" / "python", "-E")  # which ignores PYTHONPATH
    output_of(*python, "-m", "pip", "install", "--no-compile", "-r", export / "requirements.txt")
    text = b"" if data.files else data.source.read_bytes()
    return output_of(*python, export / "example.py", *data.files, text=text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    for name in ("images", "manifest", "source", "target"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).resolve())
    parser.add_argument("--environments", type=Path, help="A folder to keep them in, for reuse.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, run = Path(name), f"--results_dir={given.run}"
        if given.images:
            data = images(given.images)
        elif given.manifest:
            data = recordings(given.manifest, scratch / "clips")
        else:
            data = sentences(given.source, given.target)
        wanted = answers(output_of(*KERASPERF, "predict", run, f"--input={data.source}"), data)
        print(f"predict      {data.metric} {data.score(wanted):.2f} on {len(wanted)} inputs")
        for format in FORMATS:
            export = scratch / format
            output_of(*KERASPERF, "export", run, f"--format={format}", f"--output={export}")
            environment = (given.environments or scratch / "environments") / format
            found = answers(example_lines(export, environment, data), data)
            alike = f"{share_alike(found, wanted):.2%} of the answers are the same"
            print(f"{format:12} {data.metric} {data.score(found):.2f}; {alike}", flush=True)


if __name__ == "__main__":
    main()
