"""The table and the plot with which an experiment ends. Importing this defines --plot.

A result is a list of rows, each a dict from a column's heading to its value.
"""

import importlib.util
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Row = Mapping[str, Any]

PLOT = flags.DEFINE_string("plot", None, "An image file to draw the results in.")
# Before the measurements, which would be lost.
flags.register_validator(
    PLOT,
    lambda path: not path or importlib.util.find_spec("matplotlib") is not None,
    'It needs matplotlib: pip install ".[report]"',
)
flags.register_validator(
    PLOT, lambda path: not path or Path(path).parent.is_dir(), "Its folder does not exist."
)


def table(title: str, rows: Sequence[Row], formats: Mapping[str, str] | None = None) -> None:
    """Prints `rows`. `formats` has a format such as ".1%" for a column; floats default to ".4g"."""
    columns = _distinct(name for row in rows for name in row)
    shown = Table(*(Column(Text(name)) for name in columns), title=Text(title))
    for row in rows:
        shown.add_row(*(_cell(row.get(name), (formats or {}).get(name)) for name in columns))
    Console(width=140).print(shown)


def plot(
    title: str,
    rows: Sequence[Row],
    x: str,
    y: str | Sequence[str],
    *,
    series: str | None = None,
    log: Sequence[str] = (),
) -> None:
    """Draws the column `y` against `x` into the file of --plot, if that was given.

    Numbers in `x` give lines, and words give bars, one for each value in the column `series`.
    Several `y` give a chart each. Those in `log` get a logarithmic axis.
    """
    if not PLOT.value:
        return
    from matplotlib.figure import Figure

    heights = [y] if isinstance(y, str) else y
    figure = Figure((2 + 5.5 * len(heights), 4.5), layout="constrained")
    figure.suptitle(title)
    for number, height in enumerate(heights, 1):
        chart = figure.add_subplot(1, len(heights), number)
        _draw(chart, rows, x, height, series)
        chart.set(xlabel=x, ylabel=height, **({"yscale": "log"} if height in log else {"ylim": 0}))
    if series:
        named = figure.axes[0].get_legend_handles_labels()
        figure.legend(*named, title=series, loc="outside right center")
    figure.savefig(PLOT.value)


def _draw(chart: Any, rows: Sequence[Row], x: str, y: str, series: str | None) -> None:
    places = _distinct(row[x] for row in rows)
    names = _distinct(row[series] for row in rows) if series else [None]
    are_words = any(isinstance(place, str) for place in places)
    for number, name in enumerate(names):
        own = [row for row in rows if series is None or row[series] == name]
        own = [row for row in own if row.get(y) is not None]
        heights, style = [row[y] for row in own], {"label": name, "color": f"C{number}"}
        if are_words:
            width = 0.8 / len(names)
            middles = [places.index(row[x]) + (number + 0.5) * width - 0.4 for row in own]
            chart.bar(middles, heights, width, **style)
        else:
            chart.plot([row[x] for row in own], heights, "o-", **style)
    if are_words:
        chart.set_xticks(range(len(places)), places, rotation=20, ha="right")
    else:
        chart.set_xticks(places)


def _cell(value: Any, form: str | None) -> Text:
    if value is None:
        return Text("")
    return Text(format(value, form or (".4g" if isinstance(value, float) else "")))


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))
