"""Starts a job on this host. Imports no TensorFlow."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from kerasperf.distribute.cluster import variables
from kerasperf.distribute.cluster.discovery import outer_placement
from kerasperf.distribute.cluster.placement import Placement
from kerasperf.distribute.launch import gpus, growth, supervisor
from kerasperf.distribute.launch.roster import Roster
from kerasperf.distribute.launch.supervisor import Ending, Plan
from kerasperf.runtime.cores import cores_per_worker
from kerasperf.runtime.devices import visible_gpus
from kerasperf.runtime.errors import BAD_INPUT, InputError, check_choice, check_count
from kerasperf.runtime.notices import notice

MOST_WORKERS = 256
_GPU = "CUDA_VISIBLE_DEVICES"
_SUPERVISE = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from kerasperf.distribute.launch.supervisor import main; sys.exit(main(*sys.argv[2:]))"
)


def launch(
    command: Sequence[str],
    workers: int,
    *,
    engine: str = "auto",
    isolate: bool | None = False,
    timeout: float | None = None,
    all_output: bool = False,
    max_restarts: int = 0,
    min_workers: int | None = None,
    virtual_workers: int | None = None,
    separate: bool = False,
) -> int:
    """Runs `command` once for each worker, and returns the job's exit code.

    Rank 0 has standard input and output. Of the others, only kerasperf's notices are shown, and
    the error of the first to fail. No process of the job outlives this call, or this process.

    Args:
        command: The program and its arguments. The program calls `kp.init`.
        workers: How many ranks to start. They share the cores, and get a GPU each.
        engine: What `kp.init(engine="auto")` means in the workers.
        isolate: Whether to cut the job off from every network, and so from this host's other
            users, where the system allows. None tries it too, and says nothing if it cannot.
        timeout: The seconds that a rank waits for the others, unless `kp.init` is given some.
        all_output: Whether to show every line of the other ranks too, after "[rank N]".
        max_restarts: How often to run the job again after it fails. It is not run again after
            exit code 2, which means bad input, or after a signal to this process.
        min_workers: Makes the job elastic. It goes on without a worker that is lost for good, down
            to this many, and takes that one back when it can. `max_restarts` then counts only the
            failures that this does not cure.
        virtual_workers: What `kp.init` takes by default. In an elastic job that is `workers`.
        separate: Whether the workers are a job of their own even if this process is one of several
            that srun, say, has started. By default the workers of all those make one job.

    Returns:
        0; the exit code of the first rank to fail, or 1 if a signal killed it; or 128 plus the
        number of a signal that ended this process's job.
    """
    check_count("workers", workers)
    check_count("max_restarts", max_restarts, 0)
    if workers > MOST_WORKERS:
        raise InputError(
            f"`workers` must be at most {MOST_WORKERS} on one host. Received: {workers}."
        )
    check_choice("engine", engine, variables.ENGINES)
    if engine == "single" and workers > 1:
        raise InputError(f'engine="single" cannot join {workers} workers. Use "auto".')
    if engine == "horovod" and workers > 1 and importlib.util.find_spec("horovod") is None:
        raise InputError(
            'Horovod is not installed. Run `kerasperf install-horovod`, or use engine="tensorflow".'
        )
    if not command or shutil.which(command[0]) is None:
        raise InputError(f"There is no program to run. Received the command: {list(command)}.")
    shared = {variables.ENGINE: engine, variables.TIMEOUT: str(variables.choose_timeout(timeout))}
    outer = None if separate or engine == "single" else outer_placement()
    if outer:
        _require_joinable(outer, isolate)
    shared |= _virtual_workers(workers, virtual_workers, is_elastic=min_workers is not None)
    if min_workers is None:
        roster, shares = None, divide_host(workers, outer)
    else:
        shares = _elastic_shares(workers, min_workers, outer)
        roster = Roster([share.get(_GPU, "") for share in shares], min_workers)
    own = [{**shared, **share} for share in shares]
    part = (outer.rank, outer.size) if outer else (0, 1)
    isolate = False if outer else isolate
    plan = Plan([os.fspath(word) for word in command], own, isolate, all_output, part)
    return _run_until_done(plan, roster, max_restarts)


def _run_until_done(whole: Plan, roster: Roster | None, max_restarts: int) -> int:
    plan, restarts = whole, 0
    while True:
        if roster:
            used = [whole.variables[slot] for slot in roster.used()]
            plan = dataclasses.replace(whole, variables=used, absent=roster.absent())
        ending, signals = _supervise(plan)
        if signals and ending.code:  # even if the job had failed, or stopped to grow, just before
            return 128 + signals[0]
        if ending.code in (0, BAD_INPUT):
            return ending.code
        if roster and roster.goes_on(ending):
            continue
        if restarts == max_restarts:
            return ending.code
        restarts += 1
        notice(f"starting the job again (restart {restarts} of {max_restarts}).")


def _virtual_workers(workers: int, given: int | None, *, is_elastic: bool) -> dict[str, str]:
    if given is not None:
        check_count("virtual_workers", given, workers)
    elif is_elastic and os.environ.get(name := variables.VIRTUAL_WORKERS):
        check_count(name, variables.whole_number(os.environ, name), workers)
    elif is_elastic:
        given = workers
    return {} if given is None else {variables.VIRTUAL_WORKERS: str(given)}


def _elastic_shares(workers: int, least: int, outer: Placement | None) -> list[dict[str, str]]:
    """As `divide_host`. A host that has lost GPUs already starts with those that it has."""
    check_count("min_workers", least)
    growth.least_seconds()  # a bad value is refused now, and not when a worker is lost
    if least > workers:
        raise InputError(f"`min_workers` must be at most `workers`, {workers}. Received: {least}.")
    if outer:
        raise InputError(
            f"{outer}, and --min_workers is for a job on one host. Across hosts, use torchrun with "
            "--nnodes=MIN:MAX, or have your scheduler run the job again."
        )
    count = len(visible_gpus())
    if least <= count < workers:
        notice(f"this host has GPUs for {count} of the {workers} workers. Starting those.")
    shares = divide_host(max(least, min(count or workers, workers)))
    full = {variables.SLOTS: str(workers), **_library_threads(cores_per_worker(workers))}
    if not count:
        return [{**share, **full} for share in shares]
    return [{**full, _GPU: name} for name in gpus.lasting_names([s[_GPU] for s in shares])]


def _require_joinable(outer: Placement, isolate: bool | None) -> None:
    outer.require_no_doubt()
    cure = f"set {variables.SEPARATE}=1 if each `kerasperf launch` is meant to be a job of its own"
    if outer.launcher == "kerasperf":
        raise InputError(
            f"{outer}, so it cannot launch more. Launch all workers at once, or {cure}."
        )
    if isolate:
        raise InputError(
            f"{outer}, and isolated workers could not join the others'. Leave --isolate out, or "
            f"{cure}."
        )


def _supervise(plan: Plan) -> tuple[Ending, list[int]]:
    """Runs the job once. Returns how it ended, and the signals that asked this process to stop."""
    # The supervisor does the work. It sees this pipe close even if this process is killed.
    reader, writer = os.pipe()
    answer, answering = os.pipe()
    # The package's folder may be on the path of this process alone.
    program = [sys.executable, "-P", "-c", _SUPERVISE, str(Path(__file__).parents[3])]
    program += [str(reader), str(answering), json.dumps(dataclasses.asdict(plan))]
    sys.stdout.flush()
    sys.stderr.flush()
    with (
        open(writer, "wb", buffering=0),
        open(answer, "rb") as answers,
        _passing_signals(writer) as signals,
    ):
        # Until it has its handlers, Ctrl-C would end it with a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            process = subprocess.Popen(program, pass_fds=[reader, answering])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(reader)
            os.close(answering)
        told, code = answers.read(), process.wait()
    ending = Ending(**json.loads(told)) if told else Ending(code if code >= 0 else 128 - code)
    return ending, signals


def divide_host(workers: int, outer: Placement | None = None) -> list[dict[str, str]]:
    """The variables that give each worker its GPU and its share of the cores.

    `outer` is this launcher's place, if others may share the host with it.
    """
    names = visible_gpus()
    if 0 < len(names) < workers:
        raise InputError(
            f"{workers} workers need a GPU each, and this host has {len(names)}. Start at most "
            f'{len(names)}, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    before, launchers = (outer.local_rank, outer.local_size) if outer else (0, 1)
    cores = min(
        cores_per_worker(workers), cores_per_worker(workers * launchers, maybe_pinned=bool(outer))
    )
    shared = _library_threads(cores)
    if not names:
        return [shared] * workers
    own = (names[(before * workers + worker) % len(names)] for worker in range(workers))
    return [{**shared, _GPU: gpu} for gpu in own]


def _library_threads(cores: int) -> dict[str, str]:
    """kp.init sizes the backend's pools. This is for NumPy's and the other libraries'."""
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores))}


@contextlib.contextmanager
def _passing_signals(pipe: int) -> Iterator[list[int]]:
    passed: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        passed.append(number)
        with contextlib.suppress(OSError):
            os.write(pipe, bytes([number]))

    numbers = (
        supervisor.stop_signals() if threading.current_thread() is threading.main_thread() else []
    )
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield passed
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
