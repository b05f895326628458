"""Gives the backend the settings that suit this worker's device and cores.

JAX can join a job only before it has started. So `kp.init` calls `configure`, joins, and then
calls `start`.
"""

import dataclasses
import functools
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from kerasperf import backend
from kerasperf.backend import choice
from kerasperf.distribute.cluster.variables import sharing_cores
from kerasperf.runtime import cores, devices, noise, settings
from kerasperf.runtime.allocator import tune_allocator
from kerasperf.runtime.gpu_paths import defaults, parse
from kerasperf.runtime.notices import notice
from kerasperf.runtime.settings import Settings
from kerasperf.runtime.threads import plan_threads

_RECORDED_PREFIXES = (
    *("TF_", "JAX_", "XLA_", "PJRT_"),
    *("ONEDNN_", "OMP_", "MALLOC_", "NCCL_", "CUDA_VISIBLE"),
)
_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "KEY", "CONFIG")


def configure(
    precision: str,
    *,
    local_rank: int,
    local_size: int,
    maybe_pinned: bool,
    in_job: bool = False,
    threads: dict[str, int | None],
    onednn: bool | None,
    allocator: bool,
    gpu_paths: str | Sequence[str],
    compilation_cache: bool,
    verbose: bool,
) -> Settings:
    """Imports Keras and applies the runtime settings, without starting the backend's devices.

    An explicit argument wins over an environment variable, which wins over our default. Of the
    result's device only the kind is known: `start` tells the rest.
    """
    setup, paths = backend.setup, parse(gpu_paths)
    if "keras" not in sys.modules:
        choice.use(backend.name())
    worker_cores = cores.cores_per_worker(sharing_cores(local_size), maybe_pinned=maybe_pinned)
    given = {pool: size for pool, size in threads.items() if size is not None}
    threads = {**setup.threads_from_environment(), **given}
    plan_threads(worker_cores, on_gpu=False, **threads)  # refuses bad sizes before the slow import
    if in_job and threads.get("inter_op") == 1:
        threads["inter_op"] = 2  # a virtual worker's step holds one while its collectives run
    too_late: list[str] = []

    onednn = setup.choose_onednn(onednn, too_late)
    # Before the import, which starts threads: each would get an arena of its own.
    tune = functools.partial(tune_allocator, worker_cores, has_pool=bool(onednn))
    tuned = tune() if allocator and not devices.may_have_gpu() else {}
    verbose = verbose or noise.LOG_LEVEL in os.environ
    with noise.routine_lines_hidden(verbose=verbose):
        _import_keras()
        device = setup.claim_device(local_rank, local_size, too_late)
    if allocator and not device.is_gpu and not tuned:
        tuned = tune()
    plan = setup.size_pools(worker_cores, device, threads, too_late)

    sys.modules["keras"].config.set_dtype_policy(precision)
    if too_late:
        notice(
            f"kp.init() came too late for: {'; '.join(too_late)}. "
            f"Call it before importing keras or {backend.name()}."
        )
    return Settings(
        precision=precision,
        device=device,
        usable_cores=cores.usable_cores(),
        worker_cores=worker_cores,
        threads=plan,
        onednn=onednn,
        xla=setup.prefers_xla(device),
        allocator=tuned,
        variables=_steering_variables(),
        too_late=tuple(too_late),
        verbose=verbose,
        gpu_paths=setup.choose_gpu_paths(paths or (), are_named=True),
        gpu_paths_are_auto=paths is None,
        compilation_cache=setup.keep_compiled(compilation_cache),
    )


def start(chosen: Settings) -> Settings:
    """Ends the set-up. The settings that it returns, with the real device, are then in force."""
    with noise.routine_lines_hidden(verbose=chosen.verbose):
        device = backend.setup.start()
    chosen = dataclasses.replace(chosen, device=device, variables=_steering_variables())
    if chosen.gpu_paths_are_auto:
        paths = backend.setup.choose_gpu_paths(defaults(chosen.precision, device), are_named=False)
        chosen = dataclasses.replace(chosen, gpu_paths=paths)
    settings.set_current(chosen)
    return chosen


def _import_keras() -> None:
    """The import makes only lasting objects, so the collector need not search them."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        importlib.import_module("keras")
    finally:
        if was_collecting:
            gc.enable()


def _steering_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_RECORDED_PREFIXES) and not any(word in name for word in _SECRET_WORDS)
    }
