"""Installs kerasperf as a user would, in a new environment outside the checkout, and runs it.

    python .ci/check_install.py wheel|git [--workers=N]

A user's `.keras` file and a CSV of labelled images go through two workers, a kill, a resume and an
export, to answers from ONNX Runtime.

The environment has no Horovod, no extras until the export, and the oldest TensorFlow and Keras that
pyproject.toml allows. `wheel` builds the working tree; `git` installs the last commit by its URL.
"""

import argparse
import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LEFT_OUT = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in LEFT_OUT}
LIST_FILES = "import importlib.metadata as m; print(*m.files('kerasperf'), sep='\\n')"
# The model was made for five classes, and the table has three, whose order is not the folders'.
MAKE_PROJECT = """
import csv, image_files, keras
from keras import layers
from pathlib import Path

Path("photos").mkdir()
names = {"class000": "red fox", "class001": "iguana, green", "class002": "blue jay"}
with open("labels.csv", "w", newline="") as file:
    table = csv.writer(file)
    table.writerow(["filename", "label", "split"])
    for number, path in enumerate(sorted(image_files.make_folders("made", size=12).glob("*/*/*"))):
        photo = path.rename(f"photos/{number:02d}.jpg")
        table.writerow([photo, names[path.parts[2]], path.parts[1]])

keras.utils.set_random_seed(0)
body = [layers.Rescaling(1 / 127.5, -1), layers.Conv2D(8, 3), layers.BatchNormalization(-1, 0.8)]
head = [layers.GlobalAveragePooling2D(), layers.Dropout(0.1), layers.Dense(5, "softmax")]
keras.Sequential([keras.Input((8, 8, 3)), *body, *head]).save("net.keras")
"""
STEPS = 60  # enough that the kill comes well before the end


def run(*command: object, cwd: Path) -> str:
    words = list(map(str, command))
    print("+", *words, flush=True)
    done = subprocess.run(words, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    require(done.returncode == 0, f"exit code {done.returncode}\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition: object, failure: str) -> None:
    if not condition:
        sys.exit(f"The installed package fails: {failure}")


def oldest_versions() -> dict[str, str]:
    floors = (re.match(r"(keras|tensorflow)>=([\d.]+)", line) for line in PROJECT["dependencies"])
    return {found[1]: found[2] for found in floors if found}


def build_wheel(python: Path, folder: Path) -> Path:
    """Builds a copy of the whole project, so that no earlier build's files get in."""
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".git", *ignored))
    run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", source, cwd=folder)
    shutil.rmtree(source)
    return next(folder.glob("dist/*.whl"))


def check_files(python: Path, folder: Path) -> None:
    files = run(python, "-c", LIST_FILES, cwd=folder).splitlines()
    names = {file.split("/")[0] for file in files if not file.endswith("/bin/kerasperf")}
    names = {name for name in names if not re.fullmatch(r"kerasperf-.*\.dist-info", name)}
    require(names == {"kerasperf"}, f"its top-level names are {sorted(names)}")
    require(any(file.endswith("/licenses/LICENSE") for file in files), "it has no licence")
    require("kerasperf/py.typed" in files, "it has no py.typed")


def check_benchmark(program: Path, folder: Path, workers: int) -> None:
    small = ["--model=resnet20", "--image_size=8", "--batch_size=4", "--steps=6"]
    run(program, "benchmark", *small, "--results_dir=timed", f"--workers={workers}", cwd=folder)
    timed = json.loads((folder / "timed" / "summary.json").read_text())
    require(timed["samples_per_second"] > 0 and timed["workers"] == workers, f"benchmark: {timed}")


def kill_at_first_checkpoint(*command: object, cwd: Path) -> None:
    """Returns once no process of the job is left: each holds the pipe open until it ends."""
    words = list(map(str, command))
    print("+", *words, "(to be killed)", flush=True)
    with subprocess.Popen(
        words, cwd=cwd, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        while job.poll() is None and not any(cwd.glob("run/checkpoints/step-*.npz")):
            time.sleep(0.01)
        job.kill()
        output = job.communicate()[0]
    require(job.returncode == -signal.SIGKILL, f"exit code {job.returncode}\n{output}")


def check_training(program: Path, folder: Path) -> None:
    train = [program, "train", "--model=net.keras", "--data_dir=labels.csv", "--results_dir=run"]
    train += ["--workers=2", "--batch_size=2", f"--steps={STEPS}", "--checkpoint_every=5"]
    train += ["--learning_rate=0.02"]
    kill_at_first_checkpoint(*train, cwd=folder)
    require(not (folder / "run" / "model.keras").exists(), "the killed job went on to its end")
    run(*train, cwd=folder)
    trained = json.loads((folder / "run" / "summary.json").read_text())
    attempts = trained["attempts"]
    is_resumed = [one["workers"] for one in attempts] == [2, 2] and attempts[1]["steps"] < STEPS
    require(is_resumed and trained["steps"] == STEPS, f"the run was not resumed: {trained}")
    require(trained["metrics"]["top1"] == 1, f"the run has not learnt: {trained['metrics']}")


def check_answers(printed: str, folder: Path) -> list[float]:
    """Requires each image's label in the table. Returns the probabilities, in the table's order."""
    with (folder / "labels.csv").open(newline="") as file:
        labels = {row["filename"]: row["label"] for row in csv.DictReader(file)}
    rows = sorted(line.split("\t") for line in printed.splitlines())
    require({path: name for path, name, _ in rows} == labels, f"wrong answers:\n{printed}")
    return [float(probability) for *_, probability in rows]


def check_serving(python: Path, folder: Path, install: list[object]) -> None:
    program = python.with_name("kerasperf")
    (folder / "net.keras").unlink()  # the run must do without it
    predict = [program, "predict", "--results_dir=run", "--input=photos", "--precision=float32"]
    predicted = check_answers(run(*predict, cwd=folder), folder)
    run(*install, "kerasperf[onnx]", cwd=folder)
    run(program, "export", "--results_dir=run", "--format=onnx", "--output=served", cwd=folder)
    run(python, "-m", "pip", "uninstall", "--yes", "kerasperf", "keras", cwd=folder)
    photos = [path.relative_to(folder) for path in folder.glob("photos/*")]
    served = check_answers(run(python, "served/example.py", *photos, cwd=folder), folder)
    gap = max(abs(one - other) for one, other in zip(served, predicted, strict=True))
    require(gap < 0.02, f"ONNX Runtime gives the probabilities {served}, and predict {predicted}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["wheel", "git"])
    parser.add_argument("--workers", type=int, default=1, help="for the benchmark")
    arguments = parser.parse_args()
    pins = [f"{name}=={version}" for name, version in oldest_versions().items()]
    require(len(pins) == 2, "pyproject.toml states no oldest TensorFlow and Keras")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
        python = folder / "venv" / "bin" / "python"
        is_wheel = arguments.source == "wheel"
        package = build_wheel(python, folder) if is_wheel else f"git+{ROOT.as_uri()}"
        install: list[object] = [python, "-m", "pip", "install", "--no-compile", *pins]
        run(*install, package, cwd=folder)
        check_files(python, folder)
        check_benchmark(python.with_name("kerasperf"), folder, arguments.workers)
        shutil.copy(ROOT / "tests" / "image_files.py", folder)
        run(python, "-c", MAKE_PROJECT, cwd=folder)
        check_training(python.with_name("kerasperf"), folder)
        check_serving(python, folder, install)
    print(f"The {arguments.source} install works with {' and '.join(pins)}.")


if __name__ == "__main__":
    main()
