"""One model in one precision on one peer. Run as a program, it times the case that it is given."""

import dataclasses
import functools
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from peers_workloads import WORKLOADS, Trace, Trial

from gpu_check import scheduling
from gpu_check.stopwatch import Steps, Stopwatch, Timing

OURS, STOCK, TORCH, PATHS = PEERS = ("kerasperf", "keras", "pytorch_compiled", "gpu_paths")
# The batch and the size on a GPU, and the workload that stands in without one.
MODELS = {
    "resnet50": (256, 224, "toy_resnet"),
    "transformer_base": (256, 64, "toy_transformer"),
    "wave2letter_plus": (32, 1280, "toy_wave2letter"),
    "ResNet50": (256, 224, "toy_stock_resnet"),
    "stock_attention": (256, 64, "toy_stock_attention"),
}
STEPS, TOY_STEPS = Steps(20, 5, 3, 15), Steps(2, 1, 2, 2)
RESULT = "result.json"
_XLA_COMPILED = "/jax/core/compile/backend_compile_duration"
_STEP_NAMES = ("train_step", "whole")  # what XLA is given by Keras, and under `kp.compile`

Ask = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    precision: str
    peer: str
    is_toy: bool
    gpu_paths: str = "all"

    @property
    def is_wanted(self) -> bool:
        """A stock model, and paths other than the defaults, are timed in one precision."""
        if not WORKLOADS[self.model].in_zoo:
            others = (STOCK, PATHS) if self.is_toy else (OURS, STOCK, PATHS)
            return self.precision == "mixed_float16" and self.peer in others
        return self.peer != PATHS or self.precision == "mixed_float16"

    @property
    def name(self) -> str:
        return f"{self.model}-{self.precision}-{self.peer}"

    @property
    def steps(self) -> Steps:
        return TOY_STEPS if self.is_toy else STEPS

    @property
    def trial(self) -> Trial:
        name, (batch_size, size, toy) = self.model, MODELS[self.model]
        if self.is_toy:
            name, batch_size, size = toy, WORKLOADS[toy].batch_size, WORKLOADS[toy].size
        paths = self.gpu_paths if self.peer == PATHS else "auto"
        return Trial(name, self.precision, batch_size, size, self.steps.total, gpu_paths=paths)

    @property
    def compiler(self) -> str:
        """Inductor's C++ is slow to build, so one toy case has it. The others are only traced."""
        if self.peer != TORCH:
            return "xla"
        is_chosen = (self.model, self.precision) == ("wave2letter_plus", "float32")
        return "inductor" if is_chosen or not self.is_toy else "aot_eager"


@dataclasses.dataclass(frozen=True)
class Result:
    """`loss` is the mean over all steps, so one that is not finite shows."""

    framework: str
    device: str
    parameters: int
    peak_bytes: int | None
    loss: float
    timing: Timing

    @classmethod
    def of(cls, trace: Trace, peak_bytes: int | None, loss: float, timing: Timing) -> "Result":
        return cls(trace.framework, trace.device, trace.parameters, peak_bytes, loss, timing)

    @classmethod
    def read(cls, folder: Path) -> "Result":
        fields = json.loads((folder / RESULT).read_text())
        return cls(**{**fields, "timing": Timing(**fields["timing"])})

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.timing.step_seconds)


def _time_keras(case: Case, ask: Ask) -> Result:
    import peers_keras

    trial = case.trial
    model = (peers_keras.build_stock if case.peer == STOCK else peers_keras.build_kerasperf)(trial)

    import jax
    import keras

    begun = 0

    def skipped() -> int:
        model.state_sync()
        return begun - int(model.optimizer.iterations.numpy())

    watch = Stopwatch(case.steps, ask, lambda: jax.block_until_ready(jax.live_arrays()), skipped)

    def listen(event: str, _: float, fun_name: str = "", **__: object) -> None:
        if event == _XLA_COMPILED:
            watch.compiled(is_step=any(name in fun_name for name in _STEP_NAMES))

    # With an `on_train_batch_end`, `fit` would wait for the logs of every step.
    class Edges(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
            nonlocal begun
            begun = batch
            watch.before_step(batch)

    jax.monitoring.register_event_duration_secs_listener(listen)
    history = model.fit(
        peers_keras.batches(trial),
        steps_per_epoch=trial.steps,
        callbacks=[Edges()],
        shuffle=False,
        verbose=0,
    )
    loss = float(history.history["loss"][0])
    return Result.of(peers_keras.new_trace(model), peers_keras.peak_bytes(), loss, watch.timing)


def _time_torch(case: Case, ask: Ask) -> Result:
    import peers_torch
    import torch
    from torch._functorch import config

    if not (case.is_toy or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} cannot use the GPU.")
    # Else the backward pass is compiled while the forward pass's activations fill the card.
    if hasattr(config, "force_non_lazy_backward_lowering"):
        config.force_non_lazy_backward_lowering = True

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> object:
        compiled = torch._dynamo.lookup_backend(case.compiler)(graph, inputs)
        watch.compiled(is_step=True)
        return compiled

    training = peers_torch.Training(case.trial, backend)
    wait = (torch.cuda if training.on_gpu else torch.cpu).synchronize
    watch, losses = Stopwatch(case.steps, ask, wait, training.skipped), []
    for step in range(case.steps.total):
        watch.before_step(step)
        losses.append(training.step())
    loss = torch.stack(losses).float().mean().item()
    return Result.of(training.trace, training.peak_bytes(), loss, watch.timing)


def main() -> None:
    case, folder = Case(**json.loads(sys.argv[1])), Path(os.environ[scheduling.FOLDER])
    ask = functools.partial(scheduling.ask, folder)
    result = (_time_torch if case.peer == TORCH else _time_keras)(case, ask)
    (folder / RESULT).write_text(json.dumps(dataclasses.asdict(result)))
    ask(scheduling.DONE)


if __name__ == "__main__":
    main()
