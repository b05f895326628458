"""Goodput in real fits. A pause of known length must show under its own heading and in the sum."""

import json
import time

import keras
import pytest
import toy
from stopped_fits import At, Crash, X, Y, fit, plain_model

import kerasperf as kp
from kerasperf.analysis import goodput
from kerasperf.callbacks.throughput import attempt_log

pytestmark = pytest.mark.backends
PAUSE = 0.2


@pytest.fixture(autouse=True)
def _not_the_first_fit(monkeypatch):
    monkeypatch.setattr(attempt_log, "_is_first_fit", False)


class Evaluation(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        time.sleep(PAUSE)


def attempt(folder, *others, logs=True, saves=True, **options):
    """Twelve steps, of which every fourth is saved."""
    throughput = kp.callbacks.Throughput(folder if logs else None, verbose=False)
    saving = [kp.callbacks.Checkpoint(folder / "checkpoints", 4)] * saves
    fit(plain_model(), callbacks=[throughput, *others, *saving], **{"epochs": 2, **options})
    return throughput.summary


def crash(folder, epoch, step, **options):
    with pytest.raises(Crash):
        attempt(folder, At(epoch, step), **options)
    attempt_log._close_stopped()


def steps_of(summary):
    return [one["steps"] for one in summary["attempts"]], summary["lost_steps"]


def test_all_the_time_of_all_attempts_is_told_apart(tmp_path):
    before = time.time()
    crash(tmp_path, 1, 3)  # before the first checkpoint
    crash(tmp_path, 2, 1)
    assert goodput.read(tmp_path).fields()["lost_steps"] == 6
    time.sleep(PAUSE)
    summary = attempt(tmp_path, Evaluation())
    seconds, attempts = summary["wall_seconds"], summary["attempts"]
    assert steps_of(summary) == ([3, 7, 8], 6) and summary["steps"] == 12
    assert before <= attempts[0]["began"] and attempts[-1]["ended"] <= time.time()
    wall = attempts[-1]["ended"] - attempts[0]["began"]
    assert sum(seconds.values()) == pytest.approx(wall, abs=1e-3)
    assert summary["goodput"] == pytest.approx(seconds["kept_steps"] / wall, rel=1e-2)
    assert seconds["down"] >= PAUSE and seconds["evaluation"] >= 2 * PAUSE
    assert min(seconds.values()) > 0
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    logged = [line["seconds"] for line in lines if "step" in line][-12:]
    assert sum(sorted(logged)[:-2]) - 1e-5 <= seconds["kept_steps"] <= sum(logged) + 1e-5

    again = attempt(tmp_path)  # it has finished, so this only opens it
    assert (again["attempts"], again["wall_seconds"]) == (attempts, seconds)
    assert steps_of(attempt(tmp_path, epochs=3)) == ([3, 7, 8, 6], 6)


@pytest.mark.parametrize("epochs", [2, 3])
def test_an_evaluation_before_a_resume_s_first_step_is_not_start_up_too(tmp_path, epochs):
    class Failing(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1:
                raise Crash

    with pytest.raises(Crash):
        attempt(tmp_path, Failing(), epochs=epochs)  # it has saved that epoch's last step
    summary = attempt(tmp_path, Evaluation(), epochs=epochs)
    wall = summary["attempts"][-1]["ended"] - summary["attempts"][0]["began"]
    assert sum(summary["wall_seconds"].values()) == pytest.approx(wall, abs=1e-3)
    assert summary["wall_seconds"]["evaluation"] >= PAUSE


def test_a_refused_start_after_the_end_does_not_count(tmp_path):
    summary = attempt(tmp_path)
    with pytest.raises(kp.InputError):
        attempt(tmp_path, batch_size=3)
    assert attempt(tmp_path)["wall_seconds"] == summary["wall_seconds"]


def test_slow_steps_are_kept_or_lost_and_nothing_else(tmp_path):
    def slowly(throughput, *others):
        def batches():
            while True:
                time.sleep(PAUSE / 4)
                yield X[:4], Y[:4]

        saving = kp.callbacks.Checkpoint(tmp_path / "checkpoints", 20, replay_data=False)
        toy.fit(
            plain_model(), batches(), steps_per_epoch=24, callbacks=[throughput, saving, *others]
        )

    with pytest.raises(Crash):
        slowly(kp.callbacks.Throughput(tmp_path), At(1, 19))
    slowly(throughput := kp.callbacks.Throughput(tmp_path, verbose=False))
    seconds = throughput.summary["wall_seconds"]
    # A pipeline reads some batches ahead while the step compiles.
    assert seconds["lost_steps"] > 9 * PAUSE / 4 and seconds["kept_steps"] > 14 * PAUSE / 4


@pytest.mark.parametrize("damage", [None, "{", '{"format": 1, "attempts": [{"began": "x"}]}'])
def test_without_a_sound_file_the_checkpoint_tells_what_came_before_it(tmp_path, damage, capsys):
    crash(tmp_path, 2, 1, logs=bool(damage))
    if damage:
        (tmp_path / "attempts.json").write_text(damage)
    assert steps_of(attempt(tmp_path, logs=bool(damage))) == ([4, 8], 0)
    assert ("attempts.json" in capsys.readouterr().err) == bool(damage)


def test_a_checkpoint_of_an_earlier_release_counts_from_the_resume(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(attempt_log.AttemptLog, "save", lambda self: None)
        crash(tmp_path, 2, 1, logs=False)
    crash(tmp_path, 2, 1)  # before it has saved one of its own
    assert steps_of(attempt(tmp_path)) == ([3, 8], 3)


def test_another_run_in_the_same_folder_begins_anew(tmp_path):
    attempt(tmp_path, saves=False)
    crash(tmp_path, 1, 2, saves=False)
    assert steps_of(attempt(tmp_path, saves=False)) == ([2, 12], 2)
    crash(tmp_path, 2, 2, saves=False)
    assert steps_of(attempt(tmp_path, saves=False, initial_epoch=1)) == ([6], 0)


def test_the_file_grows_while_fit_is_busy_elsewhere(tmp_path):
    class LongEvaluation(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            deadline = time.monotonic() + 60
            while goodput.read(tmp_path).fields()["wall_seconds"]["evaluation"] < PAUSE:
                assert time.monotonic() < deadline
                time.sleep(0.05)

    assert attempt(tmp_path, LongEvaluation(), epochs=1)["wall_seconds"]["evaluation"] >= PAUSE
