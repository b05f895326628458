"""`kp.init`: sets this process up, and joins the job if there is one."""

from kerasperf.runtime import settings
from kerasperf.runtime.configure import configure
from kerasperf.runtime.precision import check_precision, notice_if_emulated


def init(
    precision: str = "mixed_float16",
    engine: str = "auto",
    *,
    intra_op_threads: int | None = None,
    inter_op_threads: int | None = None,
    data_threads: int | None = None,
    gpu_threads: int | None = None,
    onednn: bool | None = None,
    allocator: bool = True,
    verbose: bool = False,
) -> settings.Settings:
    check_precision(precision)
    chosen = configure(
        precision,
        local_rank=0,
        local_size=1,
        maybe_pinned=False,
        threads={
            "intra_op": intra_op_threads,
            "inter_op": inter_op_threads,
            "data": data_threads,
            "gpu": gpu_threads,
        },
        onednn=onednn,
        allocator=allocator,
        verbose=verbose,
    )
    settings.set_current(chosen)
    notice_if_emulated(precision, chosen.device)
    return chosen
