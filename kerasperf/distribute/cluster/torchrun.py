"""Reads PyTorch's variables, which torchrun, Kubeflow and many job scripts set."""

import contextlib
import re
from collections.abc import Mapping

import psutil

from kerasperf.distribute.cluster import slurm
from kerasperf.distribute.cluster.firewall import resolve
from kerasperf.distribute.cluster.placement import Placement, is_loopback
from kerasperf.distribute.cluster.variables import whole_number

MASTER_HOST, MASTER_PORT = "MASTER_ADDR", "MASTER_PORT"
RUN_ID = "TORCHELASTIC_RUN_ID"
LAUNCHERS = ("torchrun", "RANK")
_FIRST_POD = "-master-0"


def placement(variables: Mapping[str, str]) -> Placement | None:
    """This process's place, if it has both a RANK and a WORLD_SIZE."""
    if not (variables.get("RANK") and variables.get("WORLD_SIZE")):
        return None
    if variables["WORLD_SIZE"] == "1" and RUN_ID not in variables:  # some scripts then set RANK=-1
        return None
    rank, size = whole_number(variables, "RANK"), whole_number(variables, "WORLD_SIZE")
    launcher = "torchrun" if RUN_ID in variables else "RANK"
    # Some versions of Kubeflow tell their first pod that it is "localhost".
    is_first_pod = variables.get("HOSTNAME", "").endswith(_FIRST_POD)
    if "LOCAL_WORLD_SIZE" in variables:
        local_size = whole_number(variables, "LOCAL_WORLD_SIZE")
    elif is_loopback(variables.get(MASTER_HOST, "")) and not is_first_pod:
        local_size = size
    else:
        local_rank = whole_number(variables, "LOCAL_RANK", 0)
        return Placement(launcher, rank, size, local_rank, local_rank + 1, knows_local_size=False)
    local_rank = whole_number(variables, "LOCAL_RANK", rank % max(local_size, 1))
    return Placement(launcher, rank, size, local_rank, local_size)


def without_rank(variables: Mapping[str, str]) -> Placement | None:
    """A place with a doubt, if the variables speak of several processes and not of this one."""
    nodes = variables.get("PET_NNODES", "").rpartition(":")[2]
    size, rank = variables.get("WORLD_SIZE", ""), variables.get("RANK", "")
    if size.isdecimal() and int(size) > 1:
        doubt = f"WORLD_SIZE is {size}, and RANK is not set. Set RANK too, or unset WORLD_SIZE."
    elif nodes.isdecimal() and int(nodes) > 1:
        size = nodes
        doubt = (
            f"PET_NNODES asks for {nodes} hosts, which is meant for torchrun. Start the program "
            "as `torchrun train.py`, or unset PET_NNODES."
        )
    elif rank and not size and MASTER_HOST in variables:
        size = "2"
        doubt = f"RANK and {MASTER_HOST} are set, and WORLD_SIZE is not. Set it, or unset RANK."
    else:
        return None
    return Placement("RANK", 0, int(size), 0, 1, doubt=doubt)


def hosts(variables: Mapping[str, str]) -> list[str]:
    """The job's hosts, if what has started its launchers tells rank 0 their names."""
    count = whole_number(variables, "GROUP_WORLD_SIZE", whole_number(variables, "WORLD_SIZE"))
    master, own = variables.get(MASTER_HOST, ""), variables.get("HOSTNAME", "")
    is_first_pod = "KUBERNETES_SERVICE_HOST" in variables and own.endswith(_FIRST_POD)
    if is_first_pod and master in (own, "localhost"):  # a PyTorchJob has a service for each pod
        return [f"{own.removesuffix(_FIRST_POD)}-worker-{n}" for n in range(count - 1)]
    is_in_step = count <= slurm.step_size(variables) <= max(count, most_hosts(variables))
    if is_in_step and "SLURM_STEP_NODELIST" in variables:
        nodes = slurm.expand_hosts(variables["SLURM_STEP_NODELIST"])
        if resolve([master]) & resolve(nodes):  # or the ranks meet on another network
            return nodes
    return []


def most_hosts(variables: Mapping[str, str]) -> int:
    """The MAX of an elastic torchrun's `--nnodes=MIN:MAX`, or 0. It does not tell its workers."""
    lines = []
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            lines.append(" ".join(parent.cmdline()))
    lines.append(f"--nnodes={variables.get('PET_NNODES', '')}")
    found = re.search(r"--nnodes[= ](?:\d+:(\d+))?", "\n".join(lines))
    return int(found[1] or 0) if found else 0


def holds_master_port(variables: Mapping[str, str]) -> bool:
    """Whether torchrun's own store listens there."""
    return variables.get("TORCHELASTIC_USE_AGENT_STORE", str(RUN_ID in variables)) == "True"
