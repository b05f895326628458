"""The pieces that the report's sections share."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

from kerasperf.analysis import record
from kerasperf.analysis.report import curves
from kerasperf.analysis.report.page import tag
from kerasperf.analysis.runs import Run
from kerasperf.runtime.storage.paths import absolute

_COLORS = (
    *("#2563c9", "#e0731d", "#1d9a6c", "#c2378a", "#7a52c7", "#0f9bb5"),
    *("#a8861a", "#d33c3c", "#5d6b7c", "#6fa52a", "#8c5a3c", "#14306b"),
)
_LABELLED_SHARE = 0.07  # a narrower part of a bar has no room for its figure


@dataclasses.dataclass(frozen=True)
class Shown:
    """A run as the report shows it."""

    run: Run
    name: str
    color: str
    curves: curves.Curves

    def label(self) -> Element:
        return keyed(self.name, self.color)


def show(runs: Sequence[Run]) -> list[Shown]:
    """Reads the runs' curves, and names each by the part of its path that tells it apart."""
    paths = [os.path.join("/", absolute(run.folder)) for run in runs]  # a URL too gets a root
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [
        Shown(
            run,
            os.path.relpath(path, shared),
            _COLORS[index % len(_COLORS)],
            curves.read(run.folder / record.METRICS, run.number("workers")),
        )
        for index, (run, path) in enumerate(zip(runs, paths, strict=True))
    ]


def keyed(text: str, color: str) -> Element:
    return tag(
        "span", tag("span", class_="key", style=f"background: {color}"), text, class_="keyed"
    )


def legend(keys: Iterable[Element]) -> Element:
    return tag("div", *keys, class_="legend")


def bar(shares: Mapping[str, float], looks: Mapping[str, tuple[str, str]]) -> Element:
    """`looks` has the heading and the colour of each share."""
    parts = [
        tag(
            "div",
            f"{share:.0%}" if share >= _LABELLED_SHARE else "",
            style=f"width: {min(share, 1):.2%}; background: {looks[key][1]}",
            title=f"{looks[key][0]}: {share:.1%}",
        )
        for key, share in shares.items()
        if share > 0
    ]
    return tag("div", *parts, class_="bar")


def section(title: str, remark: str, *content: Element | None) -> Element:
    return tag("section", tag("h2", title, tag("small", remark)), *content)


def table(
    headings: Sequence[Element | str], rows: Iterable[Sequence[Element | str]], numbers: range
) -> Element:
    """The columns whose indices are in `numbers` are set to the right."""

    def row(kind: str, cells: Sequence[Element | str]) -> Element:
        looks = [{"class_": "number"} if i in numbers else {} for i in range(len(cells))]
        return tag("tr", *(tag(kind, c, **look) for c, look in zip(cells, looks, strict=True)))

    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("table", tag("thead", row("th", headings)), body)


def figure(value: float | None, unit: str = "") -> str:
    """Four digits, or all before the point; a dash for what is not known."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.0f}{unit}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}{unit}"
