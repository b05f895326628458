"""Starts JAX as one process of several. The `jax` engine uses private API only here."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator

import jax

from kerasperf.backend.jax.setup import has_started
from kerasperf.distribute.cluster import firewall
from kerasperf.distribute.cluster.placement import Placement
from kerasperf.distribute.cluster.rendezvous import bypass_proxy, spell, wait_for_port
from kerasperf.distribute.cluster.variables import variable_set
from kerasperf.runtime.errors import JobError

# The watchdog decides when a rank is too late, so JAX's own limits are put out of reach.
_NO_LIMIT_SECONDS = 20 * 24 * 3600


def require_unstarted() -> None:
    if jax.distributed.is_initialized():
        raise JobError(
            "kp.init() joins JAX's processes itself. Remove the program's own call of "
            "jax.distributed.initialize or keras.distribution.initialize."
        )
    if has_started():
        raise JobError(
            "JAX can join a job only before it runs anything. Call kp.init() before making any "
            "array, model or seed generator, and before asking JAX for its devices."
        )


def start(placement: Placement, own_address: str, timeout: float) -> None:
    """Starts JAX with the other ranks. Its coordinator is at the placement's first address."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    host, port = address = placement.addresses[0]
    bypass_proxy([host])
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if placement.rank:  # gRPC would pause for seconds after it was refused
        wait_for_port(address, 0, timeout).close()
    listening = host if placement.on_one_host else firewall.everywhere(port).host
    if placement.rank == 0 and not placement.on_one_host:
        firewall.Gate(firewall.everywhere(port), placement.admitted or ())
    jax.distributed.initialize(
        spell(address),
        placement.size,
        placement.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=spell((listening, port)),
        initialization_timeout=_NO_LIMIT_SECONDS,
        heartbeat_timeout_seconds=_NO_LIMIT_SECONDS,
        shutdown_timeout_seconds=_NO_LIMIT_SECONDS,
    )
    # Left to itself, Gloo listens where the host's name resolves. That is often an address which
    # the others cannot reach, or which strangers can.
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=own_address)
    client = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
    # XLA reads its flags once, as it starts. The user's own come later, and so win.
    flag = f"--xla_cpu_collective_timeout_seconds={_NO_LIMIT_SECONDS}"
    # It would wait for the others to compile the same, which their shapes or caches may spare them.
    flag += " --xla_gpu_shard_autotuning=false"
    with variable_set("XLA_FLAGS", f"{flag} {os.environ.get('XLA_FLAGS', '')}"):
        jax.devices()


def leave_coordinator() -> None:
    """Is collective. Afterwards the devices keep the connections they have, and can make no more.

    Until then, JAX aborts every rank when rank 0 ends, and holds back one that exits early.
    """
    jax.distributed.shutdown()


def own_part(array: jax.Array) -> jax.Array:
    """This worker's shard, without a copy, and like any array that was made in this process.

    JAX takes a shard as committed to its device, and so would compile each step that it reaches
    a second time.
    """
    from jax._src.array import ArrayImpl

    shard = array.addressable_data(0)
    return ArrayImpl(shard.aval, shard.sharding, [shard], committed=False, _skip_checks=True)


@contextlib.contextmanager
def greeting_hidden() -> Iterator[None]:
    """Gloo writes a line to standard output as it connects."""
    sys.stdout.flush()
    real = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(real, 1)
        os.close(real)
