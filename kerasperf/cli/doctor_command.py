"""`kerasperf doctor`: what this machine offers, and what is wrong with its set-up."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import textwrap
from collections.abc import Iterator, Mapping

import psutil

from kerasperf.cli import commands, output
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
    "speech": ("jiwer", "soundfile", "soxr"),
    "report": ("matplotlib", "tensorboard"),
    "hub": ("huggingface_hub", "safetensors"),
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """What `doctor` found.

    Attributes:
        gpus: How many TensorFlow sees.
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
    has_mpiexec: bool
    variables: Mapping[str, str]


def doctor(call: commands.Call) -> int:
    machine = examine()
    if job.rank() == 0:
        wrong = [textwrap.fill(f"- {p}", 100, subsequent_indent="  ") for p in problems(machine)]
        ending = "\n".join(["What is wrong:", *wrong]) if wrong else "Nothing is wrong."
        print(f"{output.table(dict(_rows(machine)))}\n\n{printable(ending)}")
    return 0


def examine() -> Machine:
    """Starts TensorFlow as a run would."""
    variables, loads = dict(os.environ), psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    own = [loads[cpu] for cpu in cores.affinity() if cpu < len(loads)]
    try:
        settings = init("float32")
        import keras
        import tensorflow as tf
    except ImportError as error:
        raise JobError(f"Keras or TensorFlow does not load: {error}") from error
    horovod, horovod_error = _horovod()
    return Machine(
        settings=settings,
        backend=keras.config.backend(),
        gpus=len(tf.config.list_physical_devices("GPU")),
        has_driver=devices.has_nvidia_driver(),
        busy_share=0 if job.in_job() else sum(own) / 100 / max(1, len(own)),  # ranks start up
        horovod=horovod,
        horovod_error=horovod_error,
        has_mpiexec=shutil.which("mpiexec") is not None,
        variables=variables,
    )


def problems(machine: Machine) -> Iterator[str]:
    """Each thing that would slow or stop a run, with its cure."""
    settings, variables = machine.settings, machine.variables
    if machine.backend != "tensorflow":
        yield (
            f"Keras uses its {machine.backend} backend, and the commands need TensorFlow's. Set "
            "KERAS_BACKEND=tensorflow."
        )
    if machine.has_driver and not machine.gpus:
        hidden = variables.get("CUDA_VISIBLE_DEVICES")
        yield "There is an NVIDIA driver, but TensorFlow finds no GPU. " + (
            'Install its CUDA libraries: pip install "tensorflow[and-cuda]"'
            if hidden is None
            else f"Check CUDA_VISIBLE_DEVICES={hidden!r}."
        )
    yield from _thread_problems(settings, variables)
    if not settings.device.is_gpu and settings.onednn is False:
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


def _thread_problems(settings: Settings, variables: Mapping[str, str]) -> Iterator[str]:
    own = settings.worker_cores
    for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
        value = variables.get(name, "").strip()
        threads = int(value) if value.isdecimal() else 0
        if threads > max(2, own):
            yield f"{name}={threads} is more than a worker's {own} cores. Unset it."
        elif 0 < threads < own and "INTRA" in name and not settings.device.is_gpu:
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
    import tensorflow as tf

    settings = machine.settings
    device, threads = settings.device, settings.threads
    yield "device", f"{f'{machine.gpus} x ' * device.is_gpu}{device.kind} ({device.name})"
    units = " and ".join(device.fast_dtypes)
    yield "16-bit units", units or "none, so --precision=float32 is the fastest here"
    quota = cores.cgroup_quota()
    limits = f"affinity {len(cores.affinity())}, quota {'none' if quota is None else f'{quota:g}'}"
    yield "usable cores", f"{settings.usable_cores} of {os.cpu_count()} ({limits})"
    memory = psutil.virtual_memory()
    yield "memory", f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"
    pools = f"{threads.intra_op} intra-op, {threads.inter_op} inter-op, {threads.data} data"
    yield "threads", pools + f", {threads.gpu} GPU" * device.is_gpu
    switches = {"oneDNN": settings.onednn, "XLA": settings.xla, "allocator": settings.allocator}
    yield "runtime", ", ".join(f"{name} {'on' if on else 'off'}" for name, on in switches.items())
    versions = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    yield "versions", f"kerasperf {VERSION}, {versions}, Python {platform.python_version()}"
    horovod = "no Horovod (`kerasperf install-horovod` builds it)"
    if machine.horovod is not None:
        version = importlib.metadata.version("horovod").partition("+")[0]
        horovod = f"Horovod {version} with {', '.join(machine.horovod)}"
    yield "engines", f"TensorFlow's; {horovod}"
    if job.size() > 1:
        yield "job", f"{job.size()} workers, joined by {job.engine().name}"
    missing = [e for e, names in _EXTRAS.items() if not all(map(importlib.util.find_spec, names))]
    install = f'missing: pip install ".[{",".join(missing)}]"'
    yield "extras", install if missing else "all installed"
