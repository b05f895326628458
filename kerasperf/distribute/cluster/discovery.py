"""Reads this process's place in a job from what its launcher left in the environment."""

import dataclasses
import json
import os
from collections.abc import Mapping

from kerasperf.distribute.cluster import slurm, torchrun
from kerasperf.distribute.cluster.placement import LOOPBACK, Address, Placement, among
from kerasperf.distribute.cluster.variables import (
    JOINED,
    PARTS,
    PORTS,
    RANK,
    SEPARATE,
    whole_number,
)
from kerasperf.runtime.errors import InputError

# The variables for rank, size, local rank and local size.
_HOROVODRUN = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MVAPICH = tuple(f"MV2_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def discover(variables: Mapping[str, str] = os.environ) -> Placement | None:
    """This process's place in its job, or None if it is not one of several ranks.

    Launchers nest, as mpirun does in a Slurm allocation. The innermost one counts, unless that
    would make several jobs of what the outer one started as one.
    """
    if variables.get(JOINED, str(os.getpid())) != str(os.getpid()):
        return None
    if RANK in variables and PORTS in variables:
        found: Placement | None = _from_our_launcher(variables)
    else:
        found = _from_another_launcher(variables)
    if found and not 0 <= found.rank < found.size:
        raise InputError(f"{found}, but ranks run from 0 to {found.size - 1}.")
    return found if found and found.size > 1 else None


def outer_placement(variables: Mapping[str, str] = os.environ) -> Placement | None:
    """The place of a `kerasperf launch` that is one of several, whose workers make one job."""
    return None if JOINED in variables or is_separate(variables) else discover(variables)


def is_separate(variables: Mapping[str, str]) -> bool:
    return variables.get(SEPARATE, "").lower() not in ("", "0", "false")


def _from_our_launcher(variables: Mapping[str, str]) -> Placement:
    addresses = [(LOOPBACK, int(port)) for port in variables[PORTS].split(",")]
    own = among("kerasperf", whole_number(variables, RANK), addresses)
    outer = _from_another_launcher(variables) if whole_number(variables, PARTS, 1) > 1 else None
    if outer is None:
        return own
    return Placement(
        own.launcher,
        outer.rank * own.size + own.rank,
        outer.size * own.size,
        outer.local_rank * own.size + own.rank,
        outer.local_size * own.size,
        knows_local_size=outer.knows_local_size,
        outer=outer,
    )


def _from_another_launcher(variables: Mapping[str, str]) -> Placement | None:
    found = _from_horovodrun_or_mpi(variables)
    cluster = _from_tf_config(variables.get("TF_CONFIG", ""))
    if found and cluster and (found.rank, found.size) == (cluster.rank, cluster.size):
        found = dataclasses.replace(found, addresses=cluster.addresses)
    found = found or cluster or _from_slurm(variables)
    torch = torchrun.placement(variables)
    if found is None or found.size == 1:
        return torch or found or torchrun.without_rank(variables)
    if torch is None or (torch.launcher == "RANK" and torch.size == found.size):
        return found  # a job script has only copied its launcher's variables
    if torch.launcher == "torchrun":
        launchers = whole_number(
            variables, "GROUP_WORLD_SIZE", torch.size // max(torch.local_size, 1)
        )
        if launchers >= found.size or is_separate(variables):
            return torch
        if torchrun.most_hosts(variables) >= found.size:
            return torch  # it is elastic, and the other tasks have been lost or are yet to come
        doubt = (
            f"{found.launcher} started {found.size} tasks, and this one's torchrun joins "
            f"{launchers} of them. Give torchrun --nnodes={found.size} and one --rdzv-endpoint, or "
            f"set {SEPARATE}=1 if they are meant to be separate jobs."
        )
    elif found.launcher == "srun" and torch.size > found.size and "LOCAL_RANK" in variables:
        return torch  # each task has started several ranks
    else:
        doubt = (
            f"{found}, but RANK and WORLD_SIZE say {torch.rank} of {torch.size}. Unset the "
            "variables that do not apply."
        )
    return dataclasses.replace(found, doubt=doubt)


def _from_horovodrun_or_mpi(variables: Mapping[str, str]) -> Placement | None:
    for names in (_HOROVODRUN, _OPEN_MPI, _MVAPICH, _MPICH):
        if names[1] not in variables:
            continue
        if names is _MPICH and names[2] not in variables and slurm.step_size(variables) > 1:
            continue  # srun sets PMI's variables too
        rank, size, local_rank, local_size = names
        return Placement(
            "horovodrun" if names is _HOROVODRUN else "mpirun",
            whole_number(variables, rank),
            whole_number(variables, size),
            whole_number(variables, local_rank, 0),
            whole_number(variables, local_size, 1),
            has_mpi=names is not _HOROVODRUN,
        )
    return None


def _from_slurm(variables: Mapping[str, str]) -> Placement | None:
    size = slurm.step_size(variables)
    if size < 2:
        return None
    has_mpi = "PMIX_RANK" in variables or variables.get("HOROVOD_CONTROLLER", "").lower() == "mpi"
    layout = slurm.step_layout(variables)
    if layout is None:
        rank, local_rank = (whole_number(variables, f"SLURM_{n}", 0) for n in ("PROCID", "LOCALID"))
        place = rank, size, local_rank, local_rank + 1
        return Placement("srun", *place, has_mpi=has_mpi, knows_local_size=False)
    return dataclasses.replace(among("srun", *layout), has_mpi=has_mpi)


def _from_tf_config(text: str) -> Placement | None:
    try:
        config = json.loads(text.strip() or "{}")
        cluster = config.get("cluster")
        if not cluster:
            return None
        kind, index = config["task"]["type"], int(config["task"]["index"])
        if "ps" in cluster or kind not in ("chief", "master", "worker"):
            raise ValueError("only chief and worker tasks train; there are no parameter servers")
        tasks = [
            (role, number, address)
            for role in ("chief", "master", "worker")
            for number, address in enumerate(cluster.get(role, ()))
        ]
        ranks = [rank for rank, task in enumerate(tasks) if task[:2] == (kind, index)]
        if not ranks:
            raise ValueError(f"the cluster has no {kind} {index}")
        addresses = [_address(address) for *_, address in tasks]
        if len(set(addresses)) < len(addresses):
            raise ValueError("two tasks have the same address")
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"TF_CONFIG is not usable: {cause}. It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from error
    return among("TF_CONFIG", ranks[0], addresses)


def _address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{text!r} is not HOST:PORT")
    return host.strip("[]"), int(port)
