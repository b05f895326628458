"""The order of the additions, with the processes' subtrees put together by hand."""

import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, strategies as st

import kerasperf as kp
from kerasperf.distribute import job
from kerasperf.distribute.virtual.tree import Sum, subtrees

pytestmark = pytest.mark.backends


def pairwise(rows):
    while len(rows) > 1:
        rows = [functools.reduce(np.add, rows[i : i + 2]) for i in range(0, len(rows), 2)]
    return rows[0]


@given(st.integers(1, 13), st.integers(1, 13), st.integers(0, 99))
def test_any_number_of_processes_adds_in_pairs(count, processes, seed):
    processes, rng = min(processes, count), np.random.default_rng(seed)
    rows = list((rng.normal(size=(count, 50)) * 10 ** rng.uniform(-3, 3, (count, 50))).astype("f4"))
    with mock.patch.multiple(job, size=lambda: processes, hands=lambda: count):
        held = [job.workers_of(rank) for rank in range(processes)]
    assert [worker for own in held for worker in own] == list(range(count))
    assert max(map(len, held)) - min(map(len, held)) <= 1
    root = Sum(count)
    for own in held:
        part = Sum(count)
        for worker in reversed(own):
            part.add(range(worker, worker + 1), rows[worker])
        assert set(part.parts) == set(subtrees(own, range(count)))
        for tree, total in part.parts.items():
            root.add(tree, total)
    assert np.asarray(root.parts[range(count)]).tobytes() == pairwise(rows).tobytes()


@pytest.mark.parametrize("given", [0, -1, 2.5, "4"])
def test_a_count_that_is_none_is_refused(given, restored_process):
    with pytest.raises(kp.InputError, match="virtual_workers"):
        kp.init("float32", virtual_workers=given)


def test_the_variable_is_the_default(monkeypatch, restored_process):
    monkeypatch.setenv("KERASPERF_VIRTUAL_WORKERS", "3")
    with job.restoring_virtual():
        kp.init("float32")
        assert (kp.size(), kp.virtual_size()) == (1, 3)
        with kp.alone():
            assert kp.virtual_size() == 1
    monkeypatch.setenv("KERASPERF_VIRTUAL_WORKERS", "some")
    with pytest.raises(kp.InputError, match="KERASPERF_VIRTUAL_WORKERS must be a whole number"):
        kp.init("float32")
