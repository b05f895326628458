"""One self-contained HTML page on one run or several."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from kerasperf.analysis import record
from kerasperf.analysis.report import run_charts
from kerasperf.analysis.report.page import document, tag
from kerasperf.analysis.report.parts import Shown, bar, figure, keyed, legend, section, show, table
from kerasperf.analysis.report.wall_time import goodput_section
from kerasperf.analysis.runs import PARTS, Run, differences
from kerasperf.analysis.verdict import text as verdict_text

MARK = "kerasperf report"
MOST_RUNS = 48
_SHARES = {
    "compute": ("compute", "#5d6b7c"),
    "input": ("waiting for input", "#c9631a"),
    "communication": ("exchange", "#7a52c7"),
    "straggler": ("waiting for the slowest rank", "#c2378a"),
}
_SCORES = ("loss", "top1", "top5", "bleu", "wer", "cer")


def render(runs: Sequence[Run]) -> str:
    """The page. A section that no run has figures for is left out."""
    shown = show(runs)
    subject = shown[0].name if len(shown) == 1 else f"{len(shown)} runs"
    return document(
        f"{MARK}: {subject}",
        MARK,
        tag("header", tag("h1", f"{MARK}: {subject}"), tag("p", _machines(runs), class_="muted")),
        _overview(shown),
        _verdicts(shown),
        tag("div", _breakdown(shown), goodput_section(shown), _parts(shown), class_="grid"),
        tag(
            "div",
            *run_charts.courses(shown),
            run_charts.scaling(shown),
            class_="grid charts",
        ),
        _settings([one for one in shown if one.run.summary]),
    )


def _machines(runs: Sequence[Run]) -> str:
    names = {
        "device.name": "{}",
        "usable_cores": "{} cores",
        "tensorflow": "TensorFlow {}",
        "jax": "JAX {}",
        "keras": "Keras {}",
        "kerasperf": "kerasperf {}",
    }
    found = [run.environment() for run in runs]
    parts = [form.format(own[key]) for key, form in names.items() for own in found if own.get(key)]
    return " \N{MIDDLE DOT} ".join(dict.fromkeys(parts))


def _overview(shown: Sequence[Shown]) -> Element:
    scores = [key for key in _SCORES if any(one.run.number("metrics", key) for one in shown)]
    headings = ["run", "model", "workers", "steps", "samples/s", "step", "peak memory", "skipped"]
    rows: list[list[Element | str]] = []
    for one in shown:
        number, what = one.run.number, [one.run.get(key) for key in ("model", "precision")]
        step, memory = number("step_seconds", "median"), number("peak_memory_bytes")
        rows.append(
            [
                one.label(),
                ", ".join(str(word) for word in what if word) or "no summary",
                figure(number("workers")),
                figure(number("steps") or one.curves.steps),
                tag("b", figure(one.run.rate)),
                figure(step and step * 1000, " ms"),
                figure(memory and round(memory / 2**30, 2), " GiB"),
                figure(number("skipped_steps")),
                *(figure(number("metrics", key)) for key in scores),
            ]
        )
    notes = [tag("p", note, class_="muted") for one in shown for note in _notes(one)]
    return tag("section", table([*headings, *scores], rows, range(2, len(rows[0]))), *notes)


def _notes(one: Shown) -> Iterator[str]:
    if not one.run.summary:
        yield (
            f"{one.name} has no {record.SUMMARY}: it was stopped, is still running, or was logged "
            "by the Throughput callback alone. Its curves are shown."
        )
    if lines := one.curves.unreadable:
        more = f" and {len(lines) - 1} more" if len(lines) > 1 else ""
        yield f"{one.name}: line {lines[0]}{more} of {record.METRICS} could not be read."


def _verdicts(shown: Sequence[Shown]) -> Element | None:
    cards = []
    for one in (one for one in shown if one.run.get("verdict")):
        try:
            rows = verdict_text.rows(one.run.summary, "flags")
        except (AttributeError, LookupError, TypeError, ValueError):
            rows = [("damaged", f"The verdict in its {record.SUMMARY} cannot be read.")]
        first = next((i for i, (label, _) in enumerate(rows) if label == "verdict"), 0)
        pairs = [
            part
            for label, text in rows[first:] + rows[:first]  # the findings before the measurements
            for part in (tag("dt", label), tag("dd", text, class_=label.strip()))
        ]
        look = "card faulty" if one.run.get("verdict", "findings") else "card"
        cards.append(tag("div", tag("h3", one.label()), tag("dl", *pairs), class_=look))
    return section("Verdict", "", tag("div", *cards, class_="grid")) if cards else None


def _breakdown(shown: Sequence[Shown]) -> Element | None:
    bars = []
    for one in shown:
        shares = {key: one.run.number("time_shares", key) or 0 for key in _SHARES}
        bars += [one.label(), bar(shares, _SHARES)] if max(shares.values()) > 0 else []
    if not bars:
        return None
    keys = legend(keyed(*look) for look in _SHARES.values())
    return section("Step breakdown", "shares of the step", tag("div", *bars, class_="bars"), keys)


def _parts(shown: Sequence[Shown]) -> Element | None:
    rows: list[list[Element | str]] = [
        [one.label(), *(figure(one.run.number("parts", key)) for key in PARTS)]
        for one in shown
        if one.run.get("parts")
    ]
    rates = table(["", *PARTS.values()], rows, range(1, 4))
    return section("Input and model", "samples a second", rates) if rows else None


def _settings(shown: Sequence[Shown]) -> Element | None:
    if not shown:
        return None
    differing = differences([one.run for one in shown])
    first = {**shown[0].run.settings(), **shown[0].run.environment()}
    same = [
        part
        for key, value in first.items()
        if key not in differing and value not in (None, [])
        for part in (tag("dt", key), tag("dd", str(value)))
    ]
    heading = "What the runs share" if len(shown) > 1 else "Settings, versions and hardware"
    folded = tag("details", tag("summary", heading), tag("dl", *same))
    if not differing:
        return tag("section", folded)
    rows = [[key, *values] for key, values in differing.items()]
    apart = table(["", *(one.label() for one in shown)], rows, range(0))
    return section("What differs", "", apart, folded)
