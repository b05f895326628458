import os

import pytest
from hypothesis import given, strategies as st

from kerasperf import InputError
from kerasperf.data.shards import whole_set


def kept(folder, files):
    """`files` are names, or names with their content."""
    files = files if isinstance(files, dict) else {name: name for name in files}
    for name, content in files.items():
        (folder / name).write_text(content)
    return [os.path.basename(path) for path in whole_set([str(folder / name) for name in files])]


@given(st.sets(st.integers(0, 5), min_size=1), st.sampled_from([0, 1]))
def test_a_counted_set_is_whole_or_refused(tmp_path, numbers, first):
    names = [f"train-{number + first:05}-of-00006" for number in sorted(numbers)]
    if len(numbers) == 6:
        assert kept(tmp_path, names) == names
    else:
        with pytest.raises(InputError, match=f"{6 - len(numbers)} of 6 shards are missing"):
            kept(tmp_path, names)


@pytest.mark.parametrize(
    "names",
    [
        ["train-1-of-2", "train-2-of-2"],
        ["train-a-0-of-1", "train-b-0-of-1"],
        ["train_2019.tfrecord", "train_2021.tfrecord"],
        ["train00-2071.tfrec", "train01-2185.tfrec"],
        ["train.tar", "train-part1.tar"],
        ["train-0-of-2", "train-1-of-2 (1)"],
    ],
)
def test_whole_sets_are_kept(tmp_path, names):
    assert kept(tmp_path, names) == names


@pytest.mark.parametrize(
    "copy",
    ["t-0.tar.bak", "t-0.tar~", "t-0 (1).tar", "t-0 copy.tar", "t-0 - Copy (2).tar", "t-0.old.tar"],
)
def test_a_copy_is_told_by_its_name(tmp_path, copy, capsys):
    assert kept(tmp_path, [copy, "t-0.tar", "t-1.tar"]) == ["t-0.tar", "t-1.tar"]
    assert f"{copy} is taken for a copy of t-0.tar" in capsys.readouterr().err


@pytest.mark.parametrize("copy", ["t-0-of-2.2024", "t-spare", "saved-t-0-of-2"])
def test_a_copy_is_told_by_its_content(tmp_path, copy):
    start = "x" * 2**16
    files = {copy: start + "a", "t-0-of-2": start + "a", "t-1-of-2": start + "b"}
    assert kept(tmp_path, files) == ["t-0-of-2", "t-1-of-2"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["t-000.tar", "t-002.tar"], "the first being t-001.tar"),
        (["t-000.tar.bz2", "t-002.tar.bz2"], "the first being t-001.tar.bz2"),
        (["t-0-of-1", "t-0-of-2", "t-1-of-2"], "sets of different sizes"),
        (["t-0-of-1", "t-0-of-1.v2"], "the same number and other content"),
    ],
)
def test_other_sets_are_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        kept(tmp_path, names)


@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_set_that_may_lack_its_first_shard_is_pointed_out(tmp_path, first, capsys):
    kept(tmp_path, [f"t-00{first}.tar", f"t-00{first + 1}.tar"])
    assert ("the first is missing" in capsys.readouterr().err) == bool(first)
