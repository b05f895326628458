"""A run of each task is stopped, used, resumed, made longer and fine-tuned, or diverges."""

import contextlib
import dataclasses
import gzip
import io
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import audio_files
import image_files
import keras
import numpy as np
import pytest
import small_runs
import soundfile
import tensorflow as tf

import kerasperf as kp
from kerasperf.callbacks.checkpoint.paths import variables_of
from kerasperf.cli.main import main
from kerasperf.runs import divergence, presets, progress, stored, stored_config, storing
from kerasperf.runtime import notices, settings
from kerasperf.runtime.errors import JobError, NonFiniteOutputsError
from kerasperf.tasks import task as tasks

pytestmark = [pytest.mark.usefixtures("restored_process"), pytest.mark.integration]

SCORE = {"classification": "top1", "translation": "bleu", "speech": "wer"}
RECIPE = {
    "classification": ["--optimizer=SGD", "--lr_schedule=constant", "--lr_warmup_steps=0"],
    "translation": [
        "--batch_tokens=512"
    ],  # the quick preset, whose dropout depends on the run's length
    "speech": [],
}
STORED = Path(__file__).parents[1] / "tasks/stored_runs"
images_only = pytest.mark.parametrize("life", ["classification"], indirect=True)


def slow_for(*names):
    lives = [pytest.param(task, marks=[pytest.mark.slow] * (task in names)) for task in SCORE]
    return pytest.mark.parametrize("life", lives, indirect=True)


@dataclasses.dataclass
class Done:
    out: str
    err: str

    def row(self, name):
        return next(
            line.split()[1] for line in self.out.splitlines() if line.startswith(f"{name} ")
        )


def run(*arguments, code=0):
    notices.forget()
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            found = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            found = exit.code
    assert found == code, err.getvalue()
    return Done(out.getvalue(), err.getvalue())


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def weights_of(model):
    return {path: weight.numpy() for path, weight in variables_of(model)["weights"].items()}


def weights_in(checkpoint):
    with np.load(checkpoint) as archive:
        names = [name for name in archive.files if name.startswith("weights/")]
        return {name.removeprefix("weights/"): archive[name] for name in names}


def opened(folder, checkpoint=None, **given):
    return stored.open_run(stored_config.read(folder, **given), checkpoint=checkpoint)


@dataclasses.dataclass
class Life:
    """One run with no --results_dir, as a SIGTERM left it and as it finished on moved data."""

    task: str
    root: Path

    def __post_init__(self):
        self.data, self.stopped = self.root / "data", self.root / "stopped"

    def flags(self, data=None, held_out=None):
        found = [*small_runs.FLAGS[self.task].split(), *RECIPE[self.task], "--loss_scale=8"]
        found += small_runs.data_flags(self.task, data or self.data)
        return found + small_runs.data_flags(self.task, held_out or data or self.data, "eval")

    def inputs(self):
        name = {"classification": "val", "translation": "text.en", "speech": "wav"}[self.task]
        return f"--input={self.data / name}"

    def copy(self, folder):
        return shutil.copytree(self.finished, folder / "run")

    def changed(self, folder, split="train"):
        """The data with another content, and as many examples, as long, with the same labels."""
        data = shutil.copytree(self.data, folder / "changed")
        if self.task == "classification":
            shutil.copy(data / split / "class001/0000.jpg", data / split / "class000/0000.jpg")
        elif self.task == "translation":
            (data / "text.de").write_text((data / "text.de").read_text().replace("DOG", "CAT"))
        else:
            samples, rate = soundfile.read(clip := data / "wav/0000.wav")
            soundfile.write(clip, samples / 2, rate)
        return data


@pytest.fixture(scope="module", autouse=True)
def _small_and_apart(tmp_path_factory):
    chosen, cache = settings.current(), str(tmp_path_factory.mktemp("cache"))
    with small_runs.reduced_models(), mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        yield
    settings.set_current(chosen)


@pytest.fixture(scope="module")
def lives():
    return {}


@pytest.fixture(params=SCORE)
def life(request, lives, tmp_path_factory):
    if request.param not in lives:
        lives[request.param] = live(Life(request.param, tmp_path_factory.mktemp(request.param)))
    return lives[request.param]


def live(life):
    small_runs.write_data(life.task, first := life.root / "first", 8)
    for text in first.glob("text.*"):
        text.write_bytes(gzip.compress(text.read_bytes().replace(b"\n", b"\r\n")))
    more = ["--epochs=2", "--eval_every=1", "--checkpoint_every=1", "--keep_checkpoints=99"]
    with contextlib.chdir(life.root):
        stop = mock.Mock(side_effect=lambda *_: signal.raise_signal(signal.SIGTERM))
        with mock.patch.object(progress.Progress, "on_epoch_end", stop):
            run("train", *life.flags(first), *more, code=143)
        (life.finished,) = (life.root / "results").iterdir()
        shutil.copytree(life.finished, life.stopped)
        shutil.copytree(first, life.data)
        for text in life.data.glob("text.*"):
            text.write_bytes(gzip.decompress(text.read_bytes()).replace(b"\r", b""))
        life.resumed = run("train", *life.flags(), *more)
    return life


def test_the_same_content_moved_or_decompressed_resumes(life):
    assert "resuming after step" in life.resumed.err
    assert list((life.root / "results").iterdir()) == [life.finished]
    assert life.resumed.row("results") == str(life.finished)


def test_changed_data_starts_a_new_run_and_is_refused_in_the_old_folder(life, tmp_path):
    flags = [*life.flags(life.changed(tmp_path)), "--epochs=2"]
    for folder in (life.stopped, life.finished):
        assert "the training data" in run("train", *flags, f"--results_dir={folder}", code=2).err
    with (
        contextlib.chdir(life.root),
        mock.patch("kerasperf.runs.training.train", side_effect=KeyboardInterrupt) as train,
    ):
        run("train", *flags, code=130)
    folder = Path(train.call_args.args[0].results_dir)
    assert folder.parent == life.root / "results" and not folder.exists()


def test_a_stopped_run_is_evaluated_and_used(life):
    lines = map(json.loads, (life.stopped / "metrics.jsonl").read_text().splitlines())
    (logged,) = [line for line in lines if "end_of_epoch" in line]
    done = run("evaluate", f"--results_dir={life.stopped}")
    assert "has not finished" in done.err and not (life.stopped / "summary.json").exists()
    assert done.row(SCORE[life.task]) == f"{logged[f'val_{SCORE[life.task]}']:.4f}"
    if "val_loss" in logged:
        assert float(done.row("eval_loss")) == pytest.approx(logged["val_loss"], rel=1e-3)
    lines = run("predict", f"--results_dir={life.stopped}", life.inputs()).out.splitlines()
    assert len(lines) == int(done.row("eval_examples"))


def test_any_kept_checkpoint_gives_its_own_weights(life):
    first, *_, last = sorted((life.finished / "checkpoints").glob("*.npz"))
    (best,) = (life.stopped / "checkpoints").glob("*-best.npz")
    for folder, name, file in [
        (life.finished, "1", first),
        (life.finished, "latest", last),
        (life.stopped, str(best), best),
        (life.stopped, "best", best),
    ]:
        np.testing.assert_equal(weights_of(opened(folder, name)[1]), weights_in(file))
    assert any((a != weights_in(last)[path]).any() for path, a in weights_in(first).items())
    done = run("predict", f"--results_dir={life.finished}", "--checkpoint=999", code=2)
    assert "Kept are the steps 1, 2" in done.err


def test_a_model_in_float32_has_no_float16_op(life):
    def types_in(model):
        specs = getattr(model, "_serving_inputs", None)
        specs = [tf.TensorSpec(s.shape, s.dtype) for s in specs()] if specs else None
        trace = tf.function(model).get_concrete_function(specs or tf.TensorSpec(model.input_shape))
        return {out.dtype for op in trace.graph.get_operations() for out in op.outputs}

    own = opened(life.finished)[1]
    keras.config.set_dtype_policy("float32")
    wide = opened(life.finished, precision="float32")[1]
    assert tf.float16 in types_in(own) and tf.float16 not in types_in(wide)
    np.testing.assert_equal(weights_of(wide), weights_of(own))


def test_a_stored_score_is_shown_only_for_its_own_data(life, tmp_path):
    folder, other = life.copy(tmp_path), life.changed(tmp_path, "val")
    own = ["train", *life.flags(), "--epochs=2", f"--results_dir={folder}"]
    flags = [*own, *small_runs.data_flags(life.task, other, "eval")]
    assert "no score on this data" in run(*flags).err
    before, after = summary_of(folder)["evaluations"]
    assert before["data_identity"] != after["data_identity"]
    assert summary_of(folder)["metrics"].items() >= after["metrics"].items()
    again = run(*own)
    assert "has finished" in again.err and len(summary_of(folder)["evaluations"]) == 2
    for name in {SCORE[life.task], "eval_loss"} & before["metrics"].keys():
        assert again.row(name) == life.resumed.row(name)


@images_only
def test_scores_of_training_images_or_of_a_checkpoint_are_not_the_runs(life, tmp_path):
    folder, data = life.copy(tmp_path), shutil.copytree(life.data, tmp_path / "data")
    shutil.rmtree(data / "val")
    done = run("evaluate", f"--results_dir={folder}", f"--data_dir={data}")
    assert done.row("train_examples") == "8" and "\ntop1" not in f"\n{done.out}"
    run("evaluate", f"--results_dir={folder}", "--checkpoint=1")
    summary = summary_of(folder)
    assert summary["metrics"] == summary_of(life.finished)["metrics"]
    assert [entry["step"] for entry in summary["evaluations"]] == [4, 4, 1]


@images_only
@pytest.mark.parametrize(("final", "file"), [(2.0, "model.keras"), (-1.0, "-best.npz")])
def test_the_finished_model_competes_for_the_best(life, tmp_path, final, file):
    summary = summary_of(folder := life.copy(tmp_path))
    summary["evaluations"][0]["metrics"]["top1"] = final
    (folder / "summary.json").write_text(json.dumps(summary))
    wanted = weights_in(next(folder.glob("checkpoints/*-best.npz")))
    if file == "model.keras":
        wanted = weights_of(kp.load_model(folder / file, compile=False))
    np.testing.assert_equal(weights_of(opened(folder, "best")[1]), wanted)


@slow_for("translation", "speech")
def test_a_finished_run_gets_more_epochs(life, tmp_path):
    folder, epoch = life.copy(tmp_path), summary_of(life.finished)["steps"] // 2
    flags = ["train", *life.flags(), f"--results_dir={folder}"]
    for shorter_or_other in (["--epochs=1"], ["--steps=99"], ["--epochs=5", "--seed=1"], []):
        assert "holds a run already" in run(*flags, *shorter_or_other, code=2).err
    done = run(*flags, "--epochs=5")
    assert f"resuming after step {2 * epoch}" in done.err and "made longer" in done.err
    assert [s["step"] for s in small_runs.logged_steps(folder)] == list(range(1, 5 * epoch + 1))
    assert [one["step"] for one in summary_of(folder)["evaluations"]] == [2 * epoch, 5 * epoch]
    assert "has finished" in run(*flags, "--epochs=5").err
    shutil.rmtree(folder / "checkpoints")
    assert "--fine_tune" in run(*flags, "--epochs=6", code=2).err
    if life.task == "classification":  # whose rate is constant
        run(*flags, "--epochs=5", f"--results_dir={tmp_path / 'whole'}")
        np.testing.assert_equal(*(weights_of(opened(f)[1]) for f in (folder, tmp_path / "whole")))


def other_classes(life, folder):
    """The flags for data with some classes of the run's in other places, and some new ones."""
    if life.task == "classification":
        image_files.make_folders(folder, ["class001", "new"], 4, 8, 1)
        return [f"--data_dir={folder}", "--batch_size=4"]
    if life.task == "speech":
        audio_files.write_corpus(folder, ["dog z", "red"])
        return [*small_runs.data_flags("speech", folder), "--alphabet=zdogre1 ", "--batch_size=2"]
    folder.mkdir()
    (folder / "text.en").write_text("red fox\nbig dog\n" * 4)
    (folder / "text.de").write_text("RED FOX\nBIG DOG\n" * 4)
    return [*small_runs.data_flags("translation", folder), "--vocabulary_size=30"]


@slow_for("speech")
def test_a_new_run_is_fine_tuned_on_other_classes(life, tmp_path):
    source, folder = life.copy(tmp_path), tmp_path / "tuned"
    flags = [f"--fine_tune={source}", "--checkpoint=1", *other_classes(life, tmp_path / "data")]
    flags += ["--steps=1", "--learning_rate=0", "--precision=float32", f"--results_dir={folder}"]
    run("train", *flags)
    (old_task, old), (task, new) = opened(source, "1"), opened(folder)
    were, are, trained = old_task.labels(), task.labels(), weights_of(old)
    assert set(are) - set(were) and any(were.index(a) != are.index(a) for a in {*are} & {*were})
    for path, found in weights_of(new).items():
        if "logits" in path or "table" in path:
            axis = 0 if "table" in path else -1
            for label in {*are} & {*were}:
                wanted = trained[path].take(were.index(label), axis)
                np.testing.assert_equal(found.take(are.index(label), axis), wanted)
            for label in {*are} - {*were} if found.ndim > 1 else ():
                rows = np.moveaxis(trained[path], axis, 0)
                assert not any((row == found.take(are.index(label), axis)).all() for row in rows)
        elif "moving" not in path:
            np.testing.assert_equal(found, trained[path], path)
    shutil.rmtree(source)
    assert "has finished" in run("train", *flags).err


@images_only
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fine_tune={run} --results_dir={run}", "give it another --results_dir"),
        ("--fine_tune={run} --model=resnet50 --image_size=32", "is of resnet20, and not of"),
        ("--fine_tune={tmp}", "no finished run is here"),
        ("--pretrained={run} --model=resnet20", "Give it as --fine_tune"),
        ("--checkpoint=best --model=resnet20", "goes with --fine_tune"),
    ],
)
def test_fine_tuning_that_cannot_work_is_refused(life, tmp_path, flags, message):
    flags = flags.format(run=life.finished, tmp=tmp_path).split()
    given = [f"--data_dir={life.data}", f"--results_dir={tmp_path / 'new'}", "--batch_size=4"]
    assert message in run("train", *given, *flags, code=2).err
    assert not list(tmp_path.iterdir())


@slow_for("translation", "speech")
def test_a_run_that_diverges_fails_and_stores_no_model(life, tmp_path):
    flags = [*life.flags(), "--steps=6", "--learning_rate=1e9", "--precision=float32"]
    done = run("train", *flags, f"--results_dir={tmp_path}", code=1)
    assert "Training has diverged" in done.err and not done.out
    assert not {"model.keras", "summary.json"} & set(os.listdir(tmp_path))


@slow_for("speech")
def test_a_model_that_gives_nan_gives_no_answer_and_no_score(life, tmp_path):
    folder = life.copy(tmp_path)
    model = kp.load_model(folder / "model.keras", compile=False)
    model.set_weights([np.full_like(weight, 1e30) for weight in model.get_weights()])
    model.save(folder / "model.keras")
    for command in (["predict", life.inputs()], ["evaluate"]):
        done = run(*command, f"--results_dir={folder}", code=1)
        assert "outputs are not finite" in done.err and not done.out
    assert summary_of(folder) == summary_of(life.finished)
    model.trainable_weights[0].assign(model.trainable_weights[0] * np.inf)
    model.save(folder / "model.keras")
    with pytest.raises(NonFiniteOutputsError, match="weight `.*` is not finite"):
        opened(folder)


def test_a_spoilt_mean_or_averages_that_lag_are_no_divergence():
    def model_of(layer):
        model = keras.Sequential([keras.Input((1,)), layer])
        kp.compile(model, "sgd", "mse")
        return model

    keras.config.set_dtype_policy("mixed_float16")
    config, x = presets.configure("resnet20"), np.float32([[200], [-200]])
    norm = keras.layers.BatchNormalization(epsilon=1e-6, moving_variance_initializer="zeros")
    divergence.check_trained(model := model_of(norm), config, [(x * 0, x)], float("nan"))
    assert norm.compute_dtype == "float16"
    with pytest.raises(NonFiniteOutputsError):
        strict = dataclasses.replace(config, on_overflow="raise")
        divergence.check_trained(model, strict, [(x, x)], 1.0)
    divergence.check_trained(model, config, [(x, x)], 1.0)
    np.testing.assert_allclose(model.predict_on_batch(x), 1000 * x, rtol=1e-4)
    huge = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(1e9))
    with pytest.raises(NonFiniteOutputsError):  # though its outputs would be finite in float32
        divergence.check_trained(model_of(huge), config, [(x, x)], 1.0)


@pytest.mark.parametrize("task", SCORE)
def test_a_run_that_an_earlier_release_left_stopped_opens(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1" / task, tmp_path / "copy"))
    finished = tasks.create(stored_config.read(Path("run")))
    finished.restore(Path("run"))
    for file in Path("run").glob("*.*"):
        if file.name != "train-config.json":
            file.unlink()
    found, model = opened(Path("run"))
    assert found.labels() == finished.labels()
    (saved,) = Path("run/checkpoints").iterdir()
    np.testing.assert_equal(model.get_weights(), list(weights_in(saved).values()))
    if task == "translation":  # whose identity was that of the files' bytes
        with Path("data/text.de").open("r+") as text:
            text.write("X")
        flags = json.loads(Path("made.json").read_text())["train"]
        assert "the training data" in run("train", *flags, "--results_dir=run", code=2).err
        assert "that has changed" in run("predict", "--results_dir=run", code=2).err


@images_only
@pytest.mark.parametrize("has_room", [True, False])
def test_old_checkpoints_make_room_for_the_model(life, tmp_path, monkeypatch, has_room):
    folder, flush = life.copy(tmp_path), os.fsync
    (task, model), summary = opened(folder), summary_of(folder)
    for name in ("summary.json", "model.keras"):
        (folder / name).unlink()

    def steps():
        return [int(file.name.split("-")[1]) for file in sorted(folder.glob("checkpoints/*.npz"))]

    def flush_if_there_is_room(descriptor):
        if any(folder.glob(".partial*keras")) and not (has_room and 1 not in steps()):
            raise OSError(28, os.strerror(28))
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", flush_if_there_is_room)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with contextlib.nullcontext() if has_room else pytest.raises(JobError) as raised:
        storing.store_model(folder, task, model, summary)
    assert steps() == ([2, 3, 4] if has_room else [2, 4])  # the best is 2
    if not has_room:
        (folder,) = tmp_path.glob("kerasperf-run-*")
        assert "No space left" in str(raised.value) and str(folder) in str(raised.value)
    np.testing.assert_equal(weights_of(opened(folder)[1]), weights_of(model))
