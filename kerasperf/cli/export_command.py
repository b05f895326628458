"""`kerasperf export`."""

import os

from kerasperf.analysis import record
from kerasperf.backend import choice
from kerasperf.cli import commands
from kerasperf.distribute import job
from kerasperf.runs import presets
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, location
from kerasperf.training.initialization import init

FOLDER = "saved_model"


def export(call: commands.Call) -> int:
    if "results_dir" not in call.flags:
        raise InputError("Give --results_dir: the folder of a trained model.")
    if job.in_job():
        raise InputError("`export` runs in one process. Start it without a launcher.")
    run = location(call.flags["results_dir"])
    given = {name: call.flags[name] for name in ("results_dir", "precision") if name in call.flags}
    config = presets.reconfigure(record.read_summary(run), str(run / record.SUMMARY), **given)
    output = location(call.flags.get("output", run / FOLDER))
    _check_free(output)
    # The graph keeps the routes that it was traced with. These run on any machine.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    choice.use("tensorflow")  # a SavedModel is its format, whichever backend trained the run
    init(config.precision, onednn=False)
    from kerasperf.runs.export import export_run

    export_run(config, output.resolve())
    print(output)
    return 0


def _check_free(output: Location) -> None:
    try:
        is_taken = output.exists() and (not output.is_dir() or any(output.iterdir()))
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}.") from error
    if is_taken:
        raise InputError(f"{output} is not a new or empty folder. Give another --output.")
