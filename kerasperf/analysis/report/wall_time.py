"""The report's section on goodput: where each run's wall time went."""

import contextlib
import datetime
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from kerasperf.analysis import goodput
from kerasperf.analysis.report.page import tag
from kerasperf.analysis.report.parts import Shown, bar, figure, keyed, legend, section, table
from kerasperf.analysis.runs import Run
from kerasperf.runtime.errors import InputError

_COLORS = ("#1d9a6c", "#2563c9", "#d33c3c", "#7a52c7", "#0f9bb5", "#a8861a", "#5d6b7c")
_LOOKS = dict(zip(goodput.USES, zip(goodput.USES.values(), _COLORS, strict=True), strict=True))


def goodput_section(shown: Sequence[Shown]) -> Element | None:
    bars: list[Element] = []
    rows: list[list[Element | str]] = []
    for one in shown:
        run = one.run if one.run.summary else _as_it_stands(one.run)
        seconds = {use: max(0, run.number("wall_seconds", use) or 0) for use in goodput.USES}
        if not 0 < (total := sum(seconds.values())) < datetime.timedelta.max.days:
            continue
        bars += [one.label(), bar({use: part / total for use, part in seconds.items()}, _LOOKS)]
        attempts = run.get("attempts")
        rows.append(
            [
                one.label(),
                tag("b", f"{seconds['kept_steps'] / total:.1%}"),
                str(datetime.timedelta(seconds=round(total))),
                figure(len(attempts) if isinstance(attempts, list) else None),
                figure(run.number("lost_steps")),
            ]
        )
    if not rows:
        return None
    headings = ["", "goodput", "wall time", "attempts", "steps lost"]
    return section(
        "Goodput",
        "shares of the wall time, over all attempts",
        tag("div", *bars, class_="bars"),
        legend(keyed(*look) for look in _LOOKS.values()),
        table(headings, rows, range(1, len(headings))),
    )


def _as_it_stands(run: Run) -> Run:
    """A run that has not finished. Its steps since the last checkpoint count as lost."""
    with contextlib.suppress(InputError):
        return Run(run.folder, goodput.read(run.folder).fields())
    return run
