import numpy as np
import psutil
import pytest

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.memory import describe_bytes, host_bytes, host_limit, parse_budget


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("2GiB", 2**31), ("1.5 gb", 1_500_000_000), ("512M", 512 * 10**6), (4e9, 4 * 10**9)],
)
def test_a_size_is_read_with_its_unit(given, wanted):
    assert parse_budget(given) == wanted


@pytest.mark.parametrize("given", [16, "16", 0.5, True, "-1GB", "lots", float("nan"), [2**30]])
def test_what_is_no_size_is_refused(given):
    with pytest.raises(InputError, match='such as "2GiB"'):
        parse_budget(given)


def test_bytes_are_shown_to_three_digits():
    shown = [describe_bytes(count) for count in (80, 999.9 * 2**20, 3.5 * 2**30)]
    assert shown == ["80 bytes", "0.976 GiB", "3.5 GiB"]


@pytest.mark.parametrize(
    ("groups", "system", "name"),
    [
        ("0::/job/step", "cgroup2 none rw", "memory.max"),
        ("4:memory:/job/step", "cgroup none rw,memory", "memory.limit_in_bytes"),
    ],
)
def test_the_workers_of_a_container_share_its_tightest_limit(tmp_path, groups, system, name):
    assert host_limit(2, tmp_path) == psutil.virtual_memory().total // 2
    files = {
        "proc/self/cgroup": groups,
        "proc/self/mountinfo": f"1 2 0:3 / /groups rw - {system}",
        f"groups/job/{name}": "1000000\n",
        f"groups/job/step/{name}": "max\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert host_limit(2, tmp_path) == 500_000


def test_the_pages_of_a_mapped_file_can_be_left_out(tmp_path):
    (tmp_path / "data").write_bytes(bytes(2**26))
    before = host_bytes(), host_bytes(with_files=False)
    assert (mapped := np.memmap(tmp_path / "data", mode="r")).max() == 0
    assert host_bytes() - before[0] > mapped.size / 2 > host_bytes(with_files=False) - before[1]
