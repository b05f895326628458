"""`kerasperf export`."""

import dataclasses
import os

from kerasperf.backend import choice
from kerasperf.cli import commands
from kerasperf.distribute import job
from kerasperf.exports import formats
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import Location, location
from kerasperf.training.initialization import init


def export(call: commands.Call) -> int:
    if "results_dir" not in call.flags and not {"model", "output"} <= set(call.flags):
        raise InputError("Give --results_dir, a trained model's folder, or --model with --output.")
    if job.in_job():
        raise InputError("`export` runs in one process. Start it without a launcher.")
    format = call.flags.get("format", formats.SAVED_MODEL)
    if format != formats.SAVED_MODEL:
        if call.flags.get("precision", "float32") != "float32":
            title = formats.FORMATS[format].title
            raise InputError(f"An export to {title} is in float32. Leave out --precision.")
        call = dataclasses.replace(call, flags={**call.flags, "precision": "float32"})
    config = commands.config_to_use(call)
    output = location(call.flags.get("output") or location(str(config.results_dir), format))
    _check_free(output)
    # The graph keeps the routes that it was traced with. These run on any machine.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    choice.use("tensorflow")  # all formats come from its graph, whichever backend trained the run
    init(config.precision, onednn=False)
    from kerasperf.runs.export import export_run

    export_run(config, output.resolve(), call.flags.get("checkpoint"), format=format)
    print(output)
    return 0


def _check_free(output: Location) -> None:
    try:
        is_taken = output.exists() and (not output.is_dir() or any(output.iterdir()))
    except OSError as error:
        raise InputError(f"{output}: cannot write there: {error.strerror}.") from error
    if is_taken:
        raise InputError(f"{output} is not a new or empty folder. Give another --output.")
