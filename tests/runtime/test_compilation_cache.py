import os
import subprocess
import sys

import pytest
from backends import jax_only

from kerasperf.backend.jax import compilation_cache

pytestmark = [pytest.mark.backends, jax_only]

TRAINS = """
import collections, jax, numpy as np, kerasperf as kp
kp.init()
import keras
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
kp.compile(model, "sgd", "mse", loss_scale=8)
loss = model.fit(np.ones((8, 3)), np.ones((8, 2)), 4, verbose=0).history["loss"][0]
print(events["compile_requests_use_cache"] - events["cache_hits"], loss)
"""


@pytest.mark.integration
def test_a_second_run_compiles_nothing_and_a_cut_program_is_dropped(tmp_path):
    own = {name: value for name, value in os.environ.items() if "JAX_" not in name}
    command, variables = [sys.executable, "-c", TRAINS], {**own, "XDG_CACHE_HOME": str(tmp_path)}
    first, second = (subprocess.check_output(command, env=variables).split() for _ in range(2))
    assert int(first[0]) > 0 and second == [b"0", first[1]]
    folder = tmp_path / "kerasperf/jax"
    cut, *whole = folder.glob("*-cache")
    cut.write_bytes(cut.read_bytes()[:50])
    os.utime(folder / "checked", (0, 0))
    compilation_cache._tidy(folder)
    assert set(folder.glob("*-cache")) == set(whole)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    import jax

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "kerasperf/jax"
    jax.config.update("jax_compilation_cache_dir", before)


def test_the_oldest_programs_make_room(folder, monkeypatch):
    assert compilation_cache.keep_compiled(True) == str(folder)
    for age, name in enumerate(["a-cache", "b-cache", "c-cache"]):
        (folder / name).write_text("four")
        os.utime(folder / name, (0, 100 - age))
    monkeypatch.setattr(compilation_cache, "MOST_BYTES", 9)
    compilation_cache.keep_compiled(True)
    assert sorted(os.listdir(folder)) == ["a-cache", "b-cache", "checked"]


def test_there_is_none_if_unwanted_or_if_others_could_write_to_it(folder):
    import jax

    compilation_cache.keep_compiled(True)
    assert compilation_cache.keep_compiled(False) is jax.config.jax_compilation_cache_dir is None
    folder.chmod(0o777)
    assert compilation_cache.keep_compiled(True) is None


def test_the_users_own_folder_stands(folder):
    import jax

    jax.config.update("jax_compilation_cache_dir", "mine")
    assert compilation_cache.keep_compiled(True) == "mine" and not folder.exists()
