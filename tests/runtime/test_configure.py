"""Whose setting wins. tests/training/test_initialization.py starts TensorFlow afresh."""

import platform
import types

import pytest
import tensorflow as tf

from kerasperf import InputError
from kerasperf.backend.tensorflow import setup
from kerasperf.runtime import allocator, devices, settings
from kerasperf.training import configure


@pytest.fixture
def apply(monkeypatch):
    """Runs `configure` on 16 cores and a fake device, with a TensorFlow that has not started."""
    pools = {}
    for pool in ("intra", "inter"):
        name = f"{pool}_op_parallelism_threads"
        monkeypatch.setattr(tf.config.threading, f"get_{name}", lambda: 0)
        monkeypatch.setattr(
            tf.config.threading, f"set_{name}", lambda n, p=pool: pools.update({p: n})
        )
    monkeypatch.setattr(configure.cores, "cores_per_worker", lambda n, maybe_pinned: 16 // n)

    def apply(kind="CPU", threads=None, **variables):
        monkeypatch.setattr(setup, "claim_device", lambda *_: devices.Device(kind, "Fake", ()))
        monkeypatch.setattr(configure.os, "environ", variables)
        options = {"maybe_pinned": False, "onednn": None, "allocator": False, "verbose": True}
        options |= {"gpu_paths": (), "compilation_cache": False}
        got = configure.configure(
            "float32", local_rank=0, local_size=2, threads=threads or {}, **options
        )
        return got, pools, variables

    return apply


def test_an_argument_wins_over_a_variable_which_wins_over_the_plan(apply):
    assert apply(TF_NUM_INTRAOP_THREADS="0")[1] == {"intra": 8, "inter": 2}
    variables = {"TF_NUM_INTRAOP_THREADS": "3", "TF_NUM_INTEROP_THREADS": "5"}
    assert apply(threads={"inter_op": 4}, **variables)[1] == {"intra": 3, "inter": 4}
    with pytest.raises(InputError, match="TF_NUM_INTRAOP_THREADS must be a whole number"):
        apply(TF_NUM_INTRAOP_THREADS="many")


def test_a_gpu_gets_private_threads_and_xla(apply):
    got, pools, variables = apply("GPU")
    assert got.xla and pools == {"intra": 1, "inter": 6}
    assert variables == {"TF_GPU_THREAD_MODE": "gpu_private", "TF_GPU_THREAD_COUNT": "2"}
    own = {"TF_GPU_THREAD_MODE": "global", "TF_GPU_THREAD_COUNT": "1"}
    assert apply("GPU", **own)[2] == own


def test_no_secret_is_recorded(apply):
    got, _, _ = apply(TF_CONFIG="{}", TF_AUTH_TOKEN="x", NCCL_DEBUG="INFO", HOME="/")
    assert got.variables == {"NCCL_DEBUG": "INFO"}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.parametrize(
    ("variables", "applied"),
    [
        ({}, {"mmap_max": 0, "trim_threshold": -1, "arena_max": 4}),
        (
            {"MALLOC_ARENA_MAX": "2", "GLIBC_TUNABLES": "glibc.malloc.mmap_max=9"},
            {"trim_threshold": -1},
        ),
        ({"LD_PRELOAD": "libjemalloc.so"}, {}),
    ],
)
def test_the_users_allocator_settings_win(monkeypatch, variables, applied):
    library = types.SimpleNamespace(mallopt=lambda parameter, value: 1)
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(allocator.os, "environ", variables)
    assert allocator.tune_allocator(32) == applied


def test_a_dataset_keeps_a_pool_of_its_own():
    size = settings.with_data_threads(tf.data.Dataset.range(1)).options().threading
    assert size.private_threadpool_size == settings.current().threads.data
    options = tf.data.Options()
    options.threading.private_threadpool_size = 9
    own = tf.data.Dataset.range(1).with_options(options)
    assert settings.with_data_threads(own).options().threading.private_threadpool_size == 9


def test_arenas_are_left_alone_where_large_tensors_have_a_pool():
    assert "arena_max" not in allocator.tune_allocator(2, has_pool=True)
    assert "arena_max" not in settings.current().allocator  # as kp.init() chose, with oneDNN
