"""`kp.init`: sets this process up, and joins the job if there is one."""

import os
from collections.abc import Sequence

from kerasperf import backend
from kerasperf.distribute import job, joining
from kerasperf.distribute.cluster import variables
from kerasperf.distribute.cluster.discovery import discover
from kerasperf.distribute.cluster.placement import Placement
from kerasperf.distribute.cluster.watchdog import Watchdog
from kerasperf.distribute.engines.single import SingleEngine
from kerasperf.runtime import notices, settings
from kerasperf.runtime.errors import InputError, JobError, check_choice, check_count
from kerasperf.runtime.precision import check_precision, notice_if_emulated
from kerasperf.runtime.version import VERSION
from kerasperf.training.configure import configure, start

_placement: Placement | None = None
_watchdog: Watchdog | None = None


def init(
    precision: str = "mixed_float16",
    engine: str = "auto",
    *,
    virtual_workers: int | None = None,
    timeout: float | None = None,
    intra_op_threads: int | None = None,
    inter_op_threads: int | None = None,
    data_threads: int | None = None,
    gpu_threads: int | None = None,
    onednn: bool | None = None,
    allocator: bool = True,
    gpu_paths: str | Sequence[str] = "auto",
    compilation_cache: bool = True,
    verbose: bool = False,
) -> settings.Settings:
    """Sets the threads, allocator, device and precision, and joins the job if there is one.

    Call it first, on every rank. It works after `import keras` too, and says which settings came
    too late. An argument wins over your environment variables, which win over the defaults.
    Calling it again changes the precision and the timeout; the job stays as it is.

        import kerasperf as kp
        kp.init(precision="mixed_float16")
        import keras

    Args:
        precision: The Keras dtype policy: "mixed_float16", "mixed_bfloat16" or "float32"; or
            "float16" or "bfloat16", which keep the weights in 16 bits too.
        engine: What joins the ranks of a job: "horovod" or "tensorflow" on TensorFlow, "jax" on
            JAX, or "auto" for the one that suits the backend and the launcher. "single" leaves
            each rank to work alone.
        virtual_workers: Trains as this many workers would, with the same bits on any number of
            processes up to that. `batch_size` is then each virtual worker's. The default is
            KERASPERF_VIRTUAL_WORKERS, or else none. See docs/virtual-workers.md.
        timeout: The seconds that a rank waits for the others before it ends the job; `math.inf`
            for no limit. The default is KERASPERF_TIMEOUT, or else 600.
        intra_op_threads: Threads that share the work of one op.
        inter_op_threads: Ops that may run at once. A job has at least two.
        data_threads: Threads of tf.data's private pool.
        gpu_threads: Threads that only launch GPU kernels.
        onednn: Whether to use oneDNN's CPU kernels. By default they are used.
        allocator: Whether to keep freed memory in the process, when training on a CPU.
        gpu_paths: On JAX, "auto" for the faster paths that suit the GPU; or their names, "all" or
            "none". See docs/gpu-check.md.
        compilation_cache: Whether JAX keeps compiled steps on disk, for later runs.
        verbose: Whether to show TensorFlow's routine start-up lines.

    Returns:
        The settings in force.

    Raises:
        InputError: An argument or an environment variable is not valid.
        JobError: This process is one of several ranks and no engine can join them, or the ranks
            differ in their precision, engine, kind of device or library versions.
    """
    global _placement, _watchdog
    check_precision(precision)
    check_choice("engine", engine, variables.ENGINES)
    seconds = variables.choose_timeout(timeout)
    if _watchdog is None:
        _placement = discover()
    elif engine not in ("auto", job.engine().name):
        raise JobError(f'This process has joined its job with engine="{job.engine().name}".')
    placement = _placement
    if placement and engine != "single":
        placement.require_no_doubt()
    virtual = _virtual(virtual_workers, placement.size if placement and engine != "single" else 1)
    notices.set_speaker(placement is None or placement.rank == 0)

    chosen = configure(
        precision,
        local_rank=placement.local_rank if placement else 0,
        local_size=placement.local_size if placement else 1,
        maybe_pinned=placement is not None and placement.launcher in ("mpirun", "srun"),
        in_job=placement is not None,
        threads={
            "intra_op": intra_op_threads,
            "inter_op": inter_op_threads,
            "data": data_threads,
            "gpu": gpu_threads,
        },
        onednn=onednn,
        allocator=allocator,
        gpu_paths=gpu_paths,
        compilation_cache=compilation_cache,
        verbose=verbose,
    )
    settings.set_current(chosen)

    if _watchdog:
        _watchdog.timeout = _watchdog.timeout if timeout is None else seconds
    elif placement and engine == "single":
        notices.notice(f'{placement}. With engine="single", each rank works alone.')
        notices.set_speaker(True)
        job.set_engine(SingleEngine())
    elif placement:
        joined, _watchdog = joining.join(placement, engine, seconds, chosen)
        chosen = settings.current() or chosen  # the ranks may have agreed on fewer threads
        job.set_engine(joined)
        job.require_same("settings", {"precision": precision, **_versions()})
        job.require_same("settings", {"virtual_workers": virtual and virtual.count})
    if virtual:
        job.set_virtual(virtual)
    if placement and _watchdog:
        notices.set_speaker(job.rank() == 0)  # MPI may number the ranks in its own order

    chosen = start(chosen)
    notice_if_emulated(precision, chosen.device)
    # Only now, since they import Keras.
    from kerasperf.optimizers.masters.moving_statistics import build_statistics_wide
    from kerasperf.training import gate

    gate.install()
    build_statistics_wide()
    if chosen.onednn is not False and not chosen.device.is_gpu:
        from kerasperf.layers.cpu import stock_convolutions

        stock_convolutions.install()
    return chosen


def _virtual(given: int | None, processes: int) -> job.Virtual | None:
    if given is None and not os.environ.get(variables.VIRTUAL_WORKERS):
        return None
    count = (
        variables.whole_number(os.environ, variables.VIRTUAL_WORKERS) if given is None else given
    )
    check_count("virtual_workers", count)
    if count < processes:
        raise InputError(
            f"`virtual_workers` is {count}, and the job has {processes} processes. Each needs at "
            f"least one: start at most {count}, or ask for more virtual workers."
        )
    return job.Virtual(int(count), is_exact=True)


def _versions() -> dict[str, str]:
    import keras

    return {
        "kerasperf's version": VERSION,
        "Keras's version": keras.__version__,
        "the backend": backend.name(),
        "the backend's version": backend.setup.version(),
    }
