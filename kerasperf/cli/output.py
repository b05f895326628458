"""What the commands print: help, and the closing table."""

import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

from kerasperf.cli.flag_table import GROUPS, SWITCH
from kerasperf.runtime.notices import printable


def command_help(command: str, usage: str, purpose: str) -> str:
    """The command's own flags, in groups."""
    width = min(max(shutil.get_terminal_size().columns, 60), 110)
    lines = [f"usage: kerasperf {command} {usage}".rstrip(), "", purpose]
    for title, group in GROUPS.items():
        own = {name: flag for name, flag in group.items() if command in flag.commands}
        lines += ["", f"{title}:"] if own else []
        for name, flag in own.items():
            label = f"  --{'[no]' if flag.parser is SWITCH else ''}{name}".ljust(26)
            lines += textwrap.wrap(
                flag.help, width, initial_indent=label, subsequent_indent=" " * 26
            )
    if len(lines) > 3:
        lines += ["", "--flagfile=FILE reads a flag a line. The command line wins over it."]
    return "\n".join(lines)


def run_rows(summary: Mapping[str, Any]) -> dict[str, str]:
    """The rows of the table that ends `train` and `benchmark`."""
    step, device = summary["step_seconds"], summary["environment"]["device"]
    workers = f"{summary['workers']} x " if summary["workers"] > 1 else ""
    engine = f", {summary['engine']}" if workers else ""
    rows = {
        "model": f"{summary['model']}, {summary['precision']}, {summary['data']} data",
        "device": f"{workers}{device['kind']} ({device['name']}){engine}",
        "steps": f"{summary['steps']} ({summary['timed_steps']} timed)",
        "samples/s": "none: run more steps",
    }
    if summary["samples_per_second"] is not None:
        error = summary["samples_per_second_error"]
        spread = "" if error is None else f" +/- {error:.2f} (jitter {summary['jitter']:.2f})"
        rows["samples/s"] = f"{summary['samples_per_second']:.2f}{spread}"
        if summary["objects_per_second"] != summary["samples_per_second"]:
            rate, padding = summary["objects_per_second"], summary["padding_share"]
            rows[f"{summary['objects']}/s"] = f"{rate:.0f} ({padding:.1%} padding)"
        rows["step time"] = f"median {step['median']:.4g} s, p95 {step['p95']:.4g} s"
        rows["bottleneck"] = summary["bottleneck"] or "unknown with --steps_per_execution"
    rows["first step"] = f"{summary['first_step_seconds']:.1f} s"
    rows["peak memory"] = f"{summary['peak_memory_bytes'] / 2**30:.2f} GiB"
    if summary["peak_gpu_memory_bytes"] is not None:
        rows["peak GPU memory"] = f"{summary['peak_gpu_memory_bytes'] / 2**30:.2f} GiB"
    if not summary["config"]["forward_only"]:
        rows["loss scale"] = f"{summary['loss_scale']:g} ({summary['skipped_steps']} skipped)"
    if summary["data"] == "real":
        rows["examples"] = "{used} used, {skipped} skipped".format(**summary["examples"])
    rows.update(metric_rows(summary["metrics"]))
    if summary["config"]["results_dir"]:
        rows["results"] = summary["config"]["results_dir"]
    return rows


def metric_rows(metrics: Mapping[str, Any]) -> dict[str, str]:
    """A row for each metric that has a value."""
    return {
        name: f"{value:.4f}" if isinstance(value, float) else str(value)
        for name, value in metrics.items()
        if value is not None
    }


def table(rows: Mapping[str, str]) -> str:
    """Two plain columns, which read the same on a terminal and in a log."""
    width = max(map(len, rows))
    return "\n".join(printable(f"{name:<{width}}  {value}") for name, value in rows.items())
