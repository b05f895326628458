import contextlib
import errno
import io
import json
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from kerasperf.callbacks.checkpoint.files import CheckpointFiles, Position, claimed
from kerasperf.callbacks.checkpoint.ranks import layout_of
from kerasperf.callbacks.checkpoint.workers import position_in
from kerasperf.runtime.errors import InputError

pytestmark = pytest.mark.backends


def write(files, step, is_best=False):
    arrays = {"weights/0": np.full((2, 3), step, "f4"), "seeds/0": np.array([step, 1])}
    manifest = {"position": {"step": step, "epoch": 0}, "arrays": layout_of(arrays)}
    files.write(manifest, arrays, is_best=is_best, keep=3)
    return files.paths()[-1]


def replace_member(path, name, content):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in {**members, name: content}.items():
            archive.writestr(member, data)


@settings(max_examples=120)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 8))
def test_no_changed_bit_and_no_cut_gives_wrong_values(tmp_path, place, bit):
    files = CheckpointFiles(tmp_path)
    if not files.paths():
        write(files, 1), write(files, 2)
    path = files.paths()[-1]
    sound = path.read_bytes()
    data, index = bytearray(sound), int(place * len(sound))
    data[index] ^= (1 << bit) % 256
    path.write_bytes(data if bit < 8 else data[:index])
    found = files.newest()
    step, arrays = found["position"]["step"], files.arrays(found["file"])
    path.write_bytes(sound)
    assert arrays["weights/0"].tolist() == [[step] * 3] * 2 and arrays["seeds/0"][0] == step


def test_a_damaged_one_is_named_and_does_not_count_among_the_kept(tmp_path, capsys):
    files = CheckpointFiles(tmp_path)
    write(files, 1), write(files, 2), write(files, 9).write_bytes(b"")
    assert files.newest(set_aside=True)["position"]["step"] == 2
    assert "step-00000009-epoch-0000.npz is damaged" in capsys.readouterr().err
    write(files, 3)
    assert [path.name[12] for path in files.paths()] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("error", "room", "best", "left"),
    [
        (errno.ENOSPC, 3, None, [4, 5, 6]),
        (errno.EDQUOT, 2, None, [5, 6]),
        (errno.ENOSPC, 3, 1, [1, 5, 6]),
        (errno.ENOSPC, 2, 1, [1, 2]),  # the best and the newest never go
        (errno.ENOSPC, 1, None, [1]),
        (errno.EIO, 3, None, [1, 2, 3]),
    ],
)
def test_on_a_full_disk_the_oldest_makes_room(tmp_path, monkeypatch, error, room, best, left):
    def flush(descriptor):
        if len(os.listdir(tmp_path)) > room:
            raise OSError(error, os.strerror(error))

    monkeypatch.setattr(os, "fsync", flush)
    files = CheckpointFiles(tmp_path)
    for step in range(1, 7):
        with contextlib.suppress(OSError):
            write(files, step, is_best=step == best)
    assert [int(name.split("-")[1]) for name in sorted(os.listdir(tmp_path))] == left


def test_a_run_with_only_damaged_ones_does_not_start_over_them(tmp_path):
    files = CheckpointFiles(tmp_path)
    write(files, 1).write_bytes(b"PK")
    with pytest.raises(InputError, match="no good checkpoint before it"):
        files.newest(set_aside=True)


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    files = CheckpointFiles(tmp_path)
    write(files, 1)
    replace_member(write(files, 2), "manifest.json", json.dumps({"format": 7}))
    with pytest.raises(InputError, match=r"step-00000002-epoch-0000\.npz: it has format 7"):
        files.newest(set_aside=True)


def test_a_pickle_is_not_loaded(tmp_path):
    files, pickled = CheckpointFiles(tmp_path), io.BytesIO()
    np.save(pickled, np.array([{"any": "object"}]))
    replace_member(write(files, 1), "seeds/0.npy", pickled.getvalue())
    with pytest.raises(InputError, match="cannot be read"):
        files.arrays(files.newest()["file"])


def test_a_folder_has_one_job_and_must_be_writable(tmp_path):
    with claimed(tmp_path), pytest.raises(InputError, match="another job"), claimed(tmp_path):
        pass
    with pytest.raises(InputError, match="cannot write there"), claimed(tmp_path / ".lock/run"):
        pass
    assert os.listdir(tmp_path) == [".lock"]


@given(st.integers(0, 600), st.integers(1, 8), st.integers(1, 8), st.sampled_from([1, 2, 5]))
def test_other_workers_skip_no_example_and_repeat_under_two_updates(seen, before, now, stride):
    examples = 840 * stride  # a multiple of every size, with a batch of 1
    was = Position(77, 3, seen // before, examples // before, stride, before)
    moved = position_in({"position": vars(was)}, now, examples // now)
    assert (moved.step, moved.epoch) == (77, 3)
    assert 0 <= was.batch * before - moved.batch * now < stride * (before + now)
    assert moved.batch % stride == 0 or before == now
