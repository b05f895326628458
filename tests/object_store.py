"""A real S3 server, SeaweedFS, on loopback, and a link to it that can be cut.

Clients get its endpoint and keys in their environment, so none looks for a host or keys elsewhere.
"""

import contextlib
import json
import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

HOST = "127.0.0.1"
KEY, SECRET = "KEYOFTHETESTS", "secret/of+the-tests"
BUCKET = "bucket"
WEED = shutil.which("weed", path=Path(__file__).parents[1] / ".seaweedfs/bin") or shutil.which(
    "weed"
)
MISSING = "SeaweedFS is not installed: run `make .seaweedfs/bin/weed`"
_SERVICES = ("master", "volume", "filer", "s3")


def variables_for(port, secret=SECRET):
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # so that it is kerasperf which tries again
        "no_proxy": HOST,
    }


@contextlib.contextmanager
def pointed_at(port, secret=SECRET):
    """Makes s3:// mean that port, for this process and its children."""
    import fsspec
    import s3fs

    own = {"endpoint_url": f"http://{HOST}:{port}", "key": KEY, "secret": secret}
    if fsspec.config.conf.get("s3", {}).get("key") != KEY:
        fsspec.config.conf["s3"] = own  # for good: a pipeline that reads ahead may outlast a test
    with (
        mock.patch.dict(os.environ, variables_for(port, secret)),
        mock.patch.dict(fsspec.config.conf, s3=own),
    ):
        yield s3fs.S3FileSystem(**own, use_listings_cache=False)


class Server:
    """Keeps its data in `folder`, also from one `start` to the next."""

    def __init__(self, folder):
        assert WEED, MISSING
        self._folder = Path(folder)
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(8)]
            ports = [one.getsockname()[1] for one in held]
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, ports, strict=True))
        self.port = self._ports["s3.port"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def start(self):
        user = {"name": "tests", "actions": ["Admin", "Read", "Write", "List"]}
        user["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options = {
            **self._ports,
            **{"dir": ".", "ip": HOST, "ip.bind": HOST, "s3.ip.bind": HOST, "s3": "true"},
            **{"s3.config": "users.json", "s3.port.iceberg": 0, "master.telemetry": "false"},
            **{"master.peers": "none", "master.volumeSizeLimitMB": 1024, "volume.max": 16},
            **{"volume.minFreeSpace": 0, "filer.localSocket": "filer.sock"},
            "s3.localSocket": "s3.sock",
        }
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [WEED, "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self._folder,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():  # its services talk through sockets that it names so
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()

    def _wait_until_ready(self):
        deadline = time.monotonic() + 120
        with pointed_at(self.port) as client:
            while self._process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    socket.create_connection((HOST, self.port)).close()
                    client.makedirs(BUCKET, exist_ok=True)
                    for _ in range(2):  # after the first, it adds volumes for some 15 s
                        client.pipe_file(f"{BUCKET}/ready", b"ready")
                    return
                time.sleep(0.2)
        raise RuntimeError((self._folder / "log").read_text()[-3000:])


class Link(socketserver.ThreadingTCPServer):
    """Passes connections on to the server.

    Attributes:
        is_cut: While it is set, every connection is dropped.
        stall_at: A request whose head has these bytes gets only as far as `STALL_BYTES`.
        has_stalled: Is set when that has happened.
    """

    STALL_BYTES = 2**16
    daemon_threads, request_queue_size = True, 64

    def __init__(self, server):
        super().__init__((HOST, 0), None)
        self._target, self.port = (HOST, server.port), self.server_address[1]
        self.is_cut, self.stall_at, self.has_stalled = False, None, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *error):
        self.is_cut = True
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        with contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            allowed = None
            while not self.is_cut:
                for end in select.select([client, server], [], [], 0.1)[0]:
                    if not (data := end.recv(2**16)) or self.is_cut:
                        return
                    if end is client and self.stall_at and self.stall_at in data:
                        allowed = self.STALL_BYTES
                    if end is client and allowed is not None:
                        data, allowed = data[:allowed], max(0, allowed - len(data))
                        if not allowed:
                            self.has_stalled.set()
                    (server if end is client else client).sendall(data)

    def cut_for(self, seconds):
        self.is_cut = True
        threading.Timer(seconds, setattr, [self, "is_cut", False]).start()
