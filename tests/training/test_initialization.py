"""`kp.init` in one process. tests/distribute has it in jobs."""

import json
import os
import subprocess
import sys

import pytest

import kerasperf as kp
from kerasperf.distribute import job
from kerasperf.distribute.cluster.variables import choose_timeout
from kerasperf.runtime import devices, notices, settings

pytestmark = pytest.mark.integration

REPORT = """
import json, keras, tensorflow as tf
threads = tf.config.threading.get_intra_op_parallelism_threads()
print(json.dumps([keras.config.dtype_policy().name, threads, got.onednn, got.too_late, kp.size()]))
"""


def run(code, **variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, "-c", f"import kerasperf as kp\n{code}\n{REPORT}"]
    done = subprocess.run(command, env=clean | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_a_first_call_is_quiet_and_the_users_variables_win():
    code = "kp.init('float32')\nimport tensorflow as tf\ntf.ones(1)\ngot = kp.init('float32')"
    got, stderr = run(code, TF_NUM_INTRAOP_THREADS="7", TF_ENABLE_ONEDNN_OPTS="0")
    assert got == ["float32", 7, False, [], 1]
    assert stderr == "" or devices.has_nvidia_driver()


def test_a_late_call_works_and_says_what_came_too_late():
    got, stderr = run("import keras\nkeras.ops.ones(1)\ngot = kp.init()")
    assert (got[0], got[2]) == ("mixed_float16", None)
    assert stderr.count("kp.init() came too late for: oneDNN") == 1
    assert "the intra-op and inter-op thread pools" in got[3]


@pytest.fixture
def as_a_rank(monkeypatch):
    before = settings.current()
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    yield
    job.set_engine(None)
    notices.set_speaker(True)
    settings.set_current(before)


def test_a_rank_works_alone_only_when_told_to(as_a_rank):
    with pytest.raises(kp.JobError, match="mpirun started this process as rank 1 of 2"):
        kp.init("float32", "tensorflow")
    kp.init("float32", "single")
    assert (kp.rank(), kp.size()) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "float64"}, "`precision` must be"),
        ({"engine": "Horovod"}, "Did you mean horovod"),
        ({"timeout": 0}, "`timeout` must be a number of seconds above 0"),
        ({"timeout": float("nan")}, "`timeout` must be"),
        ({"data_threads": 0}, "`data_threads` must be a whole number"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(kp.InputError, match=message):
        kp.init(**arguments)


def test_the_timeout_comes_from_the_argument_then_the_variable(monkeypatch):
    monkeypatch.delenv("KERASPERF_TIMEOUT", raising=False)
    assert choose_timeout(None) == 600
    monkeypatch.setenv("KERASPERF_TIMEOUT", "inf")
    assert (choose_timeout(None), choose_timeout(5)) == (float("inf"), 5)
    monkeypatch.setenv("KERASPERF_TIMEOUT", "10m")
    with pytest.raises(kp.InputError, match="KERASPERF_TIMEOUT must be a number"):
        choose_timeout(None)
