"""What is taken for a URL, and what is refused. No test here reaches any server."""

import subprocess
import sys
import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import kerasperf as kp
from kerasperf.cli.main import main
from kerasperf.runtime.credentials import scrubbed
from kerasperf.runtime.errors import StorageError
from kerasperf.runtime.storage import drivers
from kerasperf.runtime.storage.paths import location
from kerasperf.runtime.storage.url import Url

pytestmark = pytest.mark.backends

SECRET = "hunter2/hunter2"


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("memory://bucket/run/", Url("memory://bucket/run")),
        ("MEMORY://bucket/Run", Url("memory://bucket/Run")),
        ("memory://bucket/me@2x/why?", Url("memory://bucket/me@2x/why?")),
        (" memory://bucket/run", Url("memory://bucket/run")),
        ("file:///data/run", Path("/data/run")),
        ("~/run", Path.home() / "run"),
        ("/data/s3://run", Path("/data/s3:/run")),
        ("run:1/a", Path("run:1/a")),
    ],
)
def test_a_url_is_told_from_a_local_name(given, meant):
    assert location(given) == meant


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        (Path("memory://bucket/run"), "Give it as text: memory://bucket/run"),
        (Path("memory://bucket/run").absolute(), "Give it as text: memory://bucket/run"),
        (Path("OSS://bucket/run"), "Give it as text: OSS://bucket/run"),
        ("memory://me@x.com:hunter2@hunter2@bucket/run", "a URL may have no"),
        ("gs://key:7/hunter2@bucket/run", "a URL may have no"),
        ("nowhere://bucket/run", "fsspec knows no nowhere://"),
        ("memory://", "names no bucket"),
        ("simplecache::memory://bucket/run", "cannot be chained"),
        (f"memory://key:{SECRET}@bucket/run", r"memory://\*\*\*@bucket/run: a URL may have no"),
        (f"memory://key:a {SECRET}@bucket/run", "a URL may have no"),
        (f"memory://bucket/run?v=1&sig={SECRET}", r"bucket/run\?\*\*\*: a URL may have no"),
    ],
)
def test_a_bad_url_is_refused_and_makes_no_folder(given, cure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for callback in (kp.callbacks.Checkpoint, kp.callbacks.Throughput, kp.callbacks.Timeline):
        with pytest.raises(kp.InputError, match=cure) as refusal:
            callback(given)
        assert "hunter2" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        "train --model=resnet20 --results_dir={}",
        "benchmark --model=resnet20 --data_dir={}",
        "train --flagfile={}",
        "train {}",
        "evaluate --results_dir={}",
        "export --results_dir={}",
        "report {}",
        "compare {0} {0}",
    ],
)
def test_no_command_prints_a_password(arguments, capsys):
    assert main(arguments.format(f"memory://key:{SECRET}@bucket/run").split()) == 2
    said = "".join(capsys.readouterr())
    assert "memory://***@bucket/run" in said and "hunter2" not in said


def test_a_missing_driver_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(kp.InputError, match="gs:// needs a driver.*: pip install gcsfs$"):
        location("gs://bucket/run")


def test_secrets_are_taken_from_a_drivers_words(monkeypatch):
    monkeypatch.setenv("SOME_API_TOKEN", "from-the-environment")
    words = "from-the-environment, from-settings, Signature=0123456789ab, x://u:pass@h/a?sig=abc"
    found = scrubbed(words, {"client_kwargs": {"secret": "from-settings"}})
    assert found == "***, ***, Signature=***, x://***@h/a?***"


@pytest.mark.parametrize(
    ("kind", "raised"), [(ConnectionError, StorageError), (PermissionError, kp.InputError)]
)
def test_a_drivers_error_is_in_no_traceback(kind, raised, monkeypatch):
    def fail(system, path):
        raise kind(f"no luck with {SECRET}")

    monkeypatch.setenv("STORE_PASSWORD", SECRET)
    monkeypatch.setenv(drivers.TIMEOUT, "0")
    with pytest.raises(raised, match=r"no luck with \*\*\*") as error:
        drivers.call("memory://bucket/file", fail)
    assert error.value.__context__ is None
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_where_writes_are_not_atomic_a_torn_one_keeps_the_old_file():
    class Tearing(MemoryFileSystem):
        protocol, store = "tearing", {}

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("tearing://"))

        def pipe_file(self, path, value):
            super().pipe_file(path, value[:3])
            if len(value) > 3:
                raise OSError(28, "No space left on device")

    fsspec.register_implementation("tearing", Tearing, clobber=True)
    file = location("tearing://folder/file")
    file.write_bytes(b"old")
    with pytest.raises(OSError, match="No space left"):
        file.write_bytes(b"new and longer")
    assert file.read_bytes() == b"old"


def test_the_command_line_loads_without_fsspec():
    code = "import sys, kerasperf.cli.main; sys.exit('fsspec' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0
