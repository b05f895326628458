"""How fast is a kerasperf training step beside stock Keras's and PyTorch's?

    python experiments/peers.py --models=resnet50 --precision=float32,mixed_float16
    python experiments/peers.py --models=MobileNetV2 --precision=float32    # with kp.accelerate

Each peer is a process of its own; peers_turns.py says how they share the machine. `ours is` is the
median of the steps' own ratios. `of peak` counts the operations of plain products and convolutions,
against a product in the precision's own units, so a route that needs fewer can pass 100%.
KERAS_BACKEND=jax runs both Keras peers on JAX. `distilbert` needs keras-hub.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peers_turns
import presenting
import turns
from absl import app, flags
from peers_turns import Run
from peers_workloads import WORKLOADS, Trace, Trial

from kerasperf.runtime import allocator, cores, devices
from kerasperf.runtime.errors import InputError, check_choice
from kerasperf.runtime.precision import PRECISIONS

_OURS = "kerasperf"
PEERS = (_OURS, "keras", "pytorch", "keras_xla", "pytorch_allocator", "pytorch_compiled")

_MODELS = flags.DEFINE_list("models", ["resnet50"], f"Of {', '.join(WORKLOADS)}.")
_PEERS = flags.DEFINE_list("peers", list(PEERS[:3]), f"Of {', '.join(PEERS)}.")
_PRECISION = flags.DEFINE_list("precision", ["float32", "mixed_float16"], "Precisions to run.")
_STEPS = flags.DEFINE_integer("steps", 7, "Timed steps of each peer.", lower_bound=1)
_WARMUP = flags.DEFINE_integer("warmup_steps", 2, "Untimed steps before them.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch_size", None, "Default: the model's.", lower_bound=1)
_SIZE = flags.DEFINE_integer("size", None, "Pixels a side, tokens or frames.", lower_bound=8)
_REPORT_TO = flags.DEFINE_string("report_to", None, "Internal: makes this process one run.")

Contender = tuple[str, str, str]  # model, precision, peer


def _trial(model: str, precision: str) -> Trial:
    usual, warmup = WORKLOADS[model], _WARMUP.value
    sizes = _BATCH.value or usual.batch_size, _SIZE.value or usual.size
    takes_turns = not devices.has_nvidia_driver()
    return Trial(model, precision, *sizes, warmup + _STEPS.value, warmup, takes_turns)


def _train(peer: str, trial: Trial) -> Trace:
    """Each peer imports its own framework, and no other."""
    if peer.startswith("pytorch"):
        if peer == "pytorch_allocator":
            allocator.tune_allocator(cores.usable_cores())
        import peers_torch

        return peers_torch.train(trial, compiled=peer == "pytorch_compiled")
    import peers_keras

    if peer == _OURS:
        return peers_keras.train(peers_keras.build_kerasperf(trial), trial)
    return peers_keras.train(peers_keras.build_stock(trial, peer == "keras_xla" or "auto"), trial)


def _command(contender: Contender, report: Path) -> list[str]:
    model, precision, peer = contender
    own = [f"--models={model}", f"--precision={precision}", f"--peers={peer}"]
    return [sys.executable, *sys.argv, *own, f"--report_to={report}"]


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
        if (waits or (precision, peer) != ("mixed_float16", "pytorch"))
        and (WORKLOADS[model].in_zoo or not peer.startswith("pytorch"))
    ]


@functools.cache
def _flops_of_sample(model: str) -> float:
    """PyTorch counts them, so they are 0 for a model that it does not build."""
    if not WORKLOADS[model].in_zoo:
        return 0
    import peers_torch

    trial = _trial(model, "float32")
    return peers_torch.flops_of_step(trial) / trial.batch_size


def _arithmetic(precision: str) -> str:
    """The type whose peak counts: the precision's own where this CPU has units for it."""
    dtype = precision.removeprefix("mixed_")
    return dtype if dtype in devices.describe_cpu().fast_dtypes else "float32"


def _rows(
    model: str, results: dict[Contender, Run], peaks: dict[str, float]
) -> list[dict[str, Any]]:
    rows = []
    for (_, precision, peer), run in results.items():
        ours = results.get((model, precision, _OURS)) if peer != _OURS else None
        rates = turns.rate_cells("samples/s", _trial(model, precision).batch_size, run.seconds)
        flops = _flops_of_sample(model) * rates["samples/s"] or None
        peak = peaks.get(_arithmetic(precision))
        rows.append(
            {
                "workload": f"{model}, {precision}",
                "peer": peer,
                **rates,
                "ours is": ours and turns.speed_ratio(ours.seconds, run.seconds),
                "GFLOP/s": flops and flops / 1e9,
                "of peak": flops and peak and flops / peak,
                "peak GB": (run.trace.peak_bytes or 0) / 1e9,
                "first step s": run.first_step_seconds,
                "skipped": run.trace.skipped,
            }
        )
    return rows


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Only flags are taken. Received: {argv[1:]}.", exitcode=2)
    if _REPORT_TO.value:
        trace = _train(_PEERS.value[0], _trial(_MODELS.value[0], _PRECISION.value[0]))
        Path(_REPORT_TO.value).write_text(json.dumps(dataclasses.asdict(trace)))
        return
    try:
        contenders = _contenders()
    except InputError as error:
        raise app.UsageError(str(error), exitcode=2) from error
    rows = []
    for model in _MODELS.value:
        own = [contender for contender in contenders if contender[0] == model]
        commands = {contender: functools.partial(_command, contender) for contender in own}
        dtypes = {_arithmetic(precision) for _, precision, _ in own if WORKLOADS[model].in_zoo}
        results, peaks = peers_turns.race(commands, _trial(model, "float32"), dtypes)
        sizes = {peer: run.trace.parameters for (*_, peer), run in results.items()}
        if len(set(sizes.values())) > 1:
            sys.exit(f"The peers' {model} differ. Their parameters: {sizes}.")
        setups = {f"{run.trace.framework}, {run.trace.device}" for run in results.values()}
        title = f"{'; '.join(sorted(setups))}; {cores.usable_cores()} cores"
        rows += (own_rows := _rows(model, results, peaks))
        formats = {"ours is": ".2f", "of peak": ".0%", "peak GB": ".2f", "first step s": ".0f"}
        presenting.table(title, own_rows, formats)
    presenting.plot("Training steps", rows, x="workload", y="samples/s", series="peer")


if __name__ == "__main__":
    app.run(main)
