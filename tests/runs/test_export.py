"""Exports are run by plain TensorFlow, in one other process, and compared with their models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from jobs import finish, start
from untrained_runs import store_run, trained

import kerasperf as kp
from kerasperf.analysis import record
from kerasperf.cli.main import main
from kerasperf.runs.export import export_run

pytestmark = pytest.mark.integration

RNG = np.random.default_rng(0)


def images(side=8, channels=3):
    return [{"images": RNG.standard_normal((n, side, side, channels), "f4")} for n in (1, 3)]


def sentences():
    def ids(batch, length):
        return np.tril(RNG.integers(1, 12, (batch, length), "i4"), length - batch)

    return [
        {"source_ids": ids(n, s), "target_ids": ids(n, t)} for n, s, t in [(1, 3, 2), (3, 9, 14)]
    ]


def clips(features):
    return [
        {
            "features": RNG.standard_normal((len(frames), max(frames), features), "f4"),
            "frames": np.int32(frames),
        }
        for frames in ([7], [40, 13, 22])
    ]


def every_convolution_route():
    inputs = keras.Input((8, 8, 128), name="images")
    x = kp.layers.Conv2D(128, 3, padding="same")(inputs)  # Winograd
    x = kp.layers.BatchNormalization(relu=True)(x, residual=inputs)
    x = kp.layers.Conv2D(128, 3, strides=2, margin=1)(x)  # the kernel's own gradient
    x = kp.layers.Conv2D(4, 3, dilation_rate=2, padding="same")(x)
    return keras.Model(inputs, kp.layers.AveragePooling2D(1)(kp.layers.MaxPooling2D(2)(x)))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """The folder of the exports and of plain TensorFlow's outputs, and the models' own outputs."""
    runs, folder, expected = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("out"), {}

    def expect(name, model, batches):
        for number, batch in enumerate(batches):
            np.savez(folder / f"{name}.{number}.npz", **batch)
        inputs = [tuple(map(keras.ops.convert_to_tensor, b.values())) for b in batches]
        expected[name] = [model(x if len(x) > 1 else x[0]).numpy() for x in inputs]

    keras.config.set_dtype_policy("mixed_float16")
    for name, settings, batches in [
        ("resnet20", {"image_size": 8}, images()),
        ("transformer_tiny", {}, sentences()),
        ("jasper_tiny", {}, clips(64)),
    ]:
        config, model = store_run(runs / name, name, **settings)
        export_run(config, folder / name)
        expect(name, model, batches)
    for name, model, batches in [
        ("routes", every_convolution_route(), images(channels=128)),
        ("deepspeech", kp.models.create("deepspeech2_small", features=8, width=0.02), clips(8)),
    ]:
        trained(model).export(folder / name, verbose=False)
        expect(name, model, batches)

    # The command, on the last run, in a precision that is not the run's.
    command = [sys.executable, "-m", "kerasperf", "export", f"--results_dir={config.results_dir}"]
    done = finish(start([*command, f"--output={folder / 'widened'}", "--precision=float32"]))
    assert (done.returncode, done.stdout) == (0, f"{folder / 'widened'}\n"), done.stderr
    keras.config.set_dtype_policy("float32")
    wide = kp.models.create("jasper_tiny")
    wide.load_weights(runs / "jasper_tiny" / record.MODEL)
    expect("widened", wide, clips(64))

    script = Path(__file__).parent / "scripts" / "plain_tensorflow.py"
    done = subprocess.run([sys.executable, script, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "custom gradients" not in done.stderr
    return folder, expected


@pytest.mark.parametrize(
    "name", ["resnet20", "transformer_tiny", "jasper_tiny", "routes", "deepspeech", "widened"]
)
def test_plain_tensorflow_gives_the_same_outputs_at_any_batch_size_and_length(exports, name):
    folder, expected = exports
    for number, wanted in enumerate(expected[name]):
        found = np.load(folder / f"{name}.{number}.npy")
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        spread = np.ptp(wanted[np.float32(wanted) > -1e8])  # a clip's padding is marked by -1e9
        tolerance = 1e-5 if name == "widened" else 3e-3  # float16 rounds in 1e-3
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * spread, equal_nan=False)


def test_the_classes_vocabulary_and_alphabet_go_along(exports):
    extras = {path.name: path for path in exports[0].glob("*/assets.extra/*")}
    assert set(extras) == {"export.json", "images.json", "vocabulary.model", "speech.json"}
    assert len(json.loads(extras["images.json"].read_text())["classes"]) == 10


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, capsys, monkeypatch):
    config, _ = store_run(tmp_path / "run", "jasper_tiny", precision="float32")
    before = sorted(tmp_path.rglob("*"))
    for taken in (tmp_path / "run", tmp_path / "run" / record.MODEL):
        assert main(["export", f"--results_dir={tmp_path / 'run'}", f"--output={taken}"]) == 2
        assert "is not a new or empty folder" in capsys.readouterr().err
    assert main(["export"]) == 2 and "Give --results_dir" in capsys.readouterr().err

    def fill_the_disk(*_, **__):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(tf.saved_model, "save", fill_the_disk)
    with pytest.raises(kp.InputError, match="out: cannot write there: No space"):
        export_run(config, tmp_path / "out")
    assert sorted(tmp_path.rglob("*")) == before
