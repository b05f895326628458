import json
import os
import sys

import numpy as np
import psutil
import pytest
import soundfile
from audio_files import write_corpus

from kerasperf.data.speech import Recordings
from kerasperf.runtime.errors import InputError


def tone(rate, hertz=440, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def listed(folder, *items):
    items = [{"audio_filepath": item} if isinstance(item, str) else item for item in items]
    (folder / "m.jsonl").write_text("\n".join(json.dumps({"text": "a", **i}) for i in items))
    return Recordings(folder / "m.jsonl")


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "error"),
    [
        ("WAV", "PCM_U8", 8000, 0.02),
        ("WAV", "ULAW", 8000, 0.02),
        ("WAV", "PCM_16", 16000, 1e-3),
        ("WAVEX", "PCM_24", 44100, 1e-3),
        ("WAV", "FLOAT", 96000, 1e-3),
        ("FLAC", "PCM_24", 22050, 1e-3),
        ("AIFF", "PCM_32", 32000, 1e-3),
        ("NIST", "PCM_16", 16000, 1e-3),
        ("OGG", "VORBIS", 48000, 0.05),
        ("OGG", "OPUS", 48000, 0.05),
        ("MP3", "MPEG_LAYER_III", 44100, 0.05),
    ],
)
def test_any_format_under_any_name_is_mixed_down_and_resampled(
    tmp_path, kind, subtype, rate, error
):
    channels = np.stack([tone(rate, 440), tone(rate, 700)], axis=1)
    soundfile.write(tmp_path / "clip.raw", channels, rate, subtype, format=kind)
    signal = listed(tmp_path, "clip.raw").signal(0, 16000)
    expected = (tone(16000, 440) + tone(16000, 700)) / 2
    assert signal.dtype == np.float32 and signal.shape == expected.shape
    np.testing.assert_allclose(signal[400:-400], expected[400:-400], atol=error)


def test_resampling_does_not_alias(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(48000, 11000), 48000, "FLOAT")
    assert np.abs(listed(tmp_path, "a.wav").signal(0, 16000)[400:-400]).max() < 1e-4


def test_one_error_names_every_bad_file_with_its_line(tmp_path):
    soundfile.write(tmp_path / "good.wav", tone(8000), 8000)
    soundfile.write(tmp_path / "slow.wav", tone(8000), 1)
    soundfile.write(tmp_path / "wide.wav", np.zeros((10, 65)), 8000)
    for kind in ("wav", "aiff", "au"):
        soundfile.write(tmp_path / f"cut.{kind}", tone(8000), 8000)
        os.truncate(tmp_path / f"cut.{kind}", 3000)
    (tmp_path / "text.wav").write_text("<html>Not found</html>")
    (tmp_path / "empty.wav").touch()
    os.mkfifo(tmp_path / "pipe.wav")
    causes = {
        "absent.wav": "it does not exist",
        "slow.wav": "its rate is 1 Hz",
        "wide.wav": "it has 65 channels",
        **dict.fromkeys(["cut.wav", "cut.aiff", "cut.au"], "it is cut short"),
        "text.wav": "it cannot be read as audio",
        "empty.wav": "it is empty",
        "pipe.wav": "it is not a regular file",
        "nul\0.wav": "it cannot be opened",
    }
    descriptors = psutil.Process().num_fds()
    with pytest.raises(InputError, match="10 of 11 clips") as caught:
        listed(tmp_path, "good.wav", *causes)
    assert psutil.Process().num_fds() <= descriptors
    for line, (name, cause) in enumerate(causes.items(), 2):
        assert f"m.jsonl, line {line}: {tmp_path / name}: {cause}" in str(caught.value)


def test_a_wav_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    content = bytearray((tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(content)
    assert listed(tmp_path, "a.wav").seconds.tolist() == [0.5]


def test_the_check_decodes_nothing_and_a_broken_body_is_named_later(tmp_path):
    soundfile.write(tmp_path / "cut.flac", np.random.default_rng(0).uniform(-1, 1, 40000), 8000)
    os.truncate(tmp_path / "cut.flac", 30000)
    soundfile.write(tmp_path / "nan.wav", np.full(800, np.nan), 8000, "FLOAT")
    clips = listed(tmp_path, "cut.flac", "nan.wav")
    with pytest.raises(InputError, match="line 1: .*cut.flac"):
        clips.signal(0, 16000)
    with pytest.raises(InputError, match="line 2: .*nan.wav: .*not finite"):
        clips.signal(1, 16000)


def test_offsets_select_parts_of_a_file(tmp_path, capsys):
    ramp = np.arange(16000, dtype="float32") / 2**15
    for name in ("long.flac", "whole.flac"):
        soundfile.write(tmp_path / name, ramp, 8000)
    long = {"audio_filepath": "long.flac"}
    clips = listed(
        tmp_path,
        {**long, "duration": 0.5},
        {**long, "offset": 0.5, "duration": 0.25},
        {**long, "offset": 1.5},
        {**long, "offset": 1.75, "duration": 0.26},
        {"audio_filepath": "whole.flac", "duration": 1},
    )
    parts = [ramp[:4000], ramp[4000:6000], ramp[12000:], ramp[14000:], ramp]
    for clip, part in enumerate(parts):
        np.testing.assert_array_equal(clips.signal(clip, 8000), part)
    assert "differ from their `duration`" in capsys.readouterr().err
    for beyond in ({"offset": 2.05}, {"offset": 1, "duration": 2}):
        with pytest.raises(InputError, match="line 1: .*it is 2.00 s long"):
            listed(tmp_path, {**long, **beyond})


def test_the_digest_follows_the_data_and_not_its_folder(tmp_path):
    texts = {"a": ["one", "two"], "b": ["one", "two"], "c": ["one", "six"]}
    a, b, c = (Recordings(write_corpus(tmp_path / n, t)).digest for n, t in texts.items())
    assert a == b != c


@pytest.mark.parametrize("module", ["av", "soxr"])
def test_a_missing_library_gives_the_install_command(tmp_path, monkeypatch, module):
    manifest = write_corpus(tmp_path, ["one"])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'`{module}`.*pip install ".\[speech\]"'):
        Recordings(manifest)
