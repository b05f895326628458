import contextlib
import json
import resource
import signal

import keras
import numpy as np
import pytest
from toy import data, dense_model, fit

import kerasperf as kp
from kerasperf.callbacks.throughput.log_files import LogFiles

pytestmark = pytest.mark.backends


def steps_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["step"] for line in lines if "step" in line]


def write(folder, steps, cut=None):
    files = LogFiles(folder, tensorboard=False)
    if cut is not None:
        files.cut(cut)
    for step in steps:
        files.write_step(step, {})
    length = files.make_durable()
    files.close()
    return length


def test_wherever_a_kill_ended_the_file_each_step_stands_once(tmp_path):
    length, path = write(tmp_path, [1, 2]), tmp_path / "metrics.jsonl"
    write(tmp_path, [3, 4])
    whole = path.read_bytes()
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        write(tmp_path, [3], cut=length)
        assert steps_in(tmp_path) == [*[1, 2][: whole[:end].count(b"\n")], 3]


def test_a_new_run_begins_on_a_line_of_its_own(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}')
    write(tmp_path, [2])
    assert steps_in(tmp_path) == [1, 2]


@contextlib.contextmanager
def disk_full_at(length):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (length, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_loses_whole_lines_and_nothing_else(tmp_path, capsys):
    with disk_full_at(write(tmp_path, [1]) + 5):
        write(tmp_path, [2])
    write(tmp_path, [3])
    assert steps_in(tmp_path) == [1, 3]
    assert capsys.readouterr().err.count("will lack some steps") == 1


def test_a_full_disk_ends_tensorboards_files_and_not_the_training(tmp_path, capsys):
    pytest.importorskip("tensorboard")
    files = LogFiles(tmp_path, tensorboard=True)
    with disk_full_at(60):
        for epoch in range(3):
            files.write_epoch(epoch, {"loss": 1.0})
        files.close()
    assert capsys.readouterr().err.count("TensorBoard's files") == 1


@pytest.mark.parametrize("epochs_left", [0, 1])
def test_a_resumed_run_counts_on(tmp_path, epochs_left, monkeypatch):
    model, (x, y), states = dense_model(), data(40), []
    model.compile(kp.DistributedOptimizer("sgd"), "mse")
    x[0] = np.nan
    first = kp.callbacks.Throughput(tmp_path)
    saving = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: states.append(json.loads(json.dumps(first.get_state())))
    )
    fit(model, x, y, batch_size=8, epochs=2, callbacks=[first, saving])

    monkeypatch.setenv("HOME", str(tmp_path))
    second = kp.callbacks.Throughput("~")
    restoring = keras.callbacks.LambdaCallback(on_train_begin=lambda _: second.set_state(states[0]))
    epochs = 1 + epochs_left
    fit(model, x, y, batch_size=8, epochs=epochs, initial_epoch=1, callbacks=[second, restoring])
    counts = [second.summary[key] for key in ("steps", "samples", "skipped_steps")]
    assert counts == [5 * epochs, 40 * epochs, epochs]
    assert steps_in(tmp_path) == list(range(1, 5 * epochs + 1))
    over_all_attempts = dict.fromkeys(("goodput", "wall_seconds", "lost_steps", "attempts"))
    found, saved = (own | over_all_attempts for own in (second.summary, states[0]["summary"]))
    assert epochs_left or found == saved
