import numpy as np
import pytest

from kerasperf.analysis import speed


def calls(seconds, **columns):
    table = np.zeros(len(seconds), speed.CALL)
    for name, values in {"steps": 1, "samples": 10, "seconds": seconds, **columns}.items():
        table[name] = values
    return table


def summarize(*workers):
    return speed.summarize(workers[0], [speed.totals_of(own, 0) for own in workers])


def test_rate_error_and_jitter_of_two_workers():
    seconds = np.array([1, 2, 1, 4, 1.25])
    summary, rates = summarize(calls(seconds), calls(seconds, samples=30)), 40 / seconds
    assert summary["samples_per_second"] == pytest.approx(200 / seconds.sum())
    assert summary["samples_per_second_error"] == pytest.approx(rates.std(ddof=1) / 5**0.5)
    assert summary["jitter"] == pytest.approx(1.4826 * 8)


def test_a_slow_stretch_widens_the_error_as_independent_steps_would_not():
    seconds = np.repeat([1.0, 2.0], 500)
    naive = (10 / seconds).std() / len(seconds) ** 0.5
    assert summarize(calls(seconds))["samples_per_second_error"] > 5 * naive


def test_a_new_shape_is_left_out_only_when_it_was_slow():
    table = calls([9, 1, 1, 8, 1.1, 7], new_shape=[1, 0, 0, 1, 1, 0])
    assert speed.steady(table, 0).tolist() == [False, True, True, False, True, True]
    assert speed.steady(calls([9, 5, 5], new_shape=True), 3).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"input": 0.1}, {"communication": 0.1}, "compute"),
        ({"communication": 0.5}, {"communication": 0.5}, "communication"),
        ({"straggler": 0.7}, {}, "straggler"),
        ({"straggler": 0.7}, {"input": 0.7}, "input"),
        ({"input": np.nan}, {"input": np.nan}, None),
    ],
)
def test_the_bottleneck(first, second, expected):
    assert summarize(calls([1, 1], **first), calls([1, 1], **second))["bottleneck"] == expected
