"""`min_workers`, with workers that need no backend. ../elastic has real jobs."""

import json
import os
import signal
import sys
import time

import jobs
import pytest

from kerasperf import InputError
from kerasperf.distribute.cluster.progress import Files
from kerasperf.distribute.launch import gpus, growth, launcher

pytestmark = pytest.mark.integration

# Each start is one line of `starts`. `train` stands for a `fit` with a `Checkpoint`.
PRELUDE = """
import json, os, pathlib, signal, sys, time
from kerasperf.distribute.cluster import progress, variables
folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["KERASPERF_RANK"])
size, gpu = os.environ["KERASPERF_PORTS"].count(",") + 1, os.environ.get("CUDA_VISIBLE_DEVICES")
job, reporter = pathlib.Path(os.environ["KERASPERF_EXITS"]), progress.Reporter()
def wait_for(path):
    while not path.exists(): time.sleep(0.01)
start = 1 + (folder / "starts").read_text().count("\\n")
(job / f"gpu{rank}").write_text(json.dumps(gpu))
(job / f"up{rank}").touch()
if rank == 0:
    for other in range(size): wait_for(job / f"up{other}")
    used = [json.loads((job / f"gpu{other}").read_text()) for other in range(size)]
    told = [os.environ["KERASPERF_VIRTUAL_WORKERS"], variables.sharing_cores(size)]
    with (folder / "starts").open("a") as file:
        print(json.dumps({"size": size, "gpus": used, "told": told}), file=file)
    if SAVES: reporter.saved(start, size)
    (job / "all").touch()
wait_for(job / "all")
def die(): os.kill(os.getpid(), signal.SIGKILL)
def train(seconds=60, is_stored=lambda: True):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if rank == 0 and reporter.is_asked_to_stop(): reporter.answer(is_stored())
        if (job / "stopped").exists(): sys.exit(progress.GROW_EXIT_CODE)
        time.sleep(0.01)
"""
LAUNCH = """
import sys
from kerasperf.cli.main import main
from kerasperf.runtime import devices
devices.has_nvidia_driver = lambda: {}
sys.exit(main(sys.argv[1:]))
"""
CARDS = [f"GPU {n}: Card (UUID: GPU-{name})\n" for n, name in enumerate("abc")]


class Job:
    def __init__(self, folder):
        self.folder, self.cards = folder, folder / "cards"
        (folder / "starts").touch()
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\ncat {self.cards}\n")
        (folder / "nvidia-smi").chmod(0o755)

    def start(self, body, *flags, saves=False, grows="inf", variables=None):
        (self.folder / "script.py").write_text(f"SAVES = {saves}{PRELUDE}{body}")
        command = [sys.executable, "-c", LAUNCH.format(self.cards.exists()), "launch"]
        command += [
            "--workers=3",
            "--min_workers=1",
            *flags,
            self.folder / "script.py",
            self.folder,
        ]
        path = f"{self.folder}:{os.environ['PATH']}"
        return jobs.start(
            command, {"PATH": path, "KERASPERF_GROW_AFTER": grows, **(variables or {})}
        )

    def run(self, *arguments, **options):
        done = jobs.finish(self.start(*arguments, **options), 120)
        self.output = done.stderr
        return done.returncode, self.each("size")

    def each(self, key):
        return [json.loads(line)[key] for line in (self.folder / "starts").read_text().splitlines()]


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_worker_that_dies_once_is_started_again(job):
    assert job.run("if start == 1: die() if rank == 1 else train()") == (0, [3, 3])


def test_workers_that_keep_dying_are_left_out_and_the_rest_keep_their_threads(job):
    assert job.run("if size > 1: die() if rank == size - 1 else train()") == (0, [3, 3, 2, 1])
    assert job.each("told") == [["3", 3]] * 4
    assert "Going on with 1 of 3 workers" in job.output


def test_a_job_that_dies_at_every_size_ends(job):
    found = job.run("die() if rank == 0 else train()", "--min_workers=2", "--virtual_workers=6")
    assert found == (1, [3, 3, 2, 2]) and job.each("told") == [["6", 3]] * 4
    assert "keeps failing with 2 workers" in job.output


def test_a_job_that_gets_further_each_time_goes_on_at_its_least(job):
    assert job.run("if start < 5: die()", "--workers=1", saves=True) == (0, [1] * 5)


@pytest.mark.parametrize(
    ("failing", "flags", "sizes"),
    [
        ("rank == start - 1", [], [3, 3]),  # whichever worker meets it first
        ("rank == 0", [], [3, 3, 2]),  # in code that only rank 0 runs
        ("rank == start - 1", ["--max_restarts=1"], [3, 3, 3]),
    ],
)
def test_a_bug_in_the_script_does_not_shrink_the_job_to_nothing(job, failing, flags, sizes):
    body = f"if {failing}: raise KeyError(f'row {{rank}} of {{object()}}')\ntrain()"
    assert job.run(body, *flags) == (1, sizes)
    assert "KeyError" in job.output and "fewer workers would not help" in job.output


def test_nor_does_a_syntax_error_which_leaves_no_traceback(job, capfd):
    (script := job.folder / "script.py").write_text("if")
    command = ["sh", "-c", '[ "$KERASPERF_RANK" = 0 ] && exec "$@"; sleep 60', "sh"]
    assert launcher.launch([*command, sys.executable, script], 5, min_workers=1) == 1
    assert capfd.readouterr().err.count("Going on with") == 2


def test_a_rank_that_cannot_start_is_no_bug_if_the_smallest_job_lacks_it(job):
    body = "if rank == 1: raise OSError('no device')\ntime.sleep(60 * (size > 1))"
    assert job.run(body) == (0, [3, 3, 2, 1])


def test_an_error_that_moves_among_workers_in_training_is_a_bug_on_any_rank(job):
    body = "if rank == start: wait_for(job / 'training'); raise KeyError('row')\ntrain()"
    assert job.run(body) == (1, [3, 3])


@pytest.mark.parametrize("hanging", "ab")
def test_a_worker_that_hangs_before_it_joins_is_left_out_and_not_one_that_tells(job, hanging):
    job.cards.write_text("".join(CARDS[:2]))
    body = f"""
from kerasperf.distribute.cluster import discovery, rendezvous
if gpu == "GPU-{hanging}": time.sleep(60)
if size > 1: rendezvous.call_roll(discovery.discover(), None, 0.2)
"""
    assert job.run(body, "--workers=2") == (0, [2, 2, 1])
    assert job.each("gpus")[-1] != [f"GPU-{hanging}"]


def test_bad_input_is_not_tried_again(job):
    assert job.run("sys.exit(2)") == (2, [3])


def test_the_rank_that_is_stuck_is_left_out_and_not_the_one_that_tells(job):
    job.cards.write_text("".join(CARDS))
    body = """
from kerasperf.distribute.cluster.diagnosis import explain_timeout
if size == 3:
    if rank == start % 2 * 2: sys.exit("kerasperf: " + explain_timeout(0.5, [1], [], []))
    train()
"""
    assert job.run(body) == (0, [3, 3, 2])
    assert job.each("gpus")[-1] == ["GPU-a", "GPU-c"]


def test_a_gpu_that_falls_off_is_left_out_at_once_and_taken_back_when_it_answers(job):
    job.cards.write_text("".join(CARDS))
    body = f"""
if start == 1 and rank == 2:  # another rank than the lost GPU's is the first to fail
    (folder / "cards").write_text({CARDS[1] + CARDS[2]!r} + "Unable to determine the handle")
    raise RuntimeError("NCCL failed")
if start == 2 and rank == 0:
    train(1.5)
    (folder / "cards").write_text({"".join(CARDS)!r})
if start < 3: train()
"""
    assert job.run(body, grows="0.2", saves=True) == (0, [3, 2, 3])
    assert job.each("gpus")[1:] == [["GPU-b", "GPU-c"], ["GPU-a", "GPU-b", "GPU-c"]]
    assert "GPU-a no longer answers" in job.output and "failed with exit code 76" not in job.output


def test_too_few_gpus_end_the_job_and_none_of_it_moves_to_the_cpu(job):
    job.cards.write_text("".join(CARDS[:2]))  # one was gone before the start
    body = f"if rank == 1: (folder / 'cards').write_text({CARDS[0]!r}); die()\ntrain()"
    assert job.run(body, "--min_workers=2", "--max_restarts=5") == (1, [2])
    assert job.each("told") == [["3", 3]] and "no longer lists GPU-b" in job.output


@pytest.mark.parametrize(
    ("listed", "used"), [(CARDS[0] + CARDS[2], ["GPU-a", "GPU-c"]), ("NVML failed", list("012"))]
)
def test_named_gpus_are_left_out_only_if_nvidia_smi_works(job, monkeypatch, listed, used):
    job.cards.write_text(listed)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    assert job.run("if start == 1: die()")[0] == 0 and job.each("gpus") == [used] * 2


def test_a_slot_that_relapses_is_left_out_at_once(job):
    body = "if start < 7: die() if rank == 1 else train()"
    assert job.run(body, "--workers=2", grows="0.1", saves=True) == (0, [2, 2, 1, 2, 1, 2, 1])


def test_a_job_whose_checkpoint_fails_is_asked_again_later(job):
    body = """
answers = iter([False, True])
if start < 4: die() if rank == 1 else train(is_stored=lambda: next(answers))
"""
    assert job.run(body, "--workers=2", grows="0.1") == (0, [2, 2, 1, 2])


def test_a_script_with_no_checkpoint_is_never_stopped_to_grow(job):
    body = "die() if rank == 1 else time.sleep(1.5 if size == 1 else 60)"
    assert job.run(body, "--workers=2", grows="0.1") == (0, [2, 2, 1])


def test_a_script_that_hides_the_stop_is_not_taken_for_finished(job):
    body = """
if rank == 1 and start < 4: die()
try: start == 4 or train()
except SystemExit: pass
"""
    assert job.run(body, "--workers=2", grows="0.1") == (0, [2, 2, 1, 2])


def test_a_signal_ends_a_job_that_has_shrunk(job):
    process = job.start("die() if rank == 2 else train()")
    while len(job.each("size")) < 3 and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert (jobs.finish(process).returncode, job.each("size")) == (143, [3, 3, 2])


def test_a_signal_while_a_failed_start_is_cleared_away_gives_its_own_exit_code(job):
    body = """
import psutil
if rank == 1: wait_for(folder / "ready"); die()
if rank == 0:
    launcher = psutil.Process().parent().parent()
    signal.signal(signal.SIGTERM, lambda *_: (launcher.terminate(), os._exit(1)))
    (folder / "ready").touch()
train()
"""
    assert job.run(body) == (143, [3])


def test_ctrl_c_just_before_the_workers_start_starts_none(job):
    hook = """
import os, signal, sys
if "supervisor" in " ".join(sys.orig_argv): os.killpg(0, signal.SIGINT)
"""
    (job.folder / "sitecustomize.py").write_text(hook)
    path = os.pathsep.join([str(job.folder), *sys.path])
    assert job.run("", variables={"PYTHONPATH": path}) == (130, []) and not job.output


def test_numbers_become_uuids_only_where_cuda_counts_as_nvidia_smi_does(job, monkeypatch):
    monkeypatch.setenv("PATH", f"{job.folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    job.cards.write_text(CARDS[0] + CARDS[1].replace("Card", "Other"))
    assert gpus.lasting_names(["1", "0"]) == ["1", "0"]
    assert gpus.lost(["1", "2", "GPU-a", "GPU-c"]) == {"2", "GPU-c"}
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpus.lasting_names(["1", "MIG-x"]) == ["GPU-b", "MIG-x"]


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"min_workers": 0}, {}, "`min_workers` must be a whole number of at least 1"),
        ({"min_workers": 3}, {}, "at most `workers`, 2"),
        ({"virtual_workers": 1}, {}, "`virtual_workers` must be a whole number of at least 2"),
        ({"min_workers": 1}, {"KERASPERF_GROW_AFTER": "soon"}, "must be a number of seconds"),
        ({"min_workers": 1}, {"KERASPERF_VIRTUAL_WORKERS": "1"}, "WORKERS. must be .* at least 2"),
        ({"min_workers": 1}, {"KERASPERF_VIRTUAL_WORKERS": "x"}, "must be a whole number"),
        ({"min_workers": 1}, {"RANK": "1", "WORLD_SIZE": "2"}, "--nnodes=MIN:MAX"),
    ],
)
def test_bad_arguments_are_refused(arguments, variables, message, restored_process):
    os.environ.update(variables)
    with pytest.raises(InputError, match=message):
        launcher.launch(["true"], 2, **arguments)


@pytest.mark.parametrize(("start", "relapses", "seconds"), [(5, 0, 30), (5, 2, 120), (90, 1, 180)])
def test_the_wait_to_grow_follows_the_start_and_doubles_with_each_relapse(
    tmp_path, monkeypatch, start, relapses, seconds
):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, pause):
            if files.request.exists():
                raise InterruptedError
            self.now += pause if files.training.exists() else start
            files.training.touch()

    files, clock, returning = Files(tmp_path), Clock(), []
    monkeypatch.setattr(growth, "time", clock)
    with pytest.raises(InterruptedError):
        growth.watch(files, [growth.Absent(1, "", relapses), growth.Absent(2, "", 5)], returning)
    assert (clock.now - start, returning) == (seconds, [1])
