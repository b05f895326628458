"""Installs kerasperf as a user would, in a new environment outside the checkout, and runs it.

    python .ci/check_install.py wheel|git [--workers=N]

The environment has no extras and no Horovod, and the oldest TensorFlow and Keras that
pyproject.toml allows. `wheel` builds the working tree; `git` installs the last commit by its URL.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
LEFT_OUT = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in LEFT_OUT}
LIST_FILES = "import importlib.metadata as m; print(*m.files('kerasperf'), sep='\\n')"
MAKE_IMAGES = "import image_files; image_files.make_folders('images', classes=2, size=8)"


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


def check_main_job(python: Path, folder: Path, workers: int) -> None:
    shutil.copy(ROOT / "tests" / "image_files.py", folder)
    run(python, "-c", MAKE_IMAGES, cwd=folder)
    program = python.with_name("kerasperf")
    small = ["--model=resnet20", "--image_size=8", "--batch_size=4", "--steps=6"]
    run(program, "benchmark", *small, "--results_dir=timed", f"--workers={workers}", cwd=folder)
    timed = json.loads((folder / "timed" / "summary.json").read_text())
    require(timed["samples_per_second"] > 0 and timed["workers"] == workers, f"benchmark: {timed}")
    run(program, "train", *small, "--data_dir=images", "--results_dir=run", cwd=folder)
    trained = json.loads((folder / "run" / "summary.json").read_text())
    require(trained["metrics"]["loss"] and "top1" in trained["metrics"], f"train: {trained}")
    lines = run(program, "predict", "--results_dir=run", "--input=images/val", cwd=folder)
    require(len(re.findall(r"^images.*\tclass00\d\t", lines, re.M)) == 4, f"predict: {lines}")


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
        run(python, "-m", "pip", "install", "--no-compile", package, *pins, cwd=folder)
        check_files(python, folder)
        check_main_job(python, folder, arguments.workers)
    print(f"The {arguments.source} install works with {' and '.join(pins)}.")


if __name__ == "__main__":
    main()
