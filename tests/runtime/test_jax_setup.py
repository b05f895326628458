"""`kp.init` on JAX: in a new process, and on fake GPUs."""

import json
import os
import subprocess
import sys
import types

import pytest
from backends import jax_only

from kerasperf import JobError
from kerasperf.backend import choice
from kerasperf.backend.jax import setup
from kerasperf.runtime import devices

pytestmark = [pytest.mark.backends, jax_only]

IN_TWO_HALVES = """
import json, os, pathlib
import kerasperf as kp
from kerasperf import backend
from kerasperf.training import configure

options = dict(local_rank=0, local_size=1, maybe_pinned=False, onednn=None, allocator=True)
options |= dict(gpu_paths=(), compilation_cache=False)
chosen = configure.configure("float32", threads={"intra_op": 5}, verbose=False, **options)
started = [backend.setup.has_started()]
configure.start(chosen)
started.append(backend.setup.has_started())
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
again, late = kp.init("float32", intra_op_threads=5), kp.init("float32")
facts = [backend.name(), started, sum("XLAEigen" in name for name in names), again.too_late]
print(json.dumps([*facts, late.threads.intra_op, os.environ["PJRT_NPROC"]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_jax_starts_only_after_a_job_could_be_joined_and_with_our_threads():
    variables = {**os.environ, "PJRT_NPROC": "3", "CUDA_VISIBLE_DEVICES": ""}
    if not choice.is_installed("tensorflow"):  # then nobody need choose JAX
        variables.pop("KERAS_BACKEND", None)
    command = [sys.executable, "-c", IN_TWO_HALVES]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["jax", [False, True], 5, [], 5, "3"]
    assert "too late for: XLA's thread pool" in done.stderr
    assert len(done.stderr.splitlines()) == 1 or devices.has_nvidia_driver()


@pytest.fixture
def claim(monkeypatch):
    """Returns which of so many GPUs a worker leaves visible to a JAX that has not started."""
    import jax

    def claim(gpus, local_rank, local_size, visible="all"):
        monkeypatch.setattr(devices, "visible_gpus", lambda: ["GPU-x"] * gpus)
        jax.config.update("jax_cuda_visible_devices", visible)
        assert setup.claim_device(local_rank, local_size, []).is_gpu
        return jax.config.read("jax_cuda_visible_devices")

    monkeypatch.setattr(setup, "has_started", lambda: False)
    monkeypatch.setattr(choice, "jax_may_have_gpu", lambda: True)
    before = jax.config.read("jax_cuda_visible_devices")
    yield claim
    jax.config.update("jax_cuda_visible_devices", before)


def test_a_worker_claims_one_gpu(claim):
    assert [claim(4, 2, 4), claim(1, 3, 4), claim(8, 0, 1)] == ["2", "0", "0"]
    assert claim(0, 3, 4) == "3"  # nothing could count them
    assert claim(4, 2, 4, visible="1") == "1"
    with pytest.raises(JobError, match="3 workers run on this host, which has 2 GPUs"):
        claim(2, 0, 3)


def test_a_gpu_is_described_and_hidden_from_tensorflow(monkeypatch):
    facts = {"device_kind": "Fake", "compute_capability": "7.5", "local_hardware_id": 2}
    gpu, hidden = types.SimpleNamespace(platform="gpu", **facts), []
    config = types.SimpleNamespace(set_visible_devices=lambda *arguments: hidden.append(arguments))
    monkeypatch.setattr("jax.local_devices", lambda: [gpu])
    monkeypatch.setattr(choice, "is_installed", lambda package: True)
    monkeypatch.setattr(setup, "load_tensorflow", setup.load_tensorflow.__wrapped__)
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(config=config))
    assert setup.start() == devices.Device("GPU", "Fake", ("float16",), 2)
    assert hidden == [([], "GPU")]
