"""The examples under a real Slurm and a real Kubernetes control plane, from `make test-all`.

All servers are the test's own, in network namespaces that reach only each other.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from elastic_runs import EXAMPLES, Run, variables_for
from network import hosts_on_a_switch

pytestmark = [pytest.mark.job, pytest.mark.slow]

KUBERNETES = Path(__file__).parents[3] / ".kubernetes"
SLURM = """
ClusterName=test
SlurmctldHost=head({head})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,bf_interval=2,batch_sched_delay=0
NodeName=10.77.0.[2-3] CPUs=2 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


def client(host, variables):
    def ask(*words):
        command, own = host.command(*words), {**os.environ, **variables}
        return subprocess.run(command, env=own, capture_output=True, text=True)

    return ask


def named(host, name, *words):
    return host.command("unshare", "--uts", "sh", "-c", f'hostname {name}; exec "$@"', "sh", *words)


def end_all_on(host):
    for pid in subprocess.check_output(["ip", "netns", "pids", host.namespace]).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@pytest.mark.skipif(not shutil.which("slurmd"), reason="install Debian's slurm-wlm")
def test_slurm_requeues_on_the_nodes_that_it_has(tmp_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # short, since it holds sockets
    variables = {**variables_for("jax"), "SLURM_CONF": f"{folder}/slurm.conf"}
    variables |= {"KERASPERF_VIRTUAL_WORKERS": "2", "WORKERS_A_NODE": "1"}
    with (
        hosts_on_a_switch(3) as (head, *nodes),
        Run(tmp_path) as run,
        contextlib.ExitStack() as stack,
    ):
        for node in nodes:  # Slurm's step daemons detach themselves
            stack.callback(end_all_on, node)
        (folder / "slurm.conf").write_text(SLURM.format(head=head.address, folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(64))
        munge = [f"--{n}-file={folder}/{n}" for n in ("key", "pid", "seed", "log")]
        run.start(head.command("munged", "-F", "-f", f"--socket={folder}/munge", *munge), variables)
        run.wait_until((folder / "munge").exists)
        run.start(named(head, "head", "slurmctld", "-D"), variables)
        slurm = client(head, variables)

        def boot(node):
            run.start(named(node, "node", "slurmd", "-D", "-N", node.address), variables)

        def states():
            return slurm("sinfo", "--Node", "--noheader", "--format=%t").stdout.split()

        def submit(*program):
            size = ["--nodes=1-2", "--gpus-per-node=1"]
            options = ["--parsable", *size, f"--output={run.log}", f"--chdir={tmp_path}"]
            done = slurm("sbatch", *options, EXAMPLES / "slurm.sbatch", *program)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip()

        def has(job, *facts):
            return lambda: set(facts) <= set(slurm("scontrol", "show", "job", job).stdout.split())

        for node in nodes:
            boot(node)
        run.wait_until(lambda: states() == ["idle", "idle"], 60)
        job = submit(*run.program)
        run.wait_for_steps(2)
        end_all_on(nodes[1])
        slurm("scontrol", "update", f"NodeName={nodes[1].address}", "State=DOWN", "Reason=gone")
        run.wait_for_steps(1, steps=3)
        boot(nodes[1])
        run.wait_until(lambda: states()[1] == "idle", 60)
        slurm("scancel", "--signal=TERM", job)  # what `--signal` sends when the time is up
        run.wait_for_steps(2, steps=2)
        run.hurry()
        run.wait_until(has(job, "JobState=COMPLETED", "Restarts=2"))

        run.wait_until(has(submit("sh", "-c", "exit 2"), "JobState=FAILED", "Restarts=0"), 60)
        job = submit("sh", "-c", "touch began; exec sleep 600")
        run.wait_until((tmp_path / "began").exists, 60)
        slurm("scancel", job)
        run.wait_until(has(job, "JobState=CANCELLED", "Restarts=0"), 60)
    run.check("jax", [2, 1, 2])


@pytest.mark.skipif(not KUBERNETES.exists(), reason="run `make .kubernetes`")
def test_kubernetes_makes_the_pods_replaces_a_preempted_one_and_ends_with_the_first(tmp_path):
    """There is no kubelet, so the test sets each pod's status."""
    variables = {"KUBECONFIG": f"{tmp_path}/config", "HOME": str(tmp_path)}
    variables["PATH"] = f"{KUBERNETES}/bin:{os.environ['PATH']}"
    with hosts_on_a_switch(1) as (host,), Run(tmp_path) as run:
        key, ask = tmp_path / "key", client(host, variables)
        example = EXAMPLES / "kubernetes.yaml"

        def kubectl(*words):
            done = ask("kubectl", *words)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def waiting_pods():
            pods = json.loads(kubectl("get", "pods", "--output=json"))["items"]
            waiting = [pod for pod in pods if pod["status"]["phase"] == "Pending"]
            return {pod["spec"]["hostname"]: pod for pod in waiting}

        def set_status(pod, **status):
            change = ["--subresource=status", "--patch", json.dumps({"status": status})]
            kubectl("patch", "pod", pod["metadata"]["name"], *change)

        def job_status():
            return json.loads(kubectl("get", "job", "train", "--output=json"))["status"]

        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (tmp_path / "tokens").write_text("token,test,test,system:masters\n")
        server = ["--server=https://127.0.0.1:6443", "--insecure-skip-tls-verify"]
        kubectl("config", "set-cluster", "test", *server)
        kubectl("config", "set-credentials", "test", "--token=token")
        kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
        kubectl("config", "use-context", "test")
        run.start(host.command("etcd", f"--data-dir={tmp_path}/etcd"), variables)
        flags = f"""--etcd-servers=http://127.0.0.1:2379 --cert-dir={tmp_path}
            --advertise-address={host.address} --token-auth-file={tmp_path}/tokens
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --service-account-issuer=test --service-cluster-ip-range=10.78.0.0/24"""
        run.start(host.command("kube-apiserver", *flags.split()), variables)
        run.wait_until(lambda: ask("kubectl", "get", "namespace", "default").returncode == 0, 120)
        flags = f"""--kubeconfig={tmp_path}/config --controllers=job,serviceaccount
            --leader-elect=false --secure-port=0"""
        run.start(host.command("kube-controller-manager", *flags.split()), variables)

        kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", example)
        run.wait_until(lambda: len(waiting_pods()) == 4, 120)
        pods, service = waiting_pods(), json.loads(kubectl("get", "service/train", "-o", "json"))
        first = pods["train-0"]
        given = {one["name"]: one.get("value") for one in first["spec"]["containers"][0]["env"]}
        assert given["FIRST_POD"] == f"train-0.{first['spec']['subdomain']}"
        assert "JOB_COMPLETION_INDEX" in given and first["spec"]["subdomain"] == "train"
        assert service["spec"]["selector"].items() <= first["metadata"]["labels"].items()

        preempted = [{"type": "DisruptionTarget", "status": "True"}]
        set_status(pods["train-2"], phase="Failed", conditions=preempted)
        run.wait_until(lambda: len(waiting_pods()) == 4, 120)
        assert not job_status().get("failed")
        set_status(first, phase="Succeeded")
        run.wait_until(lambda: "SuccessCriteriaMet" in str(job_status()), 120)
