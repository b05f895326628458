"""Each export's example runs with only its requirements installed, and answers as `predict`."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf
from jobs import finish, start
from packaging.requirements import Requirement
from PIL import Image
from untrained_runs import store_run

import kerasperf as kp
from kerasperf.cli.main import main
from kerasperf.data.images.transform import ImageTransform
from kerasperf.data.speech import Alphabet, Features
from kerasperf.data.text.vocabulary import UNK, Vocabulary
from kerasperf.exports import conversion, images, speech, translation
from kerasperf.exports.formats import FORMATS
from kerasperf.models import image_parts
from kerasperf.models.deepspeech import DeepSpeech2
from kerasperf.models.gnmt import GNMT
from kerasperf.models.jasper import Jasper
from kerasperf.models.transformer import Transformer
from kerasperf.runs import stored
from kerasperf.runs.export import export_run

pytestmark = pytest.mark.integration

BLOCKS = [(5, 16, 0), (3, 16, 0, 2), (4, 16, 0, 1, 3)]  # with a stride, a residual, a dilation
CONVERTED = ["onnx", "litert"]


def environment_for(export):
    """The Python of a new environment, with links to the export's requirements and to theirs."""
    folder = export.with_name(f"{export.name}-environment")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    wanted = (export / "requirements.txt").read_text().split()
    for name in wanted:
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            applies = not needed.marker or needed.marker.evaluate({"extra": ""})
            if applies and needed.name not in (*wanted, "keras", "keras-nightly"):
                wanted.append(needed.name)
    assert not [*site.glob("*keras*")]
    return folder / "bin" / "python"


def run_example(export, arguments=(), text=""):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [environment_for(export), export / "example.py", *arguments]
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines()


def one_block(resnet):
    first = {"data_format": "channels_first"}
    x = kp.layers.Conv2D(32, 3, strides=2, margin=1, **first)(resnet.input)
    x = kp.layers.BatchNormalization(axis=1, relu=True)(x)
    return keras.Model(resnet.input, image_parts.logits(x, 10, **first))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A run, files of many kinds, and what `predict` prints for them."""
    folder = tmp_path_factory.mktemp("pictures")
    settings = {"image_size": 8, "eval_crop_fraction": 0.8, "data_format": "channels_first"}
    config, model = store_run(
        folder / "run", "resnet20", one_block, precision="float32", **settings
    )
    (files := folder / "files").mkdir()
    rng = np.random.default_rng(0)

    def picture(width, height):
        return Image.fromarray(rng.integers(0, 256, (3, 3, 3), np.uint8)).resize((width, height))

    turned = Image.Exif()
    turned[0x0112] = 6
    picture(20, 30).save(files / "plain.jpg")
    picture(160, 240).save(files / "large.jpg")
    picture(130, 90).save(files / "turned.jpg", exif=turned)
    picture(5, 3).convert("P").save(files / "small.png", transparency=0)
    picture(41, 17).convert("RGBA").save(files / "clear.webp", lossless=True)
    Image.fromarray(np.uint16(picture(9, 9).convert("L")) * 257).save(files / "deep.png")
    # A head that tells these files apart.
    (batch,) = kp.data.images.images_to_predict(
        files, ImageTransform(8, "none", 0.8, data_format="channels_first"), 10
    )
    seen = keras.Model(model.input, model.layers[-1].input)(batch.images).numpy()
    kernel = np.linalg.pinv(seen - seen.mean(0), 1e-4) @ np.eye(len(seen), 10) * 2
    model.layers[-1].set_weights([kernel, -seen.mean(0) @ kernel])
    model.save(folder / "run" / "model.keras")
    return config, [line.split("\t") for line in stored.predict(config, str(files))]


@pytest.mark.parametrize("format", FORMATS)
def test_image_files_become_class_names(pictures, format, tmp_path):
    config, wanted = pictures
    assert len({name for _, name, _ in wanted}) == len(wanted) == 6
    export_run(config, tmp_path / "out", format=format)
    found = [line.split("\t") for line in run_example(tmp_path / "out", [w[0] for w in wanted])]
    assert [row[:2] for row in found] == [row[:2] for row in wanted]
    chances = [[float(row[2]) for row in rows] for rows in (found, wanted)]
    np.testing.assert_allclose(*chances, atol=2e-3)


@pytest.mark.parametrize(
    "format, beam_size", [("saved_model", 1), ("onnx", 1), ("litert", 1), ("onnx", 3)]
)
def test_recordings_become_transcripts(format, beam_size, tmp_path):
    settings = {"precision": "float32", "beam_size": beam_size}
    config, _ = store_run(tmp_path / "run", "jasper_tiny", lambda _: Jasper(BLOCKS), **settings)
    (files := tmp_path / "files").mkdir()
    rng = np.random.default_rng(0)
    soundfile.write(files / "a.wav", rng.uniform(-0.1, 0.1, 5000), 16_000)
    soundfile.write(files / "b.flac", rng.uniform(-1, 1, (9000, 2)), 44_100)
    soundfile.write(files / "c.wav", np.zeros(100), 8000)
    wanted = list(stored.predict(config, str(files)))
    assert len(wanted[0].split("\t")[1]) > 1
    export_run(config, tmp_path / "out", format=format)
    assert run_example(tmp_path / "out", sorted(files.iterdir())) == wanted


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    """A run, a text as people save it, and what `predict` prints for it."""
    folder = tmp_path_factory.mktemp("sentences")
    settings = {"precision": "float32", "max_length": 12, "beam_size": 2}
    config, _ = store_run(
        folder / "run",
        "transformer_tiny",
        lambda usual: Transformer(usual.vocabulary_size, 32, 8, 2, 1, sharing="none"),
        **settings,
    )
    text = "\ufeffa red dog\r\n\r\n  ro\u0308ter\tHu\ufeffnd?\r\n" + "a dog. ein roter Hund. " * 2
    (folder / "text").write_bytes(text.encode())
    return config, text, list(stored.predict(config, str(folder / "text")))


@pytest.mark.parametrize("format", FORMATS)
def test_text_becomes_its_translation(sentences, format, tmp_path):
    config, text, wanted = sentences
    assert len(set(wanted)) == 4 and wanted[1] == ""
    export_run(config, tmp_path / "out", format=format)
    assert run_example(tmp_path / "out", text=text) == wanted


@pytest.mark.parametrize("format", ["litert", pytest.param("onnx", marks=pytest.mark.slow)])
def test_gnmt_is_converted_with_its_search(format, tmp_path):
    vocabulary = Vocabulary.train([("a red dog", "ein roter Hund")], 30)
    model, rng = GNMT(vocabulary.size, 8, 2, sharing="none"), np.random.default_rng(0)
    model.set_weights([rng.normal(0, 1, w.shape) for w in model.get_weights()])
    search = kp.models.BeamSearch(model, 2)
    conversion.convert(translation.pipeline(model, search, vocabulary, 20), format, tmp_path)
    predict = importlib.import_module(f"kerasperf.exports.shipped.run_{format}").load(tmp_path)
    sources = vocabulary.encode(["ein roter Hund", "a"])
    for source, wanted in zip(sources, search(sources), strict=True):
        (found,) = predict(pieces=np.int32([source[1:-1]]))["translations"]
        assert found[found >= 0].tolist() == [i for i in wanted if i >= UNK] != []


def classifier(*layers):
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers, keras.layers.Flatten()])
    names = list(map(str, range(model.output_shape[1])))
    return images.pipeline(model, ImageTransform(size=8), names, portable=True)


@pytest.mark.parametrize("format", CONVERTED)
def test_recurrent_dilated_and_stock_layers_are_converted(format, tmp_path):
    model = DeepSpeech2(1, 4, "BCFT", features=8, width=0.5)
    acoustic = speech.pipeline(model, Features(size=8), Alphabet(), 1, portable=True)
    convolutions = classifier(
        kp.layers.Conv2D(8, 3, dilation_rate=2, padding="same"),
        keras.layers.Normalization(mean=1, variance=2),
        keras.layers.Conv2D(4, 3, groups=2, activation="gelu"),
        keras.layers.RandomFlip(),
        kp.layers.MaxPooling2D(3, 2, margin=1),
        keras.layers.Reshape((9, 4)),
        keras.layers.LSTM(5),
    )
    runtime = importlib.import_module(f"kerasperf.exports.shipped.run_{format}")
    rng = np.random.default_rng(0)
    for pipeline, name, inputs in [
        (acoustic, "logits", {"waveform": rng.standard_normal(3000, np.float32)}),
        (convolutions, "probabilities", {"pixels": rng.integers(0, 256, (1, 9, 20, 3), np.uint8)}),
    ]:
        conversion.convert(pipeline, format, tmp_path)
        wanted = pipeline.predict(*map(tf.constant, inputs.values()))[name]
        np.testing.assert_allclose(runtime.load(tmp_path)(**inputs)[name], wanted, atol=1e-4)


@pytest.mark.parametrize("format", CONVERTED)
def test_an_op_that_a_format_lacks_is_named(format, tmp_path, capfd):
    pipeline = classifier(keras.layers.Dense(8), keras.layers.Lambda(tf.linalg.cholesky))
    with pytest.raises(
        kp.InputError, match="it lacks Cholesky. Export it with --format=saved_model"
    ):
        conversion.convert(pipeline, format, tmp_path)
    assert "Cholesky" not in capfd.readouterr().err


def test_a_conversion_that_computes_something_else_is_refused(tmp_path, monkeypatch):
    conversion.convert(classifier(keras.layers.Dense(1)), "onnx", tmp_path)
    other = (tmp_path / "model.onnx").read_bytes()
    monkeypatch.setitem(conversion._CONVERTERS, "onnx", lambda _: other)
    with pytest.raises(kp.InputError, match="`probabilities` come out wrong"):
        conversion.convert(classifier(keras.layers.Dense(1)), "onnx", tmp_path)


@pytest.mark.parametrize("format, module", [("onnx", "tf2onnx"), ("litert", "ai_edge_litert")])
def test_a_missing_converter_gives_its_install_command(
    pictures, format, module, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(kp.InputError, match=rf'pip install "\.\[{format}\]"'):
        export_run(pictures[0], tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())


def test_flags_that_would_be_ignored_are_refused(pictures, capsys):
    command = ["export", f"--results_dir={pictures[0].results_dir}"]
    for flags, cause in [
        (["--format=onnx", "--precision=mixed_float16"], "ONNX is in float32"),
        (["--beam_size=2"], "does not apply to resnet20"),
        (["--format=tflite"], "saved_model, onnx, litert"),
    ]:
        assert main([*command, *flags]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_float16_run_of_jax_goes_to_onnx(tmp_path):
    data = Path(__file__).parents[1] / "tasks/stored_runs/format-1/classification/data"
    shutil.copytree(data, tmp_path / "data")
    printed = []
    for arguments in (
        ["train", "--model=resnet20", f"--data_dir={tmp_path}/data", "--steps=2", "--batch_size=4"],
        ["predict", f"--input={tmp_path}/data/val"],
        ["export", "--format=onnx"],
    ):
        command = [sys.executable, "-m", "kerasperf", *arguments, f"--results_dir={tmp_path}/run"]
        done = finish(start(["env", "KERAS_BACKEND=jax", *command]))
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout.splitlines())
    wanted = [line.split("\t") for line in printed[1]]
    assert printed[2] == [f"{tmp_path}/run/onnx"]
    found = run_example(tmp_path / "run" / "onnx", [row[0] for row in wanted])
    for line, (path, name, chance) in zip(found, wanted, strict=True):
        assert line.split("\t")[:2] == [path, name]
        assert float(line.split("\t")[2]) == pytest.approx(float(chance), abs=0.01)
