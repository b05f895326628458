"""`kerasperf doctor`: what this machine offers, and what is wrong with its set-up."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psutil

from kerasperf import backend
from kerasperf.backend import choice
from kerasperf.cli import backend_flag, commands, output
from kerasperf.distribute import job
from kerasperf.distribute.joining import load_horovod
from kerasperf.runtime import cores, devices
from kerasperf.runtime.errors import JobError
from kerasperf.runtime.notices import printable
from kerasperf.runtime.settings import Settings
from kerasperf.runtime.version import VERSION
from kerasperf.training.initialization import init

_BUSY_SHARE = 0.25
_WATCH_SECONDS = 0.5
# An extra, and the modules that it brings.
_EXTRAS = {
    "text": ("sacrebleu", "sentencepiece"),
    "speech": ("av", "jiwer", "soxr"),
    "parquet": ("pyarrow",),
    "report": ("matplotlib", "tensorboard"),
    "hub": ("huggingface_hub", "safetensors"),
}


class _Backend(NamedTuple):
    title: str
    cuda_package: str
    thread_variables: tuple[str, ...]  # the first sizes the pool that computes
    has_horovod: bool = True
    has_onednn: bool = True


_BACKENDS = {
    "tensorflow": _Backend(
        "TensorFlow",
        "tensorflow[and-cuda]",
        ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
    ),
    "jax": _Backend("JAX", ".[jax-cuda]", ("PJRT_NPROC",), has_horovod=False, has_onednn=False),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """What `doctor` found.

    Attributes:
        gpus: How many the backend sees.
        busy_share: Of the cores that this process may run on, how much others were using.
        horovod: Which of Gloo, MPI and NCCL it was built with; None if it is not there to use.
        horovod_error: Why it does not load, though it is installed.
        variables: The user's environment, before `kp.init` added to it.
    """

    settings: Settings
    backend: str
    gpus: int
    has_driver: bool
    busy_share: float
    horovod: tuple[str, ...] | None
    horovod_error: str | None
    has_tensorflow: bool
    has_mpiexec: bool
    variables: Mapping[str, str]


def doctor(call: commands.Call) -> int:
    backend_flag.choose(call.flags)
    machine = examine()
    if job.rank() == 0:
        wrong = [textwrap.fill(f"- {p}", 100, subsequent_indent="  ") for p in problems(machine)]
        ending = "\n".join(["What is wrong:", *wrong]) if wrong else "Nothing is wrong."
        print(f"{output.table(dict(_rows(machine)))}\n\n{printable(ending)}")
    return 0


def examine() -> Machine:
    """Starts the backend as a run would."""
    variables, loads = dict(os.environ), psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    own = [loads[cpu] for cpu in cores.affinity() if cpu < len(loads)]
    try:
        settings = init("float32")
    except ImportError as error:
        raise JobError(f"Keras or its backend does not load: {error}") from error
    horovod, horovod_error = _horovod() if _BACKENDS[backend.name()].has_horovod else (None, None)
    return Machine(
        settings=settings,
        backend=backend.name(),
        gpus=backend.setup.gpu_count(),
        has_driver=devices.has_nvidia_driver(),
        busy_share=0 if job.in_job() else sum(own) / 100 / max(1, len(own)),  # ranks start up
        horovod=horovod,
        horovod_error=horovod_error,
        has_tensorflow=choice.is_installed("tensorflow"),
        has_mpiexec=shutil.which("mpiexec") is not None,
        variables=variables,
    )


def problems(machine: Machine) -> Iterator[str]:
    """Each thing that would slow or stop a run, with its cure."""
    settings, variables, own = machine.settings, machine.variables, _BACKENDS[machine.backend]
    if not machine.has_tensorflow:
        yield (
            "TensorFlow is missing, and the file readers need its tf.data. To train on more than "
            "synthetic data: pip install tensorflow"
        )
    if machine.has_driver and not machine.gpus:
        hidden = variables.get("CUDA_VISIBLE_DEVICES")
        yield f"There is an NVIDIA driver, but {own.title} finds no GPU. " + (
            f'Install its CUDA libraries: pip install "{own.cuda_package}"'
            if hidden is None
            else f"Check CUDA_VISIBLE_DEVICES={hidden!r}."
        )
    yield from _thread_problems(settings, variables, own.thread_variables)
    if own.has_onednn and not settings.device.is_gpu and settings.onednn is False:
        yield "TF_ENABLE_ONEDNN_OPTS turns oneDNN off, which slows most models. Unset it."
    if machine.busy_share >= _BUSY_SHARE:
        yield (
            f"Other processes are using {machine.busy_share:.0%} of these cores. A run will be "
            "slower, and its timings noisy."
        )
    rebuild = "Run `kerasperf install-horovod"
    if machine.horovod_error:
        yield f"Horovod does not load ({machine.horovod_error}). {rebuild} --force`."
    elif machine.horovod is not None:
        if machine.gpus > 1 and "NCCL" not in machine.horovod:
            yield f"Horovod lacks NCCL, so gradients pass through the host. {rebuild} --nccl`."
        if machine.has_mpiexec and "MPI" not in machine.horovod:
            yield f"Horovod lacks MPI, so `mpiexec` cannot start a job. {rebuild} --mpi`."


def _thread_problems(
    settings: Settings, variables: Mapping[str, str], names: tuple[str, ...]
) -> Iterator[str]:
    own = settings.worker_cores
    for name in (*names, "OMP_NUM_THREADS"):
        value = variables.get(name, "").strip()
        threads = int(value) if value.isdecimal() else 0
        if threads > max(2, own):
            yield f"{name}={threads} is more than a worker's {own} cores. Unset it."
        elif 0 < threads < own and name == names[0] and not settings.device.is_gpu:
            yield f"{name}={threads} leaves some of a worker's {own} cores idle. Unset it."
    if settings.device.is_gpu and own <= settings.threads.gpu:
        yield (
            f"A worker has {own} cores, and launching its GPU's kernels takes "
            f"{settings.threads.gpu}, so reading data will slow it. Give it more cores."
        )


def _horovod() -> tuple[tuple[str, ...] | None, str | None]:
    hvd, error = load_horovod()
    if hvd is None:
        return None, error
    built = {"Gloo": hvd.gloo_built(), "MPI": hvd.mpi_built(), "NCCL": hvd.nccl_built()}
    return tuple(name for name, is_built in built.items() if is_built), None


def _rows(machine: Machine) -> Iterator[tuple[str, str]]:
    import keras

    settings, own = machine.settings, _BACKENDS[machine.backend]
    device, threads = settings.device, settings.threads
    yield "backend", machine.backend
    yield "device", f"{f'{machine.gpus} x ' * device.is_gpu}{device.kind} ({device.name})"
    units = " and ".join(device.fast_dtypes)
    yield "16-bit units", units or "none, so --precision=float32 is the fastest here"
    quota = cores.cgroup_quota()
    limits = f"affinity {len(cores.affinity())}, quota {'none' if quota is None else f'{quota:g}'}"
    yield "usable cores", f"{settings.usable_cores} of {os.cpu_count()} ({limits})"
    memory = psutil.virtual_memory()
    yield "memory", f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"
    pools = {"intra-op": threads.intra_op, "inter-op": threads.inter_op}
    pools |= {"data": threads.data, "GPU": threads.gpu}
    yield "threads", ", ".join(f"{size} {pool}" for pool, size in pools.items() if size)
    switches = {"oneDNN": settings.onednn, "XLA": settings.xla, "allocator": settings.allocator}
    yield "runtime", ", ".join(f"{name} {'on' if on else 'off'}" for name, on in switches.items())
    versions = f"{own.title} {backend.setup.version()}, Keras {keras.__version__}"
    yield "versions", f"kerasperf {VERSION}, {versions}, Python {platform.python_version()}"
    horovod = "no Horovod (`kerasperf install-horovod` builds it)"
    if machine.horovod is not None:
        version = importlib.metadata.version("horovod").partition("+")[0]
        horovod = f"Horovod {version} with {', '.join(machine.horovod)}"
    yield "engines", f"{own.title}'s" + f"; {horovod}" * own.has_horovod
    if job.size() > 1:
        yield "job", f"{job.size()} workers, joined by {job.engine().name}"
    missing = [e for e, names in _EXTRAS.items() if not all(map(importlib.util.find_spec, names))]
    install = f'missing: pip install ".[{",".join(missing)}]"'
    yield "extras", install if missing else "all installed"
