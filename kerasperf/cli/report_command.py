"""`kerasperf report`."""

from kerasperf.analysis import runs
from kerasperf.analysis.report import report as page
from kerasperf.cli import commands, output_file
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import printable
from kerasperf.runtime.storage.paths import checked, is_dir, location

PAGE = "report.html"


def report(call: commands.Call) -> int:
    paths = call.rest + ([call.flags["results_dir"]] if "results_dir" in call.flags else [])
    if not paths:
        raise InputError("Give the results folders: kerasperf report RUN...")
    found = {run.folder.resolve(): run for path in paths for run in runs.find(path)}
    if len(found) > page.MOST_RUNS:
        raise InputError(f"A report shows at most {page.MOST_RUNS} runs. Received: {len(found)}.")
    folder = checked(paths[0]) if len(paths) == 1 else ""
    default = location(folder if is_dir(folder) else "", PAGE)
    target = output_file.Output(call.flags.get("output", default), page.MARK)
    target.write(page.render(list(found.values())))
    print(printable(str(target.path)))
    return 0
