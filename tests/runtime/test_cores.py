import os

import pytest

from kerasperf.runtime import cores

V2 = "30 24 0:26 {root} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 24 0:27 {root} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {root} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)


@pytest.fixture
def tree(tmp_path):
    def make(groups, mounts, limits):
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        files |= {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("group", "mounted", "limits", "quota"),
    [
        ("/a/b", "/", {"a/b/cpu.max": "max 100000\n"}, None),
        ("/a/b", "/", {"a/b/cpu.max": "250000 100000\n"}, 2.5),
        ("/a/b", "/", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "150000 50000"}, 3),
        ("/a/b", "/", {"other/cpu.max": "100000 100000"}, None),
        ("/", "/", {"cpu.max": "50000 100000"}, 0.5),
        ("/pod/x", "/pod/x", {"cpu.max": "400000 100000"}, 4),
        ("/elsewhere", "/pod/x", {"cpu.max": "400000 100000"}, 4),
        ("/../outside", "/", {"cpu.max": "400000 100000", "../outside/cpu.max": "1 1"}, 4),
        ("/a", "/", {"a/cpu.max": "nonsense"}, None),
    ],
)
def test_the_tightest_quota_of_version_2(tree, group, mounted, limits, quota):
    assert cores.cgroup_quota(tree(f"0::{group}\n", V2.format(root=mounted), limits)) == quota


@pytest.mark.parametrize(("microseconds", "quota"), [("-1\n", None), ("300000\n", 3)])
def test_the_quota_of_version_1(tree, microseconds, quota):
    limits = {
        "cpu,cpuacct/job/cpu.cfs_quota_us": microseconds,
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
    }
    groups = "5:cpuset:/other\n4:cpu,cpuacct:/job\n0::/\n"
    assert cores.cgroup_quota(tree(groups, V1.format(root="/"), limits)) == quota


def test_a_mount_point_with_a_space(tree):
    mounts = V2.format(root="/").replace("/sys/fs/cgroup", r"/sys/fs/cgroup/a\040b")
    assert cores.cgroup_quota(tree("0::/\n", mounts, {"a b/cpu.max": "2 1"})) == 2


def test_missing_or_odd_files_mean_no_quota(tree, tmp_path):
    assert cores.cgroup_quota(tmp_path) is None
    assert cores.cgroup_quota(tree("\nodd\n0::/\n", "\nodd\n1 - cgroup2 x y\n", {})) is None


@pytest.mark.parametrize(
    ("own", "parents", "limit", "workers", "maybe_pinned", "share"),
    [
        (16, 16, "max 1", 1, False, 16),
        (16, 16, "max 1", 3, False, 5),
        (16, 16, "65 10", 2, False, 3),
        (16, 16, "5 10", 1, False, 1),
        (2, 2, "max 1", 8, False, 1),
        (4, 16, "max 1", 4, True, 4),
        (4, 16, "max 1", 4, False, 1),
        (16, 16, "max 1", 4, True, 4),
        (1, 16, "max 1", 2, True, 1),
    ],
)
def test_a_workers_share(tree, monkeypatch, own, parents, limit, workers, maybe_pinned, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(parents if pid else own)))
    root = tree("0::/\n", V2.format(root="/"), {"cpu.max": limit})
    assert cores.cores_per_worker(workers, maybe_pinned=maybe_pinned, root=root) == share
