"""Fetches that cannot succeed. tests/optimizers/shards has those that do, in real jobs."""

import weakref
from unittest import mock

import numpy as np
import pytest

import kerasperf as kp
from kerasperf.distribute.cluster import fetching, watchdog
from kerasperf.distribute.cluster.diagnosis import Report, State


@pytest.fixture
def fetches(monkeypatch):
    """Those of rank 0, which is at update 3, beside a rank that is at update 4."""
    monkeypatch.setattr(fetching, "_fetches", None)
    monkeypatch.setattr(fetching, "PATIENCE_SECONDS", 0)
    engine = mock.Mock(rank=0, pulse=lambda row: [row, [4]], gather_objects=lambda own, _: [own])
    made = fetching.Fetches(engine, lambda: made.serve([Report(0, 0, 0, 0, made.asks)]))
    fetching.offer("state", lambda: (3, [fetching.Part(np.zeros(1), 0, (2,))]), made)
    return made


def test_parts_of_different_updates_are_never_joined(fetches):
    with pytest.raises(kp.JobError, match="rank 0 is not of the same update as that of rank 1"):
        fetching.fetch("state")


def test_nobody_waits_for_a_job_that_has_ended(fetches):
    fetches.close()
    with pytest.raises(kp.JobError, match="The job has ended"):
        fetching.fetch("state")


def test_parts_are_freed_once_no_worker_has_their_owner(fetches):
    sources = [lambda: None]
    held = weakref.ref(sources[0])
    fetching.offer("dropped", sources.pop(), set())
    assert held() is not None
    fetching.offer("next", lambda: None, fetches)
    assert held() is None


@pytest.mark.parametrize(
    ("other", "holds", "may_exit"),
    [
        ((State.RUNNING, 5, 0), False, True),
        ((State.RUNNING, 5, 0), True, False),  # it may yet save
        ((State.RUNNING, 4, 1), True, False),  # it is still receiving
        ((State.RUNNING, 5, 1), True, True),  # it waits in vain, and must be told
        ((State.LEAVING, 5, 0), True, True),
    ],
)
def test_a_worker_with_shards_stays_until_all_exit(other, holds, may_exit):
    reports = [Report(*other, 0, 0, holds), Report(State.LEAVING, 5, 0, 0, 0, holds)]
    assert bool(watchdog._leaving(reports)) == may_exit
