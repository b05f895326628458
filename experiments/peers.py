"""How fast is a kerasperf training step beside stock Keras's and PyTorch's?

    python experiments/peers.py --precision=float32,mixed_float16 --rounds=3

Every run is a process of its own, and the order of the peers turns round from one round to the
next, so that a machine whose speed drifts favours none of them.
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from absl import app, flags
from peers_models import WORKLOADS, Trial
from rich.console import Console
from rich.table import Table

from kerasperf.runtime import cores, devices, memory
from kerasperf.runtime.errors import InputError, check_choice, import_extra
from kerasperf.runtime.precision import PRECISIONS

_MODEL = flags.DEFINE_enum("model", "resnet50", list(WORKLOADS), "The model to train.")
_PEERS = flags.DEFINE_list("peers", None, "Who runs it. Default: all who can.")
_PRECISION = flags.DEFINE_list("precision", ["float32", "mixed_float16"], "Precisions to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Runs of each peer.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 6, "Timed steps of a run.", lower_bound=1)
_WARMUP = flags.DEFINE_integer("warmup_steps", 2, "Untimed steps before them.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch_size", None, "Default: the model's.", lower_bound=1)
_IMAGE = flags.DEFINE_integer("image_size", 224, "The side of an image.", lower_bound=1)
_RESULTS = flags.DEFINE_string("results_dir", "results/peers", "Gets peers.json and peers.png.")
_REPORT_TO = flags.DEFINE_string("report_to", None, "Internal: makes this process one run.")

_OURS = "kerasperf"


@dataclasses.dataclass(frozen=True)
class Run:
    """The measurements of one process. The first step counts from the start of the process."""

    samples_per_second: float
    first_step_seconds: float
    peak_memory_bytes: int
    parameters: int


Results = Mapping[tuple[str, str], Sequence[Run]]  # by precision and peer


def _batch_size() -> int:
    return _BATCH.value or WORKLOADS[_MODEL.value].batch_size


def _run_here(peer: str, precision: str, report: Path) -> None:
    trial = Trial(precision, _batch_size(), _IMAGE.value, _WARMUP.value + _STEPS.value)
    trace = WORKLOADS[_MODEL.value].peers[peer](trial)
    peak = memory.peak_host_bytes()
    report.write_text(json.dumps({**dataclasses.asdict(trace), "peak": peak}))


def _run_apart(peer: str, precision: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "run.json")
        own = [f"--peers={peer}", f"--precision={precision}", f"--report_to={report}"]
        start = time.time()
        done = subprocess.run([sys.executable, *sys.argv, *own], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{peer} failed in {precision}:\n{done.stderr[-3000:]}")
        found = json.loads(report.read_text())
    if not np.isfinite(found["losses"]).all():
        sys.exit(f"{peer}'s loss in {precision} is not finite, so its speed means nothing.")
    step = float(np.median(np.diff(found["step_ends"][_WARMUP.value - 1 :])))
    first = found["step_ends"][0] - start
    return Run(_batch_size() / step, first, found["peak"], found["parameters"])


def _contenders() -> list[tuple[str, str]]:
    known = WORKLOADS[_MODEL.value].peers
    for peer in _PEERS.value or ():
        check_choice("--peers", peer, known)
    for precision in _PRECISION.value:
        check_choice("--precision", precision, PRECISIONS)
    pairs = [(precision, peer) for precision in _PRECISION.value for peer in _PEERS.value or known]
    has_float16 = devices.has_nvidia_driver() or "float16" in devices.describe_cpu().fast_dtypes
    if _PEERS.value or has_float16:
        return pairs
    # Without the units, PyTorch's float16 convolutions are too slow to wait for unless asked.
    return [pair for pair in pairs if pair != ("mixed_float16", "pytorch")]


def _rates(runs: Sequence[Run]) -> tuple[float, float, float]:
    """The median, the lowest and the highest."""
    rates = [run.samples_per_second for run in runs]
    return statistics.median(rates), min(rates), max(rates)


def _table(results: Results, title: str) -> Table:
    columns = ("samples/s", "range", f"{_OURS} is", "peak GB", "first step s")
    table = Table("precision", "peer", *columns, title=title, box=None)
    for (precision, peer), runs in results.items():
        median, lowest, highest = _rates(runs)
        ours = results.get((precision, _OURS))
        table.add_row(
            precision,
            peer,
            f"{median:.2f}",
            f"{lowest:.2f}-{highest:.2f}",
            f"{_rates(ours)[0] / median:.2f}x" if ours and peer != _OURS else "",
            f"{max(run.peak_memory_bytes for run in runs) / 1e9:.2f}",
            f"{statistics.median(run.first_step_seconds for run in runs):.1f}",
        )
    return table


def _plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    median, lowest, highest = np.array([_rates(runs) for runs in results.values()]).T
    figure = Figure(figsize=(8, 1.5 + 0.4 * len(results)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [f"{peer}, {precision}" for precision, peer in results],
        median,
        xerr=[median - lowest, highest - median],
        color=["tab:blue" if peer == _OURS else "tab:gray" for _, peer in results],
    )
    axes.invert_yaxis()
    axes.set(xlabel="samples a second: median and range of the rounds", title=title)
    figure.savefig(path, dpi=150)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Only flags are taken. Received: {argv[1:]}.", exitcode=2)
    if _REPORT_TO.value:
        _run_here(_PEERS.value[0], _PRECISION.value[0], Path(_REPORT_TO.value))
        return
    try:
        contenders = _contenders()
        import_extra("matplotlib", "report", "The plot")
    except InputError as error:
        raise app.UsageError(str(error), exitcode=2) from error
    folder = Path(_RESULTS.value)
    folder.mkdir(parents=True, exist_ok=True)
    results: dict[tuple[str, str], list[Run]] = {pair: [] for pair in contenders}
    for number in range(_ROUNDS.value):
        for precision, peer in contenders[:: -1 if number % 2 else 1]:
            run = _run_apart(peer, precision)
            results[precision, peer].append(run)
            rate = f"{run.samples_per_second:.2f} samples/s"
            print(f"round {number + 1}: {peer}, {precision}: {rate}", file=sys.stderr)
    sizes = {peer: runs[0].parameters for (_, peer), runs in results.items()}
    if len(set(sizes.values())) > 1:
        sys.exit(f"The peers' models differ. Their parameters: {sizes}.")

    host = f"{cores.usable_cores()} cores of {devices.describe_cpu().name}"
    title = f"{_MODEL.value}, batch {_batch_size()}, on a host with {host}"
    Console(width=100).print(_table(results, title))
    rows = [
        {"precision": precision, "peer": peer, **dataclasses.asdict(run)}
        for (precision, peer), runs in results.items()
        for run in runs
    ]
    (folder / "peers.json").write_text(json.dumps({"title": title, "runs": rows}, indent=2))
    _plot(results, title, folder / "peers.png")


if __name__ == "__main__":
    app.run(main)
