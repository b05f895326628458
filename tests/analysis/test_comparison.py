from pathlib import Path

import numpy as np
import pytest
from stored_runs import store, summary_of

from kerasperf import InputError
from kerasperf.analysis import ratios
from kerasperf.analysis.comparison import Outcome, compare, judge
from kerasperf.analysis.runs import Run
from kerasperf.cli.main import main


def side(name, rates, minutes=None, **settings):
    return [
        Run(Path(name, str(i)), summary_of(rate, minutes and minutes[i], seed=i, **settings))
        for i, rate in enumerate(rates)
    ]


@pytest.mark.parametrize(
    ("freedom", "published"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (120, 1.980)]
)
def test_students_quantile_is_that_of_the_tables(freedom, published):
    assert ratios.student_quantile(freedom) == pytest.approx(published, abs=1e-3)


@pytest.mark.parametrize(
    ("interval", "sizes", "noises"),
    [
        (ratios.paired_ratio, (3, 3), (0.03, 0.03)),
        (ratios.independent_ratio, (5, 4), (0.02, 0.08)),
        (ratios.independent_ratio, (5, 1), (0.05, 0.05)),
    ],
)
def test_the_interval_holds_the_true_ratio_19_times_in_20(interval, sizes, noises):
    random, held = np.random.default_rng(0), 0
    for _ in range(1500):
        a, b = (random.lognormal(0, noise, n) for n, noise in zip(sizes, noises, strict=True))
        found = interval(100 * a, 85 * b)
        held += found.low <= 0.85 <= found.high
    assert 0.93 <= held / 1500 <= 0.97


@pytest.mark.parametrize(("speed", "least", "most"), [(1.0, 0, 0.02), (0.85, 0.98, 1)])
def test_runs_made_in_turn_are_judged_through_a_drift_of_30_percent(speed, least, most):
    random, flagged = np.random.default_rng(1), 0
    for _ in range(200):
        drift = random.uniform(70, 100, 5)
        a, b = drift * random.lognormal(0, 0.02, (2, 5))
        found = compare(side("a", a, [1, 4, 5, 8, 9]), side("b", speed * b, [2, 3, 6, 7, 10]))
        assert found.is_paired and not found.cautions
        flagged += found.outcome is Outcome.REGRESSION
    assert least <= flagged / 200 <= most


@pytest.mark.parametrize(
    ("ratio", "outcome"),
    [
        ((0.85, 0.80, 0.90), Outcome.REGRESSION),
        ((0.85, 0.70, 1.03), Outcome.CANNOT_TELL),
        ((0.97, 0.96, 0.98), Outcome.NO_REGRESSION),
        ((0.96, 0.93, 0.99), Outcome.CANNOT_TELL),
        ((1.20, 1.10, 1.30), Outcome.FASTER),
        ((0.50,), Outcome.CANNOT_TELL),
    ],
)
def test_a_regression_is_beyond_noise_and_past_the_threshold(ratio, outcome):
    assert judge(ratios.Ratio(*ratio), 0.05) is outcome


def test_what_weakens_a_comparison_is_said():
    other = {"device": {"kind": "GPU", "name": "a GPU"}, "keras": "3.17"}
    a = [*side("a", [100, 101, 99], [1, 2, 3]), Run(Path("killed"), {})]
    found = compare(a, side("b", [50, 51, 49], [4, 5, 6], model="resnet50", environment=other))
    assert not found.is_paired
    assert found.differences["keras"] == ("3.16", "3.17") and "seed" not in found.differences
    words = ["killed did not finish", "all made before", "model differs", "hardware differs"]
    assert all(word in caution for word, caution in zip(words, found.cautions, strict=True))


def test_a_side_must_repeat_one_setting():
    mixed = side("a", [100]) + side("other", [100], batch_size=16)
    with pytest.raises(InputError, match="not repeats .* batch_size is 8 in a/0 and 16 in other/0"):
        compare(mixed, side("b", [100]))
    with pytest.raises(InputError, match="B has no run with a rate: b/0 timed no steps"):
        compare(side("a", [100]), side("b", [None]))


@pytest.mark.parametrize(
    ("b", "flags", "code", "words"),
    [
        ("slow", [], 1, "Regression: B is 15.0% slower"),
        ("slow", ["--threshold=0.2"], 0, "not slower by more than 20%"),
        ("a", [], 0, "A and B share runs"),
    ],
)
def test_the_command_exits_with_1_only_on_a_regression(tmp_path, capsys, b, flags, code, words):
    for number, rate in enumerate([99, 100, 101]):
        store(tmp_path / f"a/{number}", summary_of(rate))
        store(tmp_path / f"slow/{number}", summary_of(0.85 * rate, data_dir="new\x1b[2J"))
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / b), *flags]) == code
    said = capsys.readouterr().out
    assert words in said and "\x1b" not in said
    assert main(["compare", str(tmp_path / "a/0"), str(tmp_path / "slow/0/summary.json")]) == 0
    assert "Cannot tell" in capsys.readouterr().out
