"""`train` as real jobs that are killed, against the same job left alone. All are in float16."""

import json
import shutil
import signal

import forked_commands
import jobs
import pytest
import small_runs
import toy

import kerasperf as kp
from kerasperf.callbacks.checkpoint.files import CheckpointFiles

pytestmark = pytest.mark.job

COMMON = ["--results_dir=run", "--checkpoint_every=3", "--accumulation_steps=2", "--steps=30"]
SEED = "seeds/dropout/seed_generator_state"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    with forked_commands.serving(tmp_path_factory.mktemp("cache")) as train:
        yield train


def last_state(run):
    files = CheckpointFiles(run / "checkpoints")
    arrays = files.arrays(files.newest()["file"])
    return {name: array.tobytes() for name, array in arrays.items() if "random" not in name}


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def assert_same_run(found, wanted):
    assert last_state(found) == last_state(wanted)
    logged = [[(s["step"], s["loss"]) for s in small_runs.logged_steps(r)] for r in (found, wanted)]
    assert logged[0] == logged[1]
    for key in ("steps", "samples", "skipped_steps", "loss_scale", "metrics"):
        assert summary_of(found)[key] == summary_of(wanted)[key]


@pytest.mark.parametrize(
    ("task", "workers"),
    [
        ("classification", 1),
        ("translation", 2),
        ("speech", 1),
        pytest.param("classification", 2, marks=pytest.mark.slow),
        pytest.param("translation", 1, marks=pytest.mark.slow),
        pytest.param("speech", 2, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_ends_on_the_same_bits(train, tmp_path, task, workers):
    flags = [*small_runs.write_data(task, tmp_path / "data", 24 * workers), *COMMON]
    engine = "horovod" if task == "translation" and not jobs.missing("gloo") else "tensorflow"
    options = {"workers": workers, "engine": engine}
    whole = train(tmp_path / "whole", flags, at=11, signal=0, **options)
    assert whole.codes == [0] * workers, whole.output
    shutil.copytree(tmp_path / "whole/0/left", tmp_path / "job/0/run")
    resumed = train(tmp_path / "job", flags, **options)
    assert resumed.codes == [0] * workers and "resuming after step 9" in resumed.output
    assert_same_run(resumed.run, whole.run)
    assert not (tmp_path / "job/1/run").exists()


def assert_close_runs(found, wanted):
    """Their losses differ by rounding, which float16 would make much of."""
    logged = [small_runs.logged_steps(run) for run in (found, wanted)]
    for key in ("step", "epoch", "loss"):
        first, second = ([line[key] for line in lines] for lines in logged)
        assert first == pytest.approx(second, rel=1e-3)
    first, second = (kp.load_model(run / "model.keras") for run in (found, wanted))
    assert int(first.optimizer.iterations) == int(second.optimizer.iterations)
    toy.assert_same_weights(first, second, atol=1e-3)
    assert (
        summary_of(found)["metrics"]["eval_examples"]
        == summary_of(wanted)["metrics"]["eval_examples"]
    )


def test_a_job_stops_together_and_goes_on_as_the_same_run_in_one_process(train, tmp_path):
    flags = small_runs.write_data("classification", tmp_path / "data", 48)
    flags += ["--results_dir=run", "--accumulation_steps=2", "--epochs=2", "--precision=float32"]
    flags += ["--optimizer=SGD"]  # whose rate follows the batch
    whole = train(tmp_path / "whole", flags, workers=2)
    stopped = train(tmp_path, flags, workers=2, at=9, signal=signal.SIGINT, rank=1)
    assert stopped.codes == [130, 130] and "saved step 9" in stopped.output

    done = train(tmp_path, flags)
    assert done.codes == [0] and "The global batch and the schedule stay" in done.output
    assert "resuming after step 9" in done.output  # within an accumulation
    assert_close_runs(done.run, whole.run)
    assert (summary_of(done.run)["workers"], summary_of(done.run)["virtual_workers"]) == (1, 2)


def test_more_processes_divide_the_rows_of_the_same_batches(train, tmp_path):
    flags = [*small_runs.write_data("translation", tmp_path / "data"), *COMMON[:2], "--steps=12"]
    flags += ["--precision=float32", "--dropout=0"]
    whole = train(tmp_path / "whole", flags, at=8, signal=0)
    shutil.copytree(tmp_path / "whole/0/left", tmp_path / "0/run")
    done = train(tmp_path, flags, workers=2)
    assert done.codes == [0, 0] and "resuming after step 6" in done.output, done.output
    logged = [[s["loss"] for s in small_runs.logged_steps(r)] for r in (done.run, whole.run)]
    assert logged[0] == pytest.approx(logged[1], rel=1e-4)
    assert summary_of(done.run)["samples"] == summary_of(whole.run)["samples"]


@pytest.mark.parametrize(
    "task",
    [
        "classification",
        pytest.param("translation", marks=pytest.mark.slow),
        pytest.param("speech", marks=pytest.mark.slow),
    ],
)
def test_virtual_workers_end_on_the_same_bits_through_kills_on_4_then_1_then_3(
    train, tmp_path, task
):
    flags = [*small_runs.write_data(task, tmp_path / "data", 96), *COMMON[:2], "--steps=14"]
    flags += ["--virtual_workers=4", "--intra_op_threads=1"]
    whole = train(tmp_path / "whole", flags, workers=2)
    assert whole.codes == [0, 0], whole.output
    assert train(tmp_path, flags, workers=4, at=5, rank=2).codes[2] == -signal.SIGKILL
    second = train(tmp_path, flags, at=11)
    assert second.codes == [-signal.SIGKILL] and "resuming after step 3" in second.output
    done = train(tmp_path, flags, workers=3)
    assert done.codes == [0] * 3 and "resuming after step 9" in done.output, done.output
    assert_same_run(done.run, whole.run)


def test_a_script_with_a_plain_compile_stops_and_resumes_as_a_job(train, tmp_path):
    options = {"flags": ["--own_fit"], "workers": 2, "engine": "tensorflow"}
    assert train(tmp_path, **options).codes == [143, 143]
    done = train(tmp_path, **options)
    assert done.codes == [0, 0] and "resuming after step 5" in done.output
    state = last_state(done.run)
    assert state == last_state(tmp_path / "0/whole") and state[SEED] != state[f"rank1/{SEED}"]


def test_a_new_worker_gets_seeds_of_its_own(train, tmp_path):
    assert train(tmp_path, ["--own_fit"]).codes == [143]
    done = train(tmp_path, ["--own_fit"], workers=2, engine="tensorflow")
    assert done.codes == [0, 0] and "after step 5" in done.output and "schedule stay" in done.output
    assert int(CheckpointFiles(done.run / "checkpoints").newest()["position"]["step"]) == 24
    assert last_state(done.run)[SEED] != last_state(done.run)[f"rank1/{SEED}"]


def test_one_run_through_every_mishap(train, tmp_path):
    data = tmp_path / "data"
    flags = [*small_runs.write_data("classification", data), *COMMON[:2], "--steps=16"]
    flags += ["--eval_every=1", "--keep_checkpoints=2"]
    whole = train(tmp_path / "whole", flags)
    assert train(tmp_path, flags, at="write").codes == [-signal.SIGKILL]

    refused = train(tmp_path, [*flags, "--seed=1"])
    assert refused.codes == [2] and "--seed was 0 and is 1" in refused.output
    assert "cut short" not in refused.output
    other = shutil.copytree(data, tmp_path / "other")
    shutil.copy(other / "train/class000/0001.jpg", other / "train/class000/0002.jpg")
    refused = train(tmp_path, [*flags, f"--data_dir={other}"])
    assert refused.codes == [2] and "the training data (content) was" in refused.output

    flags.append(f"--data_dir={data.rename(tmp_path / 'moved')}")
    *_, newest = CheckpointFiles(refused.run / "checkpoints").paths()
    newest.write_bytes(newest.read_bytes()[:-100])
    killed = train(tmp_path, flags, at="evaluation")
    assert "was cut short" in killed.output and f"{newest.name} is damaged" in killed.output
    assert "resuming after step 3" in killed.output

    assert train(tmp_path, flags).codes == [0]
    (killed.run / "summary.json").unlink()  # as after a kill between the model and the summary
    assert train(tmp_path, [*flags, "--eval_every=0"]).codes == [0]
    assert_same_run(killed.run, whole.run)
    assert summary_of(killed.run)["samples_per_second"] > 0
    assert len(list(killed.run.glob("checkpoints/*-best.npz"))) == 1

    before = contents(killed.run)
    again = train(tmp_path, flags)
    assert again.codes == [0] and "has finished" in again.output and "top1" in again.output
    assert train(tmp_path, [*flags, f"--data_dir={other}"]).codes == [2]
    assert contents(killed.run) == before


def test_without_a_folder_the_stopped_run_is_found_and_evaluated(train, tmp_path):
    flags = [*small_runs.write_data("classification", tmp_path / "data"), "--steps=2"]
    assert train(tmp_path, flags, at="evaluation").codes == [-signal.SIGKILL]
    (run,) = (tmp_path / "0/results").iterdir()
    model = (run / "model.keras").stat().st_mtime_ns
    done = train(tmp_path, flags)
    assert done.codes == [0] and "only its evaluation is left" in done.output
    assert summary_of(run)["metrics"]["eval_examples"] == 2
    assert (run / "model.keras").stat().st_mtime_ns == model
    assert "has finished" in train(tmp_path, flags).output
    assert list((tmp_path / "0/results").iterdir()) == [run]
