"""Checkpoints and logs on a real S3 server: kills, outages and second jobs."""

import contextlib
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import numpy as np
import object_store
import pytest
from stopped_fits import At, Crash, bits, fit, plain_model

import kerasperf as kp
from kerasperf.callbacks.checkpoint import writer
from kerasperf.callbacks.checkpoint.files import CheckpointFiles, claimed
from kerasperf.runtime import background
from kerasperf.runtime.errors import StorageError
from kerasperf.runtime.storage import lease
from kerasperf.runtime.storage.paths import location

pytestmark = [pytest.mark.backends, pytest.mark.integration]

WRITER = Path(__file__).parent / "scripts/writer.py"
ELSEWHERE = json.dumps({"machine": "another", "pid": 1, "process": "lost", "beat": 7}).encode()


@pytest.fixture
def quick_leases(monkeypatch):
    for name, value in {"BEAT_SECONDS": 0.05, "LOOK_SECONDS": 0.05, "_silent": set()}.items():
        monkeypatch.setattr(lease, name, value)


@contextlib.contextmanager
def writing(*arguments):
    process = jobs.start([sys.executable, WRITER, *map(str, arguments)])
    try:
        yield process
    finally:
        jobs.kill(process)
        process.communicate()


def logged_steps(url):
    lines = map(json.loads, location(url, "metrics.jsonl").read_bytes().splitlines())
    return [line["step"] for line in lines if "step" in line]


def train(url, *others):
    model = plain_model()
    checkpoint = kp.callbacks.Checkpoint(f"{url}/checkpoints", 2, keep=2, monitor="loss")
    throughput = kp.callbacks.Throughput(url, verbose=False)
    fit(model, epochs=2, callbacks=[throughput, checkpoint, *others])
    return model


@pytest.fixture(scope="module")
def left_alone():
    fit(model := plain_model(), epochs=2)
    return bits(model)


def test_a_stopped_fit_goes_on_past_a_damaged_checkpoint(store, left_alone, capsys, monkeypatch):
    monkeypatch.setattr(writer, "SLOW_SECONDS", 100)  # so that no save slips on a busy machine
    with pytest.raises(Crash):
        train(store.url, At(1, 5))
    newest = f"{store.url}/checkpoints/step-00000004-epoch-0000.npz"
    store.client.pipe_file(newest, store.client.cat_file(newest)[:-100])

    steps = At()
    model = train(store.url, steps)
    assert steps.seen[0] == (1, 3) and bits(model) == left_alone
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert logged_steps(store.url) == list(range(1, 13))
    assert store.names("checkpoints") == [
        "step-00000004-epoch-0000.damaged",
        "step-00000010-epoch-0001.npz",
        "step-00000012-epoch-0002-best.npz",
    ]
    kp.callbacks.Checkpoint(f"{store.url}/checkpoints").load_best(best := plain_model())
    assert bits(best)[:2] == left_alone[:2]


@pytest.mark.parametrize("megabytes", [1, pytest.param(120, marks=pytest.mark.slow)])  # in parts
def test_a_kill_during_an_upload_loses_nothing_and_frees_the_folder(store, link, megabytes):
    link.stall_at = b"epoch-0002.npz" + b"?partNumber=2" * (megabytes > 100)
    with writing(store.url, megabytes) as process:
        assert link.has_stalled.wait(100)
        process.send_signal(signal.SIGKILL)
        process.wait()
    link.stall_at, began = None, time.monotonic()
    with claimed(folder := location(store.url)):
        assert time.monotonic() - began < lease.LOOKS * lease.LOOK_SECONDS / 2
        files = CheckpointFiles(folder)
        assert [path.name for path in files.paths()] == ["step-00000001-epoch-0001.npz"]
        assert np.all(files.arrays(files.newest()["file"])["values"] == 1)
    assert store.names() == ["step-00000001-epoch-0001.npz"]


def test_a_second_job_is_refused_while_the_first_runs(store, link):
    link.stall_at = b"epoch-0002.npz"
    with writing(store.url, 1):
        assert link.has_stalled.wait(100)
        before = store.names()
        with pytest.raises(kp.InputError, match="in use by another job"):
            fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(store.url)])
        assert store.names() == before


def test_the_claim_of_a_lost_machine_lapses_once(store, quick_leases, capsys):
    for folder in ("run", "run/checkpoints"):
        store.client.pipe_file(f"{store.url}/{folder}/.lock-1-abc", ELSEWHERE)
    with claimed(location(store.url, "run")), claimed(location(store.url, "run/checkpoints")):
        assert [name.rpartition("-")[0] for name in store.names("run")] == [
            ".lock-2",
            "checkpoints/.lock-2",
        ]
    assert capsys.readouterr().err.count("Waiting up to") == 1 and not store.names()


def test_of_jobs_that_start_together_one_gets_the_folder(store, quick_leases, monkeypatch):
    folder, claims = location(store.url), lease._claims
    all_have_looked, first_looks = threading.Barrier(3), threading.local()

    def look(folder, **options):
        found = claims(folder, **options)
        if not vars(first_looks):
            first_looks.is_done = all_have_looked.wait(60)
        return found

    def contend(_):
        try:
            claim = lease._acquire(folder)
        except BlockingIOError:
            refused.append(True)
            return False
        for beat in range(1, 600):
            claim.write_bytes(lease._content(beat))
            if len(refused) == 2:
                break
        return True

    refused = []
    monkeypatch.setattr(lease, "_claims", look)
    monkeypatch.setattr(lease, "LOOKS", 400)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(contend, range(3))) == [False, False, True]


def test_a_job_that_was_taken_over_writes_no_more(store):
    def take_over():
        store.client.pipe_file(f"{store.url}/.lock-2-abc", ELSEWHERE)

    callbacks = [kp.callbacks.Checkpoint(store.url, 2), At(1, 1, take_over)]
    with pytest.raises(kp.InputError, match="taken over by another job"):
        fit(plain_model(), callbacks=callbacks)
    assert store.names() == [".lock-2-abc"]


def test_a_fit_steps_on_through_an_outage(store, link, left_alone, capsys, monkeypatch):
    def cut():
        background.finish()
        link.is_cut = True

    monkeypatch.setattr(writer, "SLOW_SECONDS", 0)
    model = train(store.url, At(1, 3, cut), At(1, 6, lambda: link.cut_for(1.5)))
    assert bits(model) == left_alone and logged_steps(store.url) == list(range(1, 13))
    assert store.names("checkpoints")[-1] == "step-00000012-epoch-0002-best.npz"
    said = capsys.readouterr().err
    assert "s3://bucket does not answer" in said and "not saved" not in said


@pytest.mark.slow
def test_a_fit_outlasts_a_server_that_is_down_for_a_minute(store, server, left_alone, monkeypatch):
    def go_down():
        server.kill()
        restart.start()

    monkeypatch.delenv("KERASPERF_STORAGE_TIMEOUT")
    restart = threading.Timer(60, server.start)
    try:
        model = train(store.url, At(1, 3, go_down))
    finally:
        restart.join()
    assert bits(model) == left_alone and logged_steps(store.url) == list(range(1, 13))
    assert CheckpointFiles(location(store.url, "checkpoints")).newest()["position"]["step"] == 12


@pytest.mark.parametrize("lost_at", ["listing", "reading"])
def test_a_lost_store_is_not_taken_for_an_empty_or_damaged_one(store, link, monkeypatch, lost_at):
    files = CheckpointFiles(location(store.url))
    manifest = {"position": {"step": 1, "epoch": 0}, "arrays": {}}
    files.write(manifest, {}, is_best=False, keep=1)
    if lost_at == "reading":
        monkeypatch.setattr(files, "paths", lambda found=files.paths(): found)  # noqa: B008
    monkeypatch.setenv("KERASPERF_STORAGE_TIMEOUT", "0")
    link.is_cut = True
    with pytest.raises(StorageError, match="could not be reached for 0 s"):
        files.newest(set_aside=True)


def test_a_refusal_is_told_at_once_and_without_the_keys(store, link):
    with object_store.pointed_at(link.port, "a-wrong-secret"), pytest.raises(kp.InputError) as no:
        fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(store.url)])
    assert store.url in str(no.value) and "signature" in str(no.value)
    assert "a-wrong-secret" not in str(no.value) and object_store.KEY not in str(no.value)
