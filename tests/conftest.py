import gc
import os
import signal

import jobs
import pytest
from hypothesis import HealthCheck, settings

import kerasperf as kp
from kerasperf import backend
from kerasperf.distribute import job
from kerasperf.runtime import notices, settings as runtime_settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# Tests run as users' programs do, after kp.init(). The processes that they start get none of it.
_environment = dict(os.environ)
os.environ.update(jobs.quick_jax() if os.environ.get("KERAS_BACKEND") == "jax" else {})
kp.init(precision="float32")
os.environ.clear()
os.environ.update(_environment)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
gc.freeze()  # or every full collection would search all of TensorFlow


def pytest_ignore_collect(collection_path):
    """On JAX only the tests that are marked `backends` run, and the other files may not load."""
    if backend.name() != "jax" or "contract" in collection_path.parts[-3:]:
        return None
    if collection_path.is_dir():
        tests = list(collection_path.rglob("test_*.py"))
    else:
        tests = [collection_path] * collection_path.match("test_*.py")
    return (tests and not any("mark.backends" in test.read_text() for test in tests)) or None


@pytest.fixture(autouse=True)
def _clean_slate():
    import keras

    notices.forget()
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def restored_process():
    """Undoes what a test's own `kp.init` does to this process."""
    environment, chosen = dict(os.environ), runtime_settings.current()
    with job.restoring_virtual():
        yield
    os.environ.clear()
    os.environ.update(environment)
    runtime_settings.set_current(chosen)
