"""Two hosts on one machine: network namespaces joined by a veth pair. Needs root and iproute2."""

import contextlib
import dataclasses
import os
import shutil
import subprocess

import pytest


@dataclasses.dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words):
        """The command that runs `words` on this host."""
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def bytes_sent(self):
        counter = self.command("cat", "/sys/class/net/link0/statistics/tx_bytes")
        return int(subprocess.check_output(counter))


def _run(line):
    subprocess.run(line.split(), check=True)


@contextlib.contextmanager
def two_hosts(rate=None):
    """Yields two `Host`s that reach only each other, at a `rate` such as "4gbit" each way."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("making network namespaces needs root and iproute2")
    hosts = [Host(f"kerasperf-{os.getpid()}-{n}", f"10.77.0.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            if subprocess.run(["ip", "netns", "add", host.namespace]).returncode:
                pytest.skip("this system does not allow network namespaces")
            stack.callback(_run, f"ip netns delete {host.namespace}")
        first, second = (host.namespace for host in hosts)
        _run(f"ip -n {first} link add link0 type veth peer name link0 netns {second}")
        for host in hosts:
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev link0")
            _run(f"ip -n {host.namespace} link set lo up")
            _run(f"ip -n {host.namespace} link set link0 up")
            if rate:
                limit = f"tbf rate {rate} burst 1mb latency 50ms"
                _run(f"tc -n {host.namespace} qdisc add dev link0 root {limit}")
        yield hosts
