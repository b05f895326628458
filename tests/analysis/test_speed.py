import itertools
import pickle

import numpy as np
import pytest

from kerasperf.analysis import speed


def tally(seconds, parts=1, **columns):
    table = np.zeros(len(seconds), speed.CALL)
    defaults = {"steps": 1, "samples": 10, "seconds": seconds, "watched": seconds}
    for name, values in {**defaults, **columns}.items():
        table[name] = values
    result = speed.Tally()
    for part in np.array_split(table, parts):
        result.add(part)
    return result


def summarize(*workers):
    return speed.summarize(workers[0], [own.sums for own in workers])


def test_rate_error_and_jitter_of_two_workers():
    seconds = np.array([1, 2, 1, 4, 1.25])
    summary, rates = summarize(tally(seconds), tally(seconds, samples=30)), 40 / seconds
    assert summary["samples_per_second"] == pytest.approx(200 / seconds.sum())
    assert summary["samples_per_second_error"] == pytest.approx(rates.std(ddof=1) / 5**0.5)
    assert summary["jitter"] == pytest.approx(1.4826 * 8)


def test_a_slow_stretch_widens_the_error_as_independent_steps_would_not():
    seconds = np.repeat([1.0, 2.0], 500)
    naive = (10 / seconds).std() / len(seconds) ** 0.5
    assert summarize(tally(seconds))["samples_per_second_error"] > 5 * naive


def test_a_long_run_takes_no_more_memory_and_keeps_its_figures():
    count = 200_000
    seconds = np.random.default_rng(0).lognormal(0, 0.2, count) * np.linspace(1, 2, count)
    seconds[::4] *= 2  # a pattern that keeping every Nth call would mistake
    long, short = tally(seconds, parts=77), tally(seconds[:5000])
    assert len(pickle.dumps(long)) < 1.01 * len(pickle.dumps(short))
    summary = summarize(long)
    assert summary["samples_per_second"] == pytest.approx(10 / seconds.mean())
    for name, percent in {"median": 50, "p95": 95}.items():
        assert summary["step_seconds"][name] == pytest.approx(np.percentile(seconds, percent), 0.03)
    blocks = 10 / seconds.reshape(10, -1).mean(axis=1)
    assert summary["samples_per_second_error"] == pytest.approx(blocks.std(ddof=1) / 10**0.5, 0.03)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"input": 0.1}, {"communication": 0.1}, "compute"),
        ({"communication": 0.5}, {"communication": 0.5}, "communication"),
        ({"straggler": 0.4}, {}, "straggler"),
        ({"straggler": 0.7}, {"input": 0.7}, "input"),
        ({"watched": 0}, {"watched": 0}, None),
        ({"watched": [1, 0], "input": [0.4, 0]}, {"watched": [1, 0], "input": [0.4, 0]}, "input"),
    ],
)
def test_the_bottleneck(first, second, expected):
    for workers in itertools.permutations([tally([1, 1], **first), tally([1, 1], **second)]):
        assert summarize(*workers)["bottleneck"] == expected
