"""How fast is a kerasperf training step beside stock Keras's and PyTorch's?

    python experiments/peers.py --models=resnet50 --precision=float32,mixed_float16 --rounds=3

Every run is a process of its own, and the order of the peers turns round from one round to the
next, so that a machine whose speed drifts favours none of them. KERAS_BACKEND=jax runs both Keras
peers on JAX.
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import presenting
from absl import app, flags
from peers_workloads import WORKLOADS, Trace, Trial

from kerasperf.runtime import allocator, cores, devices, memory
from kerasperf.runtime.errors import InputError, check_choice
from kerasperf.runtime.precision import PRECISIONS

_OURS = "kerasperf"
PEERS = (_OURS, "keras", "pytorch", "keras_xla", "pytorch_allocator", "pytorch_compiled")

_MODELS = flags.DEFINE_list("models", ["resnet50"], f"Of {', '.join(WORKLOADS)}.")
_PEERS = flags.DEFINE_list("peers", list(PEERS[:3]), f"Of {', '.join(PEERS)}.")
_PRECISION = flags.DEFINE_list("precision", ["float32", "mixed_float16"], "Precisions to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Runs of each peer.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 6, "Timed steps of a run.", lower_bound=1)
_WARMUP = flags.DEFINE_integer("warmup_steps", 2, "Untimed steps before them.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch_size", None, "Default: the model's.", lower_bound=1)
_SIZE = flags.DEFINE_integer("size", None, "Pixels a side, tokens or frames.", lower_bound=8)
_REPORT_TO = flags.DEFINE_string("report_to", None, "Internal: makes this process one run.")

Contender = tuple[str, str, str]  # model, precision, peer


def _trial(model: str, precision: str) -> Trial:
    usual, steps = WORKLOADS[model], _WARMUP.value + _STEPS.value
    return Trial(
        model, precision, _BATCH.value or usual.batch_size, _SIZE.value or usual.size, steps
    )


def _train(peer: str, trial: Trial) -> Trace:
    """Each peer imports its own framework, and no other."""
    if peer.startswith("pytorch"):
        if peer == "pytorch_allocator":
            allocator.tune_allocator(cores.usable_cores())
        import peers_torch

        return peers_torch.train(trial, compiled=peer == "pytorch_compiled")
    import peers_keras

    if peer == _OURS:
        return peers_keras.train_kerasperf(trial)
    return peers_keras.train_stock(trial, jit_compile=peer == "keras_xla" or "auto")


def _run_apart(model: str, precision: str, peer: str) -> dict[str, Any]:
    """The measurements of one process. Its first step counts from its start."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "run.json")
        own = [f"--models={model}", f"--precision={precision}", f"--peers={peer}"]
        command = [sys.executable, *sys.argv, *own, f"--report_to={report}"]
        start = time.time()
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{peer} failed on {model} in {precision}:\n{done.stderr[-3000:]}")
        found = json.loads(report.read_text())
    if not np.isfinite(found["losses"]).all():
        sys.exit(f"{peer}'s loss on {model} in {precision} is not finite: its speed means nothing.")
    step = float(np.median(np.diff(found["step_ends"][_WARMUP.value - 1 :])))
    rate = _trial(model, precision).batch_size / step
    return {**found, "rate": rate, "first": found["step_ends"][0] - start}


def _contenders() -> list[Contender]:
    for flag, known in ((_MODELS, WORKLOADS), (_PRECISION, PRECISIONS), (_PEERS, PEERS)):
        for value in flag.value:
            check_choice(f"--{flag.name}", value, known)
    has_float16 = devices.has_nvidia_driver() or "float16" in devices.describe_cpu().fast_dtypes
    # Without the units, PyTorch's float16 convolutions are too slow to wait for unless asked.
    waits = has_float16 or _PEERS.present
    return [
        (model, precision, peer)
        for model in _MODELS.value
        for precision in _PRECISION.value
        for peer in _PEERS.value
        if waits or (precision, peer) != ("mixed_float16", "pytorch")
    ]


def _rows(results: dict[Contender, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    import peers_torch

    flops = {model: peers_torch.flops_of_step(_trial(model, "float32")) for model in _MODELS.value}
    rates = {key: sorted(run["rate"] for run in runs) for key, runs in results.items()}
    rows = []
    for (model, precision, peer), runs in results.items():
        own, ours = rates[model, precision, peer], rates.get((model, precision, _OURS))
        rate = statistics.median(own)
        rows.append(
            {
                "workload": f"{model}, {precision}",
                "peer": peer,
                "samples/s": rate,
                "range": f"{own[0]:.4g}-{own[-1]:.4g}",
                "ours is": statistics.median(ours) / rate if ours and peer != _OURS else None,
                "TFLOP/s": flops[model] * rate / _trial(model, precision).batch_size / 1e12,
                "peak GB": max(run["peak_gpu_bytes"] or run["peak_bytes"] for run in runs) / 1e9,
                "first step s": statistics.median(run["first"] for run in runs),
            }
        )
    return rows


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Only flags are taken. Received: {argv[1:]}.", exitcode=2)
    if _REPORT_TO.value:
        trace = _train(_PEERS.value[0], _trial(_MODELS.value[0], _PRECISION.value[0]))
        found = {**dataclasses.asdict(trace), "peak_bytes": memory.peak_host_bytes()}
        Path(_REPORT_TO.value).write_text(json.dumps(found))
        return
    try:
        contenders = _contenders()
    except InputError as error:
        raise app.UsageError(str(error), exitcode=2) from error
    results: dict[Contender, list[dict[str, Any]]] = {key: [] for key in contenders}
    for number in range(_ROUNDS.value):
        for key in contenders[:: -1 if number % 2 else 1]:
            results[key].append(run := _run_apart(*key))
            print(f"round {number + 1}: {', '.join(key)}: {run['rate']:.4g}/s", file=sys.stderr)
    for model in _MODELS.value:
        sizes = {key[2]: runs[0]["parameters"] for key, runs in results.items() if key[0] == model}
        if len(set(sizes.values())) > 1:
            sys.exit(f"The peers' {model} differ. Their parameters: {sizes}.")

    setups = {f"{run['framework']}, {run['device']}" for runs in results.values() for run in runs}
    title = f"{'; '.join(sorted(setups))}; {cores.usable_cores()} cores"
    rows = _rows(results)
    presenting.table(title, rows, {"ours is": ".2f", "peak GB": ".2f", "first step s": ".0f"})
    presenting.plot("Training steps", rows, x="workload", y="TFLOP/s", series="peer")


if __name__ == "__main__":
    app.run(main)
