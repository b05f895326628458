"""Runs a script as a job of real processes.

Only rank 0's standard output is sure to come back, so have the other ranks write files or send
their results to rank 0. A script calls `kp.init()` with engine="auto".
"""

import contextlib
import functools
import glob
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kerasperf.runtime.devices import has_nvidia_driver

REQUIRED = os.environ.get("KERASPERF_REQUIRE_HOROVOD") == "1"
_LAUNCH = (
    "import sys; from kerasperf.distribute.launch.launcher import launch; "
    "sys.exit(launch(sys.argv[4:], int(sys.argv[1]), engine=sys.argv[2], **eval(sys.argv[3])))"
)
_STARTUP = str(Path(__file__).with_name("startup"))
_QUICK_XLA = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_cpu_use_fusion_emitters=false"
)


@functools.cache
def quick_jax():
    """Variables that have JAX make a CPU's machine code in a third of the time.

    On tiny models that is most of a test. They are for JAX alone: a flag that XLA does not know
    ends the process, and TensorFlow's XLA lacks one. Set XLA_FLAGS, even to "", to do without.
    """
    if "XLA_FLAGS" in os.environ or has_nvidia_driver():
        return {}
    variables = {"XLA_FLAGS": _QUICK_XLA}
    trial = [sys.executable, "-c", "import jax; jax.jit(abs)(1)"]
    done = subprocess.run(trial, env={**os.environ, **variables}, capture_output=True)
    return {} if done.returncode else variables


def variables_of(backend):
    """Those that a process on `backend` is started with."""
    return {"KERAS_BACKEND": backend, **(quick_jax() if backend == "jax" else {})}


def name_of(engine):
    """What `kp.init` calls a test's engine."""
    return {"gloo": "horovod", "mpi": "horovod", "jax-mpi": "jax"}.get(engine, engine)


def backend_of(engine):
    return "jax" if name_of(engine) == "jax" else "tensorflow"


@functools.cache
def missing(engine):
    """Why `engine` cannot be tested here, or None."""
    if importlib.util.find_spec(backend_of(engine)) is None:
        return f"{backend_of(engine)} is not installed"
    if engine in ("tensorflow", "jax") or REQUIRED:
        return None
    if engine == "jax-mpi":
        return None if shutil.which("mpirun") else "Open MPI is not installed"
    spec = importlib.util.find_spec("horovod")
    if spec is None:
        return "Horovod is not installed: run `kerasperf install-horovod`"
    if engine == "mpi":
        libraries = glob.glob(f"{Path(spec.origin).parent}/tensorflow/mpi_lib*.so")
        linked = any(b"MPI_Init" in Path(library).read_bytes() for library in libraries)
        if not shutil.which("mpirun") or not linked:
            return "Horovod has no MPI: install Open MPI, then run `kerasperf install-horovod`"
    return None


def needs(engine):
    """A mark that skips a test where `engine` is missing."""
    return pytest.mark.skipif(missing(engine) is not None, reason=missing(engine) or "")


def engines(*names):
    """Parameters that are skipped where their engine is missing."""
    return [pytest.param(name, marks=needs(name)) for name in names]


TF_ENGINES = engines("tensorflow", "gloo", "mpi")
JAX_ENGINES = engines("jax", "jax-mpi")  # the same engine, under our launcher and under mpirun
ENGINES = TF_ENGINES + JAX_ENGINES


def chosen(request, test):
    """The parameters with which `test` runs in this session, so that a job makes no others."""
    items = request.session.items
    return [item.callspec.params for item in items if getattr(item, "function", None) is test]


def job_command(script, workers, engine, args=(), **options):
    """The command that starts the job. `options` go to kerasperf's launcher."""
    variables = map("=".join, variables_of(backend_of(engine)).items())
    program = ["env", *variables, sys.executable, os.fspath(script), *map(str, args)]
    if engine in ("mpi", "jax-mpi"):
        flags = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        local = "--mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none"
        return ["mpirun", *flags.split(), *local.split(), "-np", str(workers), *program]
    options = {"isolate": True, **options}
    return [sys.executable, "-c", _LAUNCH, str(workers), name_of(engine), repr(options), *program]


def start(command, env=None, **options):
    """Starts `command` in a process group of its own, with its output captured."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = {**os.environ, **(env or {})}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _STARTUP]))
    return subprocess.Popen(
        command,
        env=env,
        text=True,
        start_new_session=True,
        **{**streams, **options},
    )


def finish(process, timeout=240):
    """Waits for a process from `start`. One that takes too long is ended, and fails the test."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill(process)
        stdout, stderr = process.communicate()
        pytest.fail(f"The job did not end within {timeout} s.\n{stdout}\n{stderr}")
    except BaseException:
        kill(process)
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def kill(process):
    """Ends a process from `start`, and all below it."""
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_job(script, workers, engine, args=(), timeout=240, env=None):
    """Runs the file `script` on one of `ENGINES`, and returns a CompletedProcess."""
    return finish(start(job_command(script, workers, engine, args), env), timeout)
