"""What the commands print: help, and the closing table."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from kerasperf.analysis.runs import PARTS
from kerasperf.analysis.verdict import text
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


def run_text(summary: Mapping[str, Any]) -> str:
    """What `train` and `benchmark` end with."""
    parts = _parts_table(summary["parts"]) if "parts" in summary else ""
    verdict = text.render(summary, "flags")
    return "\n\n".join(filter(None, [table(run_rows(summary)), parts, verdict]))


def run_rows(summary: Mapping[str, Any]) -> dict[str, str]:
    """The rows of the table that ends `train` and `benchmark`."""
    step, device = summary["step_seconds"], summary["environment"]["device"]
    workers = f"{summary['workers']} x " if summary["workers"] > 1 else ""
    engine = f", {summary['engine']}" if workers else ""
    rows = {
        "model": f"{summary['model']}, {summary['precision']}, {summary['data']} data",
        "device": f"{workers}{device['kind']} ({device['name']}){engine}",
        "backend": summary.get("backend", "tensorflow"),  # older records have none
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
        if summary.get("audio_seconds_per_second"):
            rows["audio s/s"] = f"{summary['audio_seconds_per_second']:.1f}"
        rows["step time"] = f"median {step['median']:.4g} s, p95 {step['p95']:.4g} s"
        rows["bottleneck"] = summary["bottleneck"] or "unknown"
    rows["first step"] = f"{summary['first_step_seconds']:.1f} s"
    if len(summary.get("attempts", ())) > 1:
        rows["goodput"] = f"{summary['goodput']:.0%} over {len(summary['attempts'])} attempts"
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
    """Two plain columns."""
    return columns(list(rows.items()))


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns, which read the same on a terminal and in a log."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _parts_table(rates: Mapping[str, float]) -> str:
    limit = min(("input", "synthetic"), key=rates.__getitem__)
    figures = [f"{rates[part]:.2f}" for part in PARTS]
    found = columns([["", *PARTS.values()], ["samples/s", *figures]])
    slower = "input pipeline" if limit == "input" else "model"
    reached = rates["both"] / rates[limit]
    return f"{found}\nThe {slower} is the slower part. Both reach {reached:.0%} of its rate."
