import os
import re
import types

import object_store
import pytest


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not object_store.WEED and os.environ.get("KERASPERF_REQUIRE_S3") != "1":
        pytest.skip(object_store.MISSING)
    with object_store.Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def link(server):
    with object_store.Link(server) as running:
        yield running


@pytest.fixture
def store(link, request, tmp_path, monkeypatch):
    """An empty folder at `url`. The test runs in an empty local one, and must leave it so."""
    url = f"s3://{object_store.BUCKET}/" + re.sub(r"\W", "-", request.node.name)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("KERASPERF_STORAGE_TIMEOUT", "60")
    link.is_cut, link.stall_at = False, None
    link.has_stalled.clear()
    with object_store.pointed_at(link.port) as client:

        def put(folder, name):
            client.put(f"{folder}/", f"{url}/{name}", recursive=True)
            return f"{url}/{name}"

        def names(folder=""):
            found = client.find(f"{url}/{folder}")
            below = (f"s3://{name}".partition(f"{url}/{folder}".rstrip("/"))[2] for name in found)
            return [name.lstrip("/") for name in below if name]

        yield types.SimpleNamespace(url=url, client=client, put=put, names=names)
    link.is_cut = False
    assert not os.listdir(tmp_path / "cwd")
