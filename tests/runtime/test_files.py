import errno
import os
import signal
import subprocess
import sys

import pytest

from kerasperf.runtime.files import locked, remove_partials, written_whole


def test_a_reader_sees_the_old_file_until_the_new_is_whole(tmp_path):
    path = tmp_path / f"{'é' * 120}.weights.h5"  # near the longest name
    path.write_text("old")
    with written_whole(path) as partial:
        partial.write_text("new")
        assert path.read_text() == "old" and partial.name.endswith(".weights.h5")
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


def test_a_folder_appears_whole(tmp_path):
    with written_whole(tmp_path / "model") as partial:
        (partial / "variables").mkdir(parents=True)
        (partial / "variables/data").write_text("new")
    assert (tmp_path / "model/variables/data").read_text() == "new"


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), written_whole(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_killed_writer_frees_its_lock_and_leaves_a_partial_to_clear(tmp_path):
    program = """
import pathlib
from kerasperf.runtime.files import locked, written_whole
with locked(pathlib.Path("lock")), written_whole(pathlib.Path("file")) as partial:
    partial.write_text("half")
    input("ready\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as writer:
        assert writer.stdout.readline() == b"ready\n"
        with pytest.raises(BlockingIOError), locked(tmp_path / "lock", wait=False):
            pass
        assert remove_partials(tmp_path, idle_seconds=3600) == 0
        writer.send_signal(signal.SIGKILL)
    with locked(tmp_path / "lock", wait=False):
        assert remove_partials(tmp_path) == 1
    assert os.listdir(tmp_path) == ["lock"]


def test_a_file_system_without_locks_is_still_usable(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    with locked(tmp_path / "lock", wait=False):
        assert (tmp_path / "lock").exists()
