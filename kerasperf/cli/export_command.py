"""`kerasperf export`."""

import os

from kerasperf.backend import choice
from kerasperf.cli import commands
from kerasperf.distribute import job
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, location
from kerasperf.training.initialization import init

FOLDER = "saved_model"


def export(call: commands.Call) -> int:
    if "results_dir" not in call.flags and not {"model", "output"} <= set(call.flags):
        raise InputError("Give --results_dir, a trained model's folder, or --model with --output.")
    if job.in_job():
        raise InputError("`export` runs in one process. Start it without a launcher.")
    config = commands.config_to_use(call)
    output = location(call.flags.get("output") or location(str(config.results_dir), FOLDER))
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
