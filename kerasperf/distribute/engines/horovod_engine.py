"""Horovod's raw collectives, on Gloo or MPI, and on NCCL where it was built with that."""

import contextlib
import hmac
import os
import re
import socket
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

import horovod.tensorflow as hvd
import psutil
import tensorflow as tf
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from kerasperf.distribute.cluster.placement import LOOPBACK, Placement, hosts_of
from kerasperf.distribute.cluster.rendezvous import listening, sign, wait_for_port
from kerasperf.distribute.engines.engine import Tensor
from kerasperf.distribute.engines.graph_engine import Call, GraphEngine, shape_of
from kerasperf.runtime.errors import JobError
from kerasperf.runtime.notices import notice

_DEFAULTS = {
    # The watchdog decides when a rank is too late, so Horovod's own limits are put out of reach.
    "HOROVOD_GLOO_TIMEOUT_SECONDS": str(7 * 24 * 3600),
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    # Or calls that happen to be ready together would share a buffer, and round differently.
    "HOROVOD_DISABLE_GROUP_FUSION": "1",
}


class HorovodEngine(GraphEngine):
    """Joins the job through Horovod. Horovod matches collectives by the names of their ops."""

    name = "horovod"
    scatters = True

    def __init__(self, placement: Placement, timeout: float, *, on_gpu: bool) -> None:
        for variable, value in _DEFAULTS.items():
            os.environ.setdefault(variable, value)
        self._timeline = os.environ.get("HOROVOD_TIMELINE")
        on_mpi = placement.has_mpi and hvd.mpi_built()
        self._sums_on_gloo = not on_mpi and not (on_gpu and hvd.nccl_built())
        if not on_mpi:
            os.environ.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
        elif placement.on_one_host:  # Open MPI's TCP transport listens on all interfaces
            os.environ.setdefault("OMPI_MCA_btl", "self,vader")
        if placement.on_one_host:  # an inherited one is open to other hosts, or is not there
            os.environ["HOROVOD_GLOO_IFACE"] = _interface_towards(LOOPBACK)
        needs_rendezvous = not on_mpi and placement.launcher != "horovodrun"
        with _rendezvous(placement, timeout) if needs_rendezvous else contextlib.nullcontext():
            with contextlib.nullcontext() if on_gpu else _threads_that_wait_their_turn():
                hvd.init()
            self.rank, self.size = hvd.rank(), hvd.size()
            self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
            if self.size != placement.size:
                raise JobError(
                    f"{placement}, but Horovod finds {self.size}. It was probably built for "
                    "another MPI: put this launcher's `mpicxx` first on PATH, and run "
                    "`kerasperf install-horovod`."
                )
            super().__init__()
            self.pulse([0])  # after which nobody needs the rendezvous

    @contextlib.contextmanager
    def timeline(self, path: Path) -> Iterator[None]:
        """Has rank 0 record the collectives in `path` meanwhile.

        Horovod must be told before it starts, and then spins a thread on rank 0 for as long as it
        runs. So it is not told by default.
        """
        if self._timeline is None:
            notice("for Horovod's timeline too, start the job with HOROVOD_TIMELINE=DYNAMIC.")
        if self._timeline != "DYNAMIC" or self.rank:  # another value is the user's own file
            yield
            return
        hvd.start_timeline(str(path))
        try:
            yield
        finally:
            hvd.stop_timeline()
        notice(
            f"Horovod's timeline is {path}. Its writer keeps a core busy for the whole run, so "
            "take the rate from a run without it."
        )

    def _sum(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        first = tensors[0]
        if first.dtype == tf.float16 and self._sums_on_gloo:
            return self._sum_by_slices(tensors, call)
        sums = hvd.grouped_allreduce(
            [_at_run_time(first, call), *tensors[1:]],
            op=hvd.Sum,
            name=_op_name(call, f"sum_{first.dtype.name}"),
            ignore_name_scope=True,
        )
        call.needed.append(sums[0])
        return [_like(sums[0], first), *sums[1:]]

    def _sum_by_slices(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """Each worker sums one slice for all, which moves the same bytes as a ring.

        Gloo's own float16 sum drops an addend when the sum equals the other one's bits, read as a
        whole number.
        """
        sizes = [tf.size(tensor, tf.int64) for tensor in tensors]
        sizes.append(self.size - tf.add_n(sizes) % self.size)  # so that no slice is empty
        vectors = [_at_run_time(tensor, call) for tensor in tensors]
        slices = tf.reshape(
            tf.concat([*vectors, tf.zeros(sizes[-1:], tf.float16)], 0), [self.size, -1]
        )
        received = hvd.alltoall(slices, name=_op_name(call, "slices"), ignore_name_scope=True)
        own = tf.cast(tf.reduce_sum(tf.cast(received, tf.float32), 0), tf.float16)
        total = hvd.allgather(own, name=_op_name(call, "slice_sums"), ignore_name_scope=True)
        call.needed.append(total)
        parts = tf.split(total, tf.stack(sizes), num=len(sizes))
        return [_like(part, tensor) for part, tensor in zip(parts, tensors, strict=False)]

    def _scatter(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        """By an all-to-all, so that the rows are added in rank order under every controller."""
        return [tf.reduce_sum(self._swap_rows(tensors, call)[0], 0)]

    def _swap_rows(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        (matrix,) = tensors
        name = _op_name(call, "rows")
        received = hvd.alltoall(matrix[call.zero :], name=name, ignore_name_scope=True)
        call.needed.append(received)
        return [tf.ensure_shape(received, matrix.shape)]

    def _sum_on_host(self, tensor: Tensor, call: Call) -> Tensor:
        return self._sum([tensor], call)[0]

    def _gather(self, tensor: Tensor, call: Call) -> Tensor:
        name = _op_name(call, "gather")
        joined = hvd.allgather(tensor[call.zero :], name=name, ignore_name_scope=True)
        call.needed.append(joined)
        return joined

    def _copy_from_first(self, tensors: list[Tensor], call: Call) -> list[Tensor]:
        copies = []
        for index, tensor in enumerate(tensors):
            name = _op_name(call, f"copy_{index}")
            copy = hvd.broadcast(_at_run_time(tensor, call), 0, name=name, ignore_name_scope=True)
            call.needed.append(copy)
            copies.append(_like(copy, tensor))
        return copies


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads that start in here never push a running thread off its core when they wake.

    Horovod's threads wake every millisecond and spin while they wait for each other. On cores
    that also compute the step, they would spin in the place of the very thread they wait for.
    """
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # for this thread only
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _at_run_time(tensor: Tensor, call: Call) -> Tensor:
    """`tensor` as a vector that shares its memory, and that no optimiser takes for a constant.

    Horovod's ops do not declare themselves stateful. Given constants, TensorFlow would run them
    once, as it optimises the graph, and only on the workers that are tracing.
    """
    return tf.slice(tf.reshape(tensor, [-1]), [call.zero], [-1])


def _like(vector: Tensor, tensor: Tensor) -> Tensor:
    shaped = tf.reshape(vector, shape_of(tensor))
    shaped.set_shape(tensor.shape)
    return shaped


def _op_name(call: Call, part: str) -> str:
    # The checksum keeps apart names that differ only in characters which an op's name cannot hold.
    plain = re.sub(r"[^A-Za-z0-9]", "_", call.name)
    return f"{part}_{plain}_{zlib.crc32(call.name.encode()):08x}"


def gloo_variables(placement: Placement) -> dict[str, str]:
    """What horovodrun would have told this rank."""
    hosts = hosts_of(placement.addresses)
    own = hosts[placement.rank]
    across = [host for host in dict.fromkeys(hosts) if hosts.count(host) > placement.local_rank]
    values = {
        "HOSTNAME": own,
        "RANK": placement.rank,
        "SIZE": placement.size,
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_SIZE": placement.local_size,
        "CROSS_RANK": across.index(own),
        "CROSS_SIZE": len(across),
        "GLOO_RENDEZVOUS_ADDR": placement.addresses[0][0],
        "GLOO_RENDEZVOUS_PORT": placement.addresses[0][1],
    }
    return {f"HOROVOD_{name}": str(value) for name, value in values.items()}


@contextlib.contextmanager
def _rendezvous(placement: Placement, timeout: float) -> Iterator[None]:
    """Runs, on rank 0, the server through which Gloo's ranks find each other."""
    os.environ.update(gloo_variables(placement))
    hosts = hosts_of(placement.addresses)
    other = next((host for host in hosts if host != hosts[placement.rank]), LOOPBACK)
    if "HOROVOD_GLOO_IFACE" not in os.environ:
        os.environ["HOROVOD_GLOO_IFACE"] = _interface_towards(other)
    host, port = placement.addresses[0]
    # Horovod asks for http://ADDR:PORT/scope/key, so a path at the end of ADDR starts each request.
    token = sign(placement.secret, "horovod")
    os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"] = f"{host}:{port}/{token}"
    if placement.rank:
        wait_for_port((host, port), 0, timeout).close()
        yield
        return
    with listening(placement) as (listener, _), _Server(listener, f"/{token}:{port}") as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(RendezvousHTTPServer):
    """Serves on a socket that listens already, and only paths that begin with `prefix`."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, prefix: str) -> None:
        self._listener, self.prefix = listener, prefix
        super().__init__(listener.getsockname(), _Handler, False)

    def server_bind(self) -> None:
        self.server_close()  # its own socket
        self.socket = self._listener

    def server_activate(self) -> None:
        """It is active."""


class _Handler(RendezvousHandler):
    path: str

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        prefix = self.server.prefix
        given, self.path = self.path[: len(prefix)], self.path[len(prefix) :]
        # The inherited HEAD describes the files in the working folder.
        if self.command == "HEAD" or not hmac.compare_digest(given.encode(), prefix.encode()):
            self.send_status_code(403)
            return False
        return True


def _interface_towards(host: str) -> str:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # looks the route up, and sends nothing
            own = probe.getsockname()[0]
    except OSError as error:
        raise JobError(
            f"No route to {host} was found ({error}). Set HOROVOD_GLOO_IFACE to the network "
            "interface that reaches the other hosts."
        ) from error
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, addresses in interfaces if own in [a.address for a in addresses])
