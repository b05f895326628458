"""Real elastic agents on two hosts, started by the command in the Kubernetes example.

The hosts are network namespaces. This test stands in for the kubelet and the cluster's DNS.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import yaml
from elastic_runs import EXAMPLES, Run, variables_for
from network import UNPRIVILEGED, hosts_on_a_switch

from kerasperf.distribute.cluster import torchrun

pytestmark = pytest.mark.job

# `make test-jax` installs PyTorch.
TORCHRUN = shutil.which("torchrun") or shutil.which(
    Path(__file__).parents[3] / ".venv-jax/bin/torchrun"
)


def start_pod(run, hosts, index, engine):
    *_, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {entry["name"]: entry.get("value", "secret") for entry in container["env"]}
    own = {"PODS": "1:2", "WORKERS_A_POD": "1", "KERASPERF_VIRTUAL_WORKERS": "2"}
    own |= {"FIRST_POD": hosts[0].address, "POD_IP": hosts[index].address}
    own |= {"RENDEZVOUS": "last_call_timeout=5,keep_alive_interval=2", "KERASPERF_TIMEOUT": "40"}
    assert own.keys() <= variables.keys()
    variables |= {**own, **variables_for(engine), "JOB_COMPLETION_INDEX": str(index)}
    variables["PATH"] = f"{Path(TORCHRUN).parent}:{os.environ['PATH']}"
    program = [*run.program, jobs.name_of(engine)]
    return run.start(
        hosts[index].command(*UNPRIVILEGED, *container["command"], *program), variables
    )


def set_link(host, state):
    subprocess.run(["ip", "-n", host.namespace, "link", "set", "link0", state], check=True)


def case(engine, lost, is_silent, *marks):
    name = f"{engine}-{'silent' if is_silent else 'killed'}-{lost}"
    return pytest.param(engine, lost, is_silent, marks=[jobs.needs(engine), *marks], id=name)


@pytest.mark.skipif(not TORCHRUN, reason="PyTorch is not installed")
@pytest.mark.parametrize(
    ("engine", "lost", "is_silent"),
    [
        case("tensorflow", "rank0", False),
        case("jax", "rank1", True, pytest.mark.slow),
        case("gloo", "rank1", False, pytest.mark.slow),
    ],
)
def test_a_host_goes_and_comes_back_and_the_bits_are_the_same(tmp_path, engine, lost, is_silent):
    with hosts_on_a_switch(2) as hosts, Run(tmp_path) as run:
        hosts = hosts[::-1] if lost == "rank0" else hosts  # torchrun ranks them by their addresses
        first, second = (start_pod(run, hosts, index, engine) for index in (0, 1))
        run.wait_for_steps(2)
        if is_silent:  # as when its power fails: nothing tells the other host
            set_link(hosts[1], "down")
        jobs.kill(second)
        run.wait_for_steps(1, steps=3)
        set_link(hosts[1], "up")
        second = start_pod(run, hosts, 1, engine)
        run.wait_for_steps(2, steps=2)
        run.hurry()
        assert [first.wait(300), second.wait(300)] == [0, 0], run.log.read_text()
    run.check(engine, [2, 1, 2])


@pytest.mark.parametrize(
    ("flags", "variable", "is_one_job"),
    [
        (["--nnodes=1:3"], "", True),
        (["--nnodes", "2:4"], "", True),
        ([], "1:3", True),
        (["--nnodes=2"], "1:3", False),
        (["--nnodes=1:2"], "", False),
    ],
)
def test_under_srun_only_an_elastic_agent_may_lack_tasks(flags, variable, is_one_job):
    variables = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "0", "PET_NNODES": variable}
    variables |= {"RANK": "0", "WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2", torchrun.RUN_ID: "a"}
    worker = "from kerasperf.distribute.cluster.discovery import *; print(discover().doubt)"
    agent = ["sh", "-c", f'"{sys.executable}" -c "{worker}"; exit', "torchrun", *flags]
    said = jobs.finish(jobs.start(agent, variables)).stdout
    assert ("None" if is_one_job else "Give torchrun --nnodes=3") in said
