"""Says whether one set of repeated runs is slower than another."""

import dataclasses
import enum
from collections.abc import Sequence

from kerasperf.analysis.ratios import Ratio, independent_ratio, paired_ratio
from kerasperf.analysis.runs import Run, differences
from kerasperf.runtime.errors import InputError

THRESHOLD = 0.05
_FEWEST_PAIRS = 3  # two pairs leave one degree of freedom, and an interval too wide to use
# With another value of one of these, a sample is another amount of work.
_WORK = ("model", "forward_only", "image_size", "sequence_length", "max_length", "max_duration")
_HARDWARE = ("device.kind", "device.name", "usable_cores")
# Repeats may differ in these settings.
_LENGTH = ("steps", "epochs", "warmup_steps")
_RUNTIME = ("threads.", "onednn", "xla")


class Outcome(enum.Enum):
    REGRESSION = "regression"
    FASTER = "faster"
    NO_REGRESSION = "no regression"
    CANNOT_TELL = "cannot tell"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """B against A.

    Attributes:
        rates: Each side's samples a second, a number a run.
        is_paired: Whether the runs were made in pairs, one of each side.
        differences: A's and B's values of the settings, versions and hardware that differ.
        cautions: What weakens the result.
    """

    rates: tuple[list[float], list[float]]
    is_paired: bool
    ratio: Ratio
    outcome: Outcome
    differences: dict[str, tuple[str, str]]
    cautions: list[str]


def check_threshold(threshold: float) -> None:
    if not 0 <= threshold < 1:
        raise InputError(
            "`threshold` is a share: at least 0 and below 1, such as 0.05 for 5%. "
            f"Received: {threshold:g}."
        )


def judge(ratio: Ratio, threshold: float) -> Outcome:
    """A regression is both beyond noise and, by its estimate, past the threshold."""
    if ratio.high < 1 and ratio.estimate < 1 - threshold:
        return Outcome.REGRESSION
    if ratio.low > 1 and ratio.estimate > 1 + threshold:
        return Outcome.FASTER
    return Outcome.NO_REGRESSION if ratio.low >= 1 - threshold else Outcome.CANNOT_TELL


def compare(a: Sequence[Run], b: Sequence[Run], threshold: float = THRESHOLD) -> Comparison:
    """Compares two sets of runs, each of which repeats one setting.

    Raises:
        InputError: A side has no run with a rate, or its runs are not repeats.
    """
    check_threshold(threshold)
    cautions: list[str] = []
    a, b = _repeats("A", a, cautions), _repeats("B", b, cautions)
    rates = [run.rate or 0 for run in a], [run.rate or 0 for run in b]
    is_paired = len(a) >= _FEWEST_PAIRS and _alternate(a, b)
    ratio = (paired_ratio if is_paired else independent_ratio)(*rates)
    differing = {
        key: (_listed(values[: len(a)]), _listed(values[len(a) :]))
        for key, values in differences([*a, *b]).items()
    }
    if {run.folder.resolve() for run in a} & {run.folder.resolve() for run in b}:
        cautions.append("A and B share runs.")
    elif ratio.has_interval and _one_after_the_other(a, b):
        cautions.append(
            "One side's runs were all made before the other's, so a change in the machine's speed "
            "counts as a difference. Make them in turn."
        )
    if work := [key for key in _WORK if key in differing]:
        cautions.append(f"A sample is not the same work in A and B: {', '.join(work)} differs.")
    if any(key in differing for key in _HARDWARE):
        cautions.append("The hardware differs, so the ratio is not that of the settings alone.")
    return Comparison(rates, is_paired, ratio, judge(ratio, threshold), differing, cautions)


def _repeats(side: str, runs: Sequence[Run], cautions: list[str]) -> list[Run]:
    """The runs that have a rate, in the order in which they were made."""
    unusable = [
        f"{run.folder} {'timed no steps' if run.summary else 'did not finish'}"
        for run in runs
        if run.rate is None
    ]
    usable = [run for run in runs if run.rate is not None]
    if not usable:
        raise InputError(f"{side} has no run with a rate: {unusable[0]}.")
    cautions += [f"{reason}, and is left out." for reason in unusable]
    settings = usable[0].settings()
    for key, values in differences(usable).items():
        if key not in _LENGTH and (key in settings or key.startswith(_RUNTIME)):
            other = next(index for index, value in enumerate(values) if value != values[0])
            raise InputError(
                f"{side}'s runs are not repeats of one setting: {key} is {values[0]} in "
                f"{usable[0].folder} and {values[other]} in {usable[other].folder}."
            )
    return sorted(usable, key=lambda run: run.finished or 0)


def _order(a: Sequence[Run], b: Sequence[Run]) -> str:
    """The sides in the order of their runs, such as "ABBA"; empty where a time is not known."""
    timed = [(run.finished, side) for side, runs in (("A", a), ("B", b)) for run in runs]
    return "".join(side for _, side in sorted(timed)) if all(time for time, _ in timed) else ""


def _alternate(a: Sequence[Run], b: Sequence[Run]) -> bool:
    order = _order(a, b)
    return {order[i : i + 2] for i in range(0, len(order), 2)} in ({"AB"}, {"BA"}, {"AB", "BA"})


def _one_after_the_other(a: Sequence[Run], b: Sequence[Run]) -> bool:
    order = _order(a, b)
    return order.count("AB") + order.count("BA") == 1


def _listed(values: Sequence[str]) -> str:
    return " or ".join(dict.fromkeys(values))
