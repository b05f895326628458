"""The search, on a simulated machine whose clock the trials move."""

import math
from pathlib import Path

import numpy as np
import pytest
from stored_runs import summary_for, summary_of

from kerasperf import InputError
from kerasperf.analysis.runs import Run
from kerasperf.tuning import search_space, trials
from kerasperf.tuning.search import Search

BAD = {"intra_op_threads": 1, "onednn": False, "data_dir": "data", "data_threads": 1}


def speed_of(flags):
    """Two of its gains lie away from the defaults."""
    gains = {("intra_op_threads", 2): 1.7, ("onednn", True): 1.3, ("xla", True): 0.5}
    gains |= {("steps_per_execution", 8): 1.1, ("data_threads", 4): 1.15, ("batch_size", 16): 1.2}
    return 100 * math.prod(
        gain for (name, value), gain in gains.items() if flags.get(name) == value
    )


class Machine:
    """A trial takes 10 s. Those of a group share a drift of 30%, and have 1% of noise each."""

    def __init__(self, given, speed=speed_of, fault=lambda flags: None, seed=0):
        self.given, self.speed, self.fault = given, speed, fault
        self.now, self.seen, self.random = 0.0, [], np.random.default_rng(seed)

    def measure(self, group, patience, deadline):
        assert len({(settings["warmup_steps"], settings["steps"]) for settings in group}) == 1
        drift, ended = self.random.uniform(0.7, 1), []
        for flags in ({**self.given, **settings} for settings in group):
            self.seen.append(flags)
            failure = self.fault(flags)
            self.now += patience if failure == trials.TIMED_OUT else 10
            if self.now > deadline:
                self.now, failure = deadline, trials.TIMED_OUT
            rate = self.speed(flags) * drift * self.random.lognormal(0, 0.01)
            summary = {} if failure else summary_for(flags, rate)
            ended.append(trials.Trial(Run(Path(), summary), failure))
        return ended

    def tune(self, budget=600, also=()):
        return Search(self.measure, self.given, also, budget, clock=lambda: self.now).run()


def test_a_badly_set_run_ends_at_the_best_and_its_maths_is_kept():
    for seed in range(20):
        machine = Machine(BAD, seed=seed)
        tuned = machine.tune()
        assert speed_of(tuned.settings) == pytest.approx(100 * 1.7 * 1.3 * 1.1 * 1.15)
        assert not any({"batch_size", "precision"} & set(flags) for flags in machine.seen)


def test_a_good_setting_of_the_users_outlives_the_return_to_the_defaults():
    def speed(flags):
        return speed_of(flags) * (1.2 if flags["data_format"] == "channels_first" else 1)

    tuned = Machine({**BAD, "data_format": "channels_first"}, speed).tune()
    assert (tuned.settings["data_format"], tuned.settings["onednn"]) == ("channels_first", True)


def test_the_batch_size_changes_when_asked_and_too_large_a_one_is_survived():
    def fault(flags):
        return trials.OUT_OF_MEMORY if flags.get("batch_size", 8) > 16 else None

    assert Machine({}, fault=fault).tune(also=["batch_size"]).settings["batch_size"] == 16


def test_noise_alone_seldom_changes_a_setting():
    found = [Machine({}, lambda flags: 100, seed=seed).tune() for seed in range(1500)]
    lucky = [tuned for tuned in found if tuned.winner != tuned.start]
    assert len(lucky) > 300
    assert sum(tuned.settings != tuned.start for tuned in lucky) <= 0.045 * len(lucky)


@pytest.mark.parametrize("budget", [15, 60, 110, 200, 400])
def test_the_budget_is_kept_though_trials_hang(budget):
    machine = Machine(BAD, fault=lambda flags: trials.TIMED_OUT if flags.get("xla") else None)
    tuned = machine.tune(budget)
    assert machine.now <= budget
    assert tuned.is_confirmed == (budget >= 110) and (tuned.untried > 0 or budget == 400)


def test_a_budget_too_small_for_one_trial_is_refused():
    with pytest.raises(InputError, match="--time_budget=5"):
        Machine({}).tune(5)


def test_a_gpu_and_a_speech_model_have_settings_of_their_own():
    gpu = {"device": {"kind": "GPU", "fast_dtypes": ["float16"]}, "xla": True, "worker_cores": 16}
    summary = summary_of(1, environment=gpu, model="deepspeech2_small", conv_layout=None)
    space = search_space.around(Run(Path(), summary | {"objects": "frames"}), {}, ["precision"])
    wanted = [{"xla": False}, {"gpu_threads": 4}, {"conv_layout": "BCFT"}]
    assert all(move in space.moves for move in [*wanted, {"precision": "mixed_float16"}])
    assert {"precision": "mixed_bfloat16"} not in space.moves
    assert not {"onednn", "data_format", "data_threads"} & set(space.start)


def test_on_jax_a_gpu_tries_the_paths_of_its_task_together_and_with_each_left_out():
    threads = {"intra_op": 16, "inter_op": 0, "data": 14, "gpu": 0}
    gpu = {"device": {"kind": "GPU"}, "threads": threads, "worker_cores": 16, "gpu_paths": []}
    space = search_space.around(
        Run(Path(), summary_of(1, environment=gpu, model="resnet50")), {}, []
    )
    tried = [move["gpu_paths"] for move in space.moves if list(move) == ["gpu_paths"]]
    assert (space.start["gpu_paths"], tried[:3]) == (
        "none",
        ["batch_norm,folding,max_pool,stem", "folding,max_pool,stem", "batch_norm,max_pool,stem"],
    )
