"""The PyTorch peers of peers.py: the workloads in `torch.nn`, and their training loop."""

from collections.abc import Sequence
from typing import Any

import peers_workloads as sizes
import torch
from peers_workloads import Trace, Trial
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from kerasperf.runtime import devices, memory


def train(trial: Trial, compiled: bool = False) -> Trace:
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")  # TF32, as JAX has it
    model, inputs, labels = _build(trial, device)
    if trial.workload.optimizer == "Adam":
        optimizer = torch.optim.Adam(model.parameters(), sizes.LEARNING_RATE, fused=True)
    else:
        optimizer = torch.optim.SGD(
            model.parameters(), sizes.LEARNING_RATE, sizes.MOMENTUM, fused=True
        )
        for weight in model.parameters():  # a skipped first update would leave them unset
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    mixed = trial.precision != "float32"
    dtype = getattr(torch, trial.precision.removeprefix("mixed_"))
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    trace = Trace(
        sum(weight.numel() for weight in model.parameters()),
        f"PyTorch {torch.__version__}",
        torch.cuda.get_device_name() if on_gpu else devices.describe_cpu().name,
    )
    forward, loss_of = (torch.compile(f) if compiled else f for f in (model, model.loss))
    for _ in range(trial.steps):
        optimizer.zero_grad()
        with torch.autocast(device, dtype if mixed else None, enabled=mixed):
            loss = loss_of(forward(*inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scale = scaler.get_scale()
        scaler.update()
        trace.end_step(loss.item(), scaler.get_scale() >= scale, trial)
    trace.peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else memory.peak_host_bytes()
    return trace


def flops_of_step(trial: Trial) -> int:
    """The operations in a step's products and convolutions, counted on shapes alone."""
    model, inputs, _ = _build(trial, "meta")
    with FlopCounterMode(display=False) as counter:
        model(*inputs).sum().backward()
    return counter.get_total_flops()


def _build(trial: Trial, device: str) -> tuple[Any, list[Any], Any]:
    kind = {"resnet": ResNet, "transformer": Transformer, "speech": Speech}[trial.workload.family]
    inputs, labels = trial.batch()
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    with torch.device(device):
        model = kind(trial.size, **trial.workload.shape)
        return model, [torch.tensor(part) for part in inputs], torch.tensor(labels).long()


def _unit(inputs: int, filters: int, window: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, filters, window, stride, window // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            _unit(inputs, width, 1),
            nn.ReLU(inplace=True),
            _unit(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _unit(width, 4 * width, 1),
        )
        projected = inputs != 4 * width
        self.shortcut = _unit(inputs, 4 * width, 1, stride) if projected else nn.Identity()

    def forward(self, x: Any) -> Any:
        return self.main(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Sequential):
    def __init__(self, size: int, depths: Sequence[int]) -> None:
        super().__init__(_unit(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        channels = 64
        for stage, depth in enumerate(depths):
            for block in range(depth):
                self.append(Bottleneck(channels, 64 * 2**stage, 2 if stage and not block else 1))
                channels = 256 * 2**stage
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, sizes.CLASSES)])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Any) -> Any:
        return super().forward(images.permute(0, 3, 1, 2))

    def loss(self, logits: Any, labels: Any) -> Any:
        return functional.cross_entropy(logits, labels)


class Transformer(nn.Module):
    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        heads = width // 64
        self.table = nn.Embedding(sizes.VOCABULARY, width)
        nn.init.normal_(self.table.weight, std=width**-0.5)
        self.signal = torch.tensor(sizes.position_signal(size, width))
        self.future = torch.ones(size, size, dtype=torch.bool).triu(1)
        self.dropout = nn.Dropout(dropout)
        self.stacks = nn.Transformer(
            width, heads, 6, 6, 4 * width, dropout, batch_first=True, norm_first=True
        )
        for block in [*self.stacks.encoder.layers, *self.stacks.decoder.layers]:
            for name in {"self_attn", "multihead_attn"} & set(dir(block)):  # only these lose biases
                attention = nn.MultiheadAttention(width, heads, 0.1, bias=False, batch_first=True)
                setattr(block, name, attention)

    def forward(self, source: Any, target: Any) -> Any:
        states = self.stacks(
            self._embed(source),
            self._embed(functional.pad(target[:, :-1], (1, 0))),
            tgt_mask=self.future,
            tgt_is_causal=True,
            src_key_padding_mask=source == 0,
            memory_key_padding_mask=source == 0,
        )
        return functional.linear(states, self.table.weight)

    def _embed(self, ids: Any) -> Any:
        return self.dropout(self.table(ids) * self.table.embedding_dim**0.5 + self.signal)

    def loss(self, logits: Any, labels: Any) -> Any:
        return functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), ignore_index=0, label_smoothing=sizes.SMOOTHING
        )


class Speech(nn.Module):
    def __init__(self, size: int, jasper: bool) -> None:
        super().__init__()

        def unit(inputs: int, filters: int, window: int, stride: int = 1, gap: int = 1) -> Any:
            margin = window // 2 * gap
            convolution = nn.Conv1d(inputs, filters, window, stride, margin, gap, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm1d(filters, 1e-3))

        def activate(dropout: float) -> Any:
            relu = nn.ReLU(inplace=True) if jasper else nn.Hardtanh(0, 20, inplace=True)
            return nn.Sequential(relu, nn.Dropout(dropout))

        self.first = nn.Sequential(unit(sizes.MELS, 256, 11, 2), activate(0.2))
        self.blocks, widths = nn.ModuleList(), [256]
        for window, filters, dropout in sizes.SPEECH_GROUPS:
            for repeats in (5, 5) if jasper else (3,):
                main = nn.Sequential(unit(widths[-1], filters, window))
                for _ in range(repeats - 1):
                    main.extend([activate(dropout), unit(filters, filters, window)])
                shortcuts = nn.ModuleList(unit(width, filters, 1) for width in widths if jasper)
                self.blocks.append(nn.ModuleList([main, shortcuts, activate(dropout)]))
                widths.append(filters)
        self.last = nn.Sequential(
            unit(widths[-1], 896, 29, gap=2), activate(0.4), unit(896, 1024, 1), activate(0.4)
        )
        self.logits = nn.Linear(1024, sizes.LETTERS)

    def forward(self, features: Any, frames: Any) -> Any:
        earlier = [self.first(features.transpose(1, 2))]
        for main, shortcuts, activate in self.blocks:
            x = main(earlier[-1])
            for shortcut, block in zip(shortcuts, earlier, strict=False):
                x = x + shortcut(block)
            earlier.append(activate(x))
        return self.logits(self.last(earlier[-1]).transpose(1, 2))

    @torch.compiler.disable  # CTC's shapes depend on its data
    def loss(self, logits: Any, labels: Any) -> Any:
        frames, letters = (torch.full((len(x),), x.shape[1]) for x in (logits, labels))
        scores = logits.float().log_softmax(-1).transpose(0, 1)
        total = functional.ctc_loss(scores, labels, frames, letters, sizes.LETTERS - 1, "sum")
        return total / len(labels)
