"""Checks kerasperf on one GPU: the contract suite, then its speed beside Keras and torch.compile.

make gpu-check PYTHON=python3
make gpu-check ARGS="--parts=timing --models=resnet50 --precision=mixed_float16 --peers=keras"
"""

import dataclasses
import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from gpu_check import card as cards, report
from gpu_check.case import MODELS, OURS, PATHS, PEERS, STOCK, TORCH, Case
from gpu_check.scheduling import FOLDER, Scheduler, Task
from kerasperf.runtime import cores, gpu_paths
from kerasperf.runtime.errors import InputError, check_choice
from kerasperf.runtime.precision import PRECISIONS
from kerasperf.tuning import child_processes

_ROOT = Path(__file__).resolve().parents[2]
_KNOWN = {
    "parts": [report.CONTRACT, "timing"],
    "models": list(MODELS),
    "precision": sorted(PRECISIONS),
    "peers": list(PEERS),
}
_CHOSEN = {
    name: flags.DEFINE_list(name, known, "Which of these to run.") for name, known in _KNOWN.items()
}
_PATHS = flags.DEFINE_string("gpu_paths", "all", "Those that the peer of that name tries.")
_OUTPUT = flags.DEFINE_string("output", "results/gpu-check.json", "The file for the results.")
_JOBS = flags.DEFINE_integer(
    "jobs", None, "Processes at once. Default: what the cores and the card hold.", lower_bound=1
)
_DEADLINE = flags.DEFINE_float(
    "deadline", None, "Seconds until all is stopped. Default: 510 on a GPU.", lower_bound=0
)
_GPU_DEADLINE, _TOY_DEADLINE = 510, 1800
_PATIENCE_SHARE = 0.3  # of the deadline, so that one case that hangs does not cost all others
_SLOWEST_FIRST = (TORCH, PATHS, OURS, STOCK)


def _chosen(name: str) -> list[str]:
    if not (values := _CHOSEN[name].value):
        raise InputError(f"--{name} needs some of {', '.join(_KNOWN[name])}.")
    for value in values:
        check_choice(f"--{name}", value, _KNOWN[name])
    return list(dict.fromkeys(values))


def _contract(variables: dict[str, str], processes: int, scratch: Path) -> Task:
    command = [sys.executable, "-m", "pytest", "-q", str(_ROOT / "tests/contract"), "-m", "not job"]
    command.append(f"--junitxml=${FOLDER}/{report.JUNIT}")  # pytest expands the variable
    if processes > 1 and importlib.util.find_spec("xdist"):
        command.append(f"--numprocesses={processes}")
    else:
        processes = 1
    exact = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", **_jax_cache(scratch / "contract-cache")}
    return Task(report.CONTRACT, command, variables | exact, processes)


def _timing(case: Case, variables: dict[str, str], scratch: Path) -> Task:
    command = [sys.executable, "-m", "gpu_check.case", json.dumps(dataclasses.asdict(case))]
    own = {
        **_jax_cache(scratch / "jax-cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor-cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1" if case.is_toy else "4",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(case.is_toy),
    }
    return Task(case.name, command, variables | own)


def _jax_cache(folder: Path) -> dict[str, str]:
    """The processes share what they all need: initializers, and the autotuner's choices."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(folder),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Only flags are taken. Received: {argv[1:]}.", exitcode=2)
    output = Path(_OUTPUT.value)
    try:
        parts, models, precisions, peers = map(_chosen, _KNOWN)
        gpu_paths.parse(_PATHS.value)
        if output.is_dir():
            raise InputError(f"--output must name a file, and {output} is a folder.")
        output.parent.mkdir(parents=True, exist_ok=True)
    except (InputError, OSError) as error:
        raise app.UsageError(str(error), exitcode=2) from error

    card = cards.find()
    print(device := f"On {card.name}." if card else report.TOY_NOTE)
    at_once = _JOBS.value or cards.processes_at_once(card, cores.usable_cores())
    usual = _GPU_DEADLINE if card else _TOY_DEADLINE
    deadline = usual if _DEADLINE.value is None else _DEADLINE.value
    cases = [
        case
        for model in (models if "timing" in parts else [])
        for precision in precisions
        for peer in peers
        if (case := Case(model, precision, peer, card is None, _PATHS.value)).is_wanted
    ]
    results = report.Report(output, card, at_once, report.CONTRACT in parts, cases)
    os.environ.pop("JAX_DEFAULT_MATMUL_PRECISION", None)  # all peers are timed with TF32
    variables = {"KERAS_BACKEND": "jax", **cards.variables(card)}
    with child_processes.exiting_on_signals(), tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ordered = sorted(cases, key=lambda case: _SLOWEST_FIRST.index(case.peer))
        tasks = [_timing(case, variables, scratch) for case in ordered]
        if report.CONTRACT in parts:
            tasks.insert(0, _contract(variables, at_once // 2 if cases else at_once, scratch))
        patience = _PATIENCE_SHARE * max(deadline, usual)
        Scheduler(scratch, at_once, patience, results.add).run(tasks, deadline)
    results.show()
    print(f"{device}\n{'Passed' if results.passed else 'FAILED'}. The results are in {output}.")
    return 0 if results.passed else 1


if __name__ == "__main__":
    app.run(main)
