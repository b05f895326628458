"""Jobs in which a rank misbehaves. They mostly wait, so they all run side by side."""

import dataclasses
import json
import re
import socket
import sys
import threading
import time
from pathlib import Path

import jobs
import pytest

pytestmark = pytest.mark.job

SCRIPTS = Path(__file__).parents[1] / "scripts"
FAULTS = SCRIPTS / "faults.py"
SLOW_CYCLES = {"HOROVOD_CYCLE_TIME": "50"}  # or the many idle ranks would keep the cores busy
BARE = ["killed", "killed_unseen", "raises", "leaves", "stuck", "frozen", "pauses"]
# With TF_CONFIG nothing but the ranks themselves can end the job, so it gets every case.
CASES = {
    "TF_CONFIG tensorflow": [*BARE, "absent", "other_precision"],
    "TF_CONFIG gloo": [*BARE, "other_engine"],
    "TF_CONFIG jax": [
        *BARE,
        *("absent", "other_precision", "other_device", "late", "first_killed", "leaves_on_host"),
        *("other_call", "other_poll", "unread", "raises_as_on_gpus", "leaves_as_on_gpus"),
    ],
    "srun jax": ["none"],
    "srun tensorflow": ["none"],
    "srun gloo": ["none"],
    "mpirun mpi": ["killed", "leaves", "stuck", "frozen", "pauses"],
    "mpirun jax-mpi": ["leaves"],
    "kerasperf jax": ["bad_input"],
    "horovodrun gloo": ["raises"],
    "kerasperf tensorflow": ["killed"],
    "kerasperf gloo": ["bad_input", "frozen"],
}
# Horovod's two kinds share a watchdog, so each of these faults runs on the other kind anyway.
SLOW = {"TF_CONFIG gloo": ["leaves", "stuck"], "mpirun mpi": ["frozen", "pauses"]}
SLOW["kerasperf gloo"] = ["bad_input"]  # as on JAX, under the same launcher


@dataclasses.dataclass
class Outcome:
    codes: list[int]  # the launcher's, or else each rank's
    output: str
    seconds: float | None  # from the fault to the end


def ways(*cases):
    return [
        pytest.param(
            f"{way} {case}",
            marks=[jobs.needs(way.split()[1]), *[pytest.mark.slow] * (case in SLOW.get(way, ()))],
        )
        for way, own in CASES.items()
        for case in cases
        if case in own
    ]


def variables_of_ranks(launcher, ports):
    if launcher == "srun":
        step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NODEID": "0"}
        step |= {"SLURM_STEP_NODELIST": "localhost", "KERASPERF_PORT": str(ports[0])}
        return [{**step, "SLURM_LOCALID": str(rank)} for rank in range(2)]
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    tasks = [{"type": "worker", "index": rank} for rank in range(2)]
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]


def hold_port_pair(held):
    """Two free ports in a row, which stay reserved while `held` keeps their sockets."""
    while True:
        first, second = socket.socket(), socket.socket()
        held += [first, second]
        for holder in (first, second):
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        first.bind(("127.0.0.1", 0))
        port = first.getsockname()[1]
        try:
            second.bind(("127.0.0.1", port + 1))
        except OSError:
            continue
        return port, port + 1


def command_for(launcher, engine, case, folder):
    if launcher == "horovodrun":
        horovodrun = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2"]
        return [*horovodrun, "-H", "localhost:2", sys.executable, FAULTS, case, folder]
    return jobs.job_command(FAULTS, 2, engine, [case, folder])


def since_fault(folder, end):
    return end - (folder / "fault").stat().st_mtime if (folder / "fault").exists() else None


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    chosen = [item.callspec.params["job"] for item in request.session.items if is_ours(item)]
    found, plans, held, waiters, processes = {}, {}, [], [], []

    def wait(process, name, folder):
        output = process.communicate()[1]
        found[name] = Outcome([process.returncode], output, since_fault(folder, time.time()))

    folders = {name: tmp_path_factory.mktemp("job") for name in chosen}
    try:
        # The slowest first. Each gets to its fault before the next starts, to spare the cores.
        for name in sorted(folders, key=lambda name: not name.endswith(("pauses", "frozen"))):
            (launcher, engine, case), folder = name.split(), folders[name]
            if jobs.missing(engine):
                continue
            if launcher in ("TF_CONFIG", "srun"):
                ranks = variables_of_ranks(launcher, hold_port_pair(held))
                is_default = name.startswith(("srun gloo", "srun jax", "TF_CONFIG tensorflow"))
                entry = [case, str(folder), "auto" if is_default else jobs.name_of(engine), ranks]
                plans.setdefault(jobs.backend_of(engine), []).append(entry)
                continue
            process = jobs.start(command_for(launcher, engine, case, folder), SLOW_CYCLES)
            processes.append(process)
            waiters.append(threading.Thread(target=wait, args=[process, name, folder], daemon=True))
            waiters[-1].start()
            deadline = time.monotonic() + 120
            while process.poll() is None and not (folder / "fault").exists():
                assert time.monotonic() < deadline, f"{name} did not start"
                time.sleep(0.1)
        for backend, plan in plans.items():
            forks = [sys.executable, SCRIPTS / "forked_jobs.py", json.dumps(plan)]
            process = jobs.start(forks, SLOW_CYCLES | jobs.variables_of(backend))
            forked = jobs.finish(process, timeout=300)
            assert forked.returncode == 0, forked.stderr
        deadline = time.monotonic() + 90
        for waiter in waiters:
            waiter.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            jobs.kill(process)
        for holder in held:
            holder.close()
    for name, folder in folders.items():
        if codes := sorted(folder.glob("*.code")):
            output = "".join(log.read_text() for log in sorted(folder.glob("*.log")))
            seconds = since_fault(folder, max(code.stat().st_mtime for code in codes))
            found[name] = Outcome([int(code.read_text()) for code in codes], output, seconds)
    return found


def is_ours(item):
    return item.path == Path(__file__) and "job" in item.fixturenames


@pytest.fixture
def outcome(outcomes, job):
    print(outcomes[job].output)
    return outcomes[job]


@pytest.mark.parametrize("job", ways("killed", "killed_unseen", "raises", "leaves", "bad_input"))
def test_a_dead_rank_ends_the_job_within_30_seconds(outcome):
    assert outcome.codes[0] != 0
    assert outcome.seconds < 30


@pytest.mark.parametrize("job", ways("killed", "killed_unseen"))
def test_a_killed_rank_is_named(outcome, job):
    words = {"kerasperf": "rank 1 was killed by SIGKILL", "mpirun": "rank 1 with PID"}
    assert words.get(job.split()[0], "rank 1 died") in outcome.output
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize("job", ways("raises", "raises_as_on_gpus"))
def test_only_the_failing_rank_shows_a_traceback(outcome):
    assert outcome.output.count("ValueError: a fault of rank one") == 1
    assert "tensorflow.python.framework.errors" not in outcome.output
    assert "rank 1 failed" in outcome.output
    assert set(outcome.codes) == {1}


@pytest.mark.parametrize("job", ways("leaves", "leaves_on_host", "leaves_as_on_gpus"))
def test_a_rank_that_exits_early_is_named(outcome):
    assert "rank 1 exited while the others had more to exchange" in outcome.output
    assert "Traceback" not in outcome.output
    assert outcome.codes in ([1], [1, 0])


@pytest.mark.parametrize("job", ways("bad_input"))
def test_bad_input_on_one_rank_gives_its_message_and_exit_code(outcome):
    lines = outcome.output.splitlines()
    assert (outcome.codes, lines) == ([2], ["kerasperf: data.txt, line 3: not a number"])


@pytest.mark.parametrize("job", ways("stuck", "frozen"))
def test_a_stuck_or_frozen_rank_is_named_after_the_timeout(outcome, job):
    assert all(outcome.codes)
    assert outcome.seconds > 6
    if job.endswith("frozen"):
        assert "after a wait of 8 s: rank 1 froze" in outcome.output
    else:
        assert "after a wait of 8 s: rank 1 got stuck" in outcome.output
        assert f"the others wait for rank 1, at {FAULTS}, line" in outcome.output


@pytest.mark.parametrize("job", ways("pauses"))
def test_a_pause_of_20_seconds_and_long_work_without_collectives_are_no_fault(outcome):
    assert not any(outcome.codes)
    assert outcome.seconds > 39


@pytest.mark.parametrize("job", ways("none"))
def test_srun_starts_a_job_and_prefers_horovod(outcome, job):
    engine = jobs.name_of(job.split()[1])
    assert outcome.codes == [0, 0]
    assert all(f"rank {rank} is done on {engine}" in outcome.output for rank in range(2))
    assert "kerasperf:" not in outcome.output


@pytest.mark.parametrize("job", ways("absent"))
def test_a_rank_that_never_joins_is_named(outcome):
    assert outcome.codes == [1, 0]
    assert "rank 1 did not join within 8 s" in outcome.output


@pytest.mark.parametrize("job", ways("other_precision", "other_engine", "other_device"))
def test_ranks_that_differ_are_all_refused(outcome, job):
    difference = {
        "other_precision": 'precision: "float32" on rank 0; "mixed_bfloat16" on rank 1',
        "other_device": 'device: "CPU" on rank 0; "GPU" on rank 1',
        "other_engine": 'engine: "horovod" on rank 0; "tensorflow" on rank 1',
    }[job.split()[-1]]
    assert outcome.codes == [1, 1]
    assert outcome.output.count(difference) == 2


@pytest.mark.parametrize("job", ways("first_killed"))
def test_the_death_of_jaxs_coordinator_is_one_like_any_other(outcome):
    assert outcome.codes == [-9, 1]
    assert "rank 0 died" in outcome.output and "Traceback" not in outcome.output


@pytest.mark.parametrize("job", ways("other_call"))
def test_devices_that_sum_what_does_not_belong_together_end_the_job(outcome):
    difference = '"that of float32[1]" on rank 0; "this of float32[1]" on rank 1'
    assert outcome.codes == [1, 1]
    assert outcome.output.count(difference) == 2


@pytest.mark.parametrize("job", ways("other_poll"))
def test_hosts_that_wait_in_different_calls_name_them(outcome):
    assert outcome.codes == [1, 1]
    assert re.search(r"they make different calls .* waits in '(this|that)'", outcome.output)


@pytest.mark.parametrize("job", ways("unread"))
def test_a_rank_stays_for_the_calls_that_it_has_only_dispatched(outcome):
    assert outcome.codes == [0, 0]


@pytest.mark.parametrize("job", ways("late"))
def test_jax_cannot_join_once_it_has_run_something(outcome):
    assert outcome.codes == [1, 1]
    assert outcome.output.count("Call kp.init() before making any array") == 2
