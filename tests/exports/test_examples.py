"""The examples read files as `predict` does, and users' own models answer as they do there."""

import io
import json
import runpy
import sys
import types

import av
import numpy as np
import own_models
import pytest
import soundfile
import tensorflow as tf
from keras import layers
from PIL import Image

import kerasperf as kp
from kerasperf.analysis import record
from kerasperf.data.images import pixels
from kerasperf.data.speech import audio
from kerasperf.exports import shipped
from kerasperf.exports.formats import FORMATS
from kerasperf.models import sources
from kerasperf.runs import presets, stored
from kerasperf.runs.export import export_run

RNG = np.random.default_rng(0)


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Gives a shipped file's names, with these settings and no model."""

    def load(name, **settings):
        monkeypatch.setitem(sys.modules, "runtime", types.SimpleNamespace(load=lambda _: None))
        (tmp_path / "assets.extra").mkdir()
        (tmp_path / "assets.extra/export.json").write_text(json.dumps(settings))
        (tmp_path / "example.py").symlink_to(f"{shipped.__path__[0]}/{name}.py")
        return runpy.run_path(str(tmp_path / "example.py"))

    return load


def encode(path, codec, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        stream.bit_rate = 32_000
        frame = av.AudioFrame.from_ndarray(RNG.random((1, 9001), np.float32) - 0.5, "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


def test_a_recording_is_read_as_predict_reads_it(example, tmp_path):
    transcribe = example("transcribe", rate=16_000)
    assert transcribe["ONLY_AUDIO"].items() <= audio._OPTIONS.items()
    (files := tmp_path / "files").mkdir()
    for name, codec, rate in [
        *[("a.m4a", "aac", 16_000), ("b.m4a", "aac", 44_100), ("c.aac", "aac", 16_000)],
        *[("d.webm", "libopus", 48_000), ("e.opus", "libopus", 16_000)],
        *[("f.wma", "wmav2", 16_000), ("g.m4a", "alac", 8_000)],
    ]:
        encode(files / name, codec, rate)
    one, other = (encode(files / f"{rate}.mp3", "libmp3lame", rate) for rate in (16_000, 44_100))
    (files / "twice.mp3").write_bytes(one + one)
    (files / "joined.mp3").write_bytes(one + other)
    for name, subtype in [("h.ogg", "VORBIS"), ("i.wav", "PCM_U8"), ("j.flac", "PCM_24")]:
        soundfile.write(files / name, RNG.uniform(-0.5, 0.5, (9001, 2)), 22_050, subtype)
    soundfile.write(files / "empty.wav", np.zeros(0), 8000)
    with soundfile.SoundFile(tagged := files / "tagged.wav", "w", 8000, 1) as file:
        file.title = "title"
        file.write(RNG.uniform(-0.5, 0.5, 900))
    tagged.write_bytes(tagged.read_bytes().replace(b"title", b"titl\xe9"))

    for path in map(str, sorted(files.iterdir())):
        found, rate = transcribe["read"](path)
        wanted = audio.decode(path, audio.read_header(path), 16_000)
        assert rate == 16_000
        if path.endswith(("twice.mp3", "joined.mp3", ".wma")):  # `predict` estimates their ends
            assert len(found) == pytest.approx(len(wanted), abs=audio.SLACK_SECONDS * rate)
            found, wanted = found[: len(wanted) - 1700], wanted[:-1700]
        np.testing.assert_allclose(found, wanted, atol=1e-5, err_msg=path)
    with pytest.raises(ValueError, match="one channel"):
        transcribe["transcribe"](np.zeros((900, 2)), 8000)


def test_only_sound_exif_turns_an_image(example):
    decode = example("classify_pixels", least_side=9)["decode"]
    image = Image.fromarray(RNG.integers(0, 256, (6, 9, 3), np.uint8))

    def saved(kind, **metadata):
        image.save(file := io.BytesIO(), kind, **metadata)
        return file.getvalue()

    for kind, metadata in [
        ("PNG", {"exif": b"Exif\0\0not the header"}),
        ("WEBP", {"exif": b"not the header"}),
        ("JPEG", {"xmp": b'<x tiff:Orientation="6"/>'}),
    ]:
        wanted = pixels.decode(saved(kind), 9)
        np.testing.assert_array_equal(decode(saved(kind, **metadata)), wanted)


def config_of(model, **settings):
    named = sources.Named(model)
    return presets.configure(named, task="classification", precision="float32", **settings)


def grey_and_oblong():
    return own_models.stack(layers.Flatten(), layers.Dense(1, "sigmoid"), shape=(8, 5))


def of_any_size():
    return own_models.stack(
        layers.GlobalAveragePooling2D(), layers.Softmax(), shape=(None, None, 3)
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    "make, settings",
    [(grey_and_oblong, {"pixel_scale": "0..1"}), (of_any_size, {"pixel_scale": "caffe"})],
)
def test_a_user_s_model_answers_as_in_predict(make, settings, tmp_path, monkeypatch, capsys):
    make().save(tmp_path / "model.keras")
    names = ["caf\u00e9\t\U0001f600", "two\nlines \udce9", '"\\'][: 2 + (make is of_any_size)]
    transform = {"size": 8, "augmentation": "none", "eval_crop_fraction": 1.0}
    record.write_json(tmp_path / "images.json", {"classes": names, "transform": transform})
    (files := tmp_path / "files").mkdir()
    for number, colour in enumerate([(125, 116, 104), (123, 118, 103), (124, 116, 106)]):
        noise = RNG.integers(-20, 21, (11, 14, 3))
        Image.fromarray(np.uint8(noise + colour)).save(files / f"{number}\t.png")
    config = config_of(str(tmp_path / "model.keras"), **settings)
    wanted = [line.split("\t") for line in stored.predict(config, str(files))]
    monkeypatch.setattr(sys, "argv", ["example.py", *map(str, sorted(files.iterdir()))])
    for format in FORMATS:
        export_run(config, tmp_path / format, format=format)
        runtime = runpy.run_path(str(tmp_path / format / "runtime.py"))
        monkeypatch.setitem(sys.modules, "runtime", types.SimpleNamespace(**runtime))
        capsys.readouterr()
        runpy.run_path(str(tmp_path / format / "example.py"), run_name="__main__")
        found = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
        assert [row[:2] for row in found] == [row[:2] for row in wanted]
        chances = [[float(row[2]) for row in rows] for rows in (found, wanted)]
        np.testing.assert_allclose(*chances, atol=2e-4)
    assert make is grey_and_oblong or len({row[1] for row in wanted}) == 3


def calling_python():
    def doubled(x):
        return tf.ensure_shape(tf.numpy_function(lambda v: 2 * v, [x], x.dtype), x.shape)

    return own_models.stack(layers.Lambda(doubled, (8, 8, 3)), layers.Flatten())


def counting_on_its_batch():
    return own_models.stack(layers.Lambda(lambda x: tf.reshape(x, [x.shape[0], 192]), (192,)))


@pytest.mark.integration
@pytest.mark.parametrize(
    "function, format, cause",
    [
        ("calling_python", "saved_model", "whose Python code no export can hold"),
        ("counting_on_its_batch", "saved_model", r"cannot be exported.*a batch of any size"),
        ("counting_on_its_batch", "onnx", r"test_examples\.py, line \d+.*a batch of any size"),
    ],
)
def test_a_model_that_no_server_could_run_is_refused(function, format, cause, tmp_path):
    config = config_of(f"{__name__}:{function}", pixel_scale="0..1")
    with pytest.raises(kp.InputError, match=cause):
        export_run(config, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())
