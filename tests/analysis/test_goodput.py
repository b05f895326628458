"""The arithmetic of goodput, on a history that is worked out by hand, and its report."""

import time

import pytest
from stored_runs import store, summary_of

from kerasperf.analysis import goodput, record
from kerasperf.analysis.goodput import Attempt, History, Work
from kerasperf.cli.main import main


def seconds(steps, start_up, checkpoints=0, evaluation=0):
    return locals()


HISTORY = History(
    (
        Attempt(1000, 1100, 4, 70, seconds(70, 20, 4)),
        Attempt(1130, 1140, 3, 0, seconds(0, 10)),
        Attempt(1140, 1200, 3, 40, seconds(40, 10, 2, 8), finished=True),
    ),
    Work(100, 100),
)


def test_every_second_has_one_use():
    found = HISTORY.fields()
    assert found["wall_seconds"] == dict(zip(goodput.USES, [100, 40, 10, 6, 8, 6, 30], strict=True))
    assert (found["goodput"], found["lost_steps"]) == (0.5, 10)


def test_a_host_whose_clock_is_behind_is_not_down_for_less_than_no_time():
    behind = History((HISTORY.attempts[0], Attempt(400, 410, 1, 0, seconds(0, 10))), Work(55, 55))
    assert (behind.fields()["wall_seconds"]["down"], behind.fields()["goodput"]) == (0, 0.5)


@pytest.mark.parametrize(
    ("process", "added", "attempts"),
    [(1140, {"checkpoints": 30}, 3), (1210, {"down": 10, "start_up": 20}, 4)],
)
def test_the_last_evaluation_counts_also_in_a_later_process(monkeypatch, process, added, attempts):
    monkeypatch.setattr(goodput, "process_start", lambda: process)
    monkeypatch.setattr(time, "time", lambda: 1250)
    before, found = HISTORY.fields(), goodput.with_evaluation(HISTORY.fields(), 1230, 1)
    gained = {use: found["wall_seconds"][use] - was for use, was in before["wall_seconds"].items()}
    assert {use: more for use, more in gained.items() if more} == {"evaluation": 20, **added}
    assert (found["goodput"], len(found["attempts"])) == (0.4, attempts)
    assert goodput.with_evaluation(summary_of(80), 1230, 1) == {}


def test_the_report_shows_finished_and_killed_runs_and_passes_over_the_rest(tmp_path):
    runs, page = tmp_path / "runs", tmp_path / "page.html"
    store(runs / "old", summary_of(80), [])
    store(runs / "edited", summary_of(80) | {"wall_seconds": {"down": "x", "other": 1e200}}, [])
    assert main(["report", str(runs), f"--output={page}"]) == 0
    assert "Goodput" not in page.read_text()

    store(runs / "finished", summary_of(80) | HISTORY.fields(), [])
    for name in ("killed", "damaged"):
        (runs / name).mkdir()
        (runs / name / record.METRICS).touch()
    (runs / "damaged" / record.ATTEMPTS).write_text('{"format": 1, "attempts": 3}')
    killed = History(HISTORY.attempts[:1], Work(60, 60))
    record.write_json(runs / "killed" / record.ATTEMPTS, killed.to_json())
    assert main(["report", str(runs), f"--output={page}"]) == 0
    for text in ("Goodput", ">50.0%<", ">60.0%<", "0:03:20", "down: 15.0%", "lost: 10.0%"):
        assert text in page.read_text()
