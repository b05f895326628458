"""Files as encoders, streams and `cat` leave them, against libsndfile or the encoded signal."""

import av
import numpy as np
import pytest
import soundfile

from kerasperf.data.speech import audio, joined
from kerasperf.data.speech.audio import BrokenAudio

RATE = 48000
TIME = np.arange(4 * RATE + 321) / RATE
SWEEP = (0.4 * np.sin(2 * np.pi * (200 + 100 * TIME) * TIME)).astype("float32")
ENCODED = {
    "m4a": ("ipod", "aac", {}),
    "webm": ("webm", "libopus", {}),
    "recorded webm": ("webm", "libopus", {"live": "1"}),
    "mp3": ("mp3", "libmp3lame", {}),
    "opus": ("ogg", "libopus", {}),
}
WRITTEN = {"wav": "PCM_16", "flac": "PCM_16", "ogg": "VORBIS"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for name, (format, codec, options) in ENCODED.items():
        with av.open(str(folder / name), "w", format, options) as container:
            stream = container.add_stream(codec, RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(SWEEP[None], "flt", "mono")
            frame.rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    for name, subtype in WRITTEN.items():
        soundfile.write(folder / name, SWEEP, RATE, subtype, format=name)
    return folder


def whole(path, rate=RATE):
    return audio.decode(str(path), audio.read_header(str(path)), rate)


def distance(signal, expected):
    return np.sqrt(np.mean((signal - expected) ** 2))


@pytest.mark.parametrize("name", [*ENCODED, *WRITTEN])
def test_the_whole_and_each_part_are_what_was_encoded(files, name):
    signal, span = whole(files / name), audio.read_header(str(files / name))
    assert len(signal) == len(SWEEP) and distance(signal, SWEEP) < 0.03
    for start in (1000, 72001, 150_000):
        part = audio.decode(str(files / name), span._replace(start=start, samples=9000), RATE)
        slack = 48 * ("webm" in name)  # its times are in milliseconds
        near = (signal[at : at + 9000] for at in range(start - slack, start + slack + 1))
        assert min(distance(part, expected) for expected in near) < 0.005


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
@pytest.mark.parametrize(
    ("format", "subtype"),
    [
        *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_24", "ALAW", "MS_ADPCM")),
        *(("OGG", subtype) for subtype in ("VORBIS", "OPUS")),
        ("MP3", "MPEG_LAYER_III"),
        ("CAF", "ALAC_16"),
    ],
)
def test_lengths_and_rates_are_libsndfiles(tmp_path, format, subtype, rate):
    """A run's record has a digest of them, and must resume on the same files."""
    for samples in (2001, 30011):
        soundfile.write(path := tmp_path / "clip", SWEEP[:samples], rate, subtype, format=format)
        info = soundfile.info(path)
        assert audio.read_header(str(path))[:3] == (0, info.frames, info.samplerate)


def test_lossless_samples_are_libsndfiles(tmp_path):
    noise = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    for format, subtype in [("WAV", "PCM_U8"), ("WAV", "PCM_16"), ("FLAC", "PCM_24")]:
        soundfile.write(path := tmp_path / "clip", noise, 8000, subtype, format=format)
        expected = soundfile.read(path, dtype="float32")[0]
        np.testing.assert_array_equal(whole(path, 8000), expected.mean(axis=1))


@pytest.mark.parametrize("loud_part", [slice(0, RATE), slice(RATE, None)])
def test_an_mp3_with_no_xing_header_is_read_whole(tmp_path, loud_part):
    signal = SWEEP.copy()
    signal[loud_part] = np.random.default_rng(0).uniform(-0.5, 0.5, len(signal[loud_part]))
    soundfile.write(path := tmp_path / "a.mp3", signal, RATE, bitrate_mode="VARIABLE")
    expected, data = whole(path), path.read_bytes()
    path.write_bytes(data[data.index(data[:2], 4) :])  # from its second frame on
    assert b"Xing" in data[:40] and b"Xing" not in path.read_bytes()[:40]
    delay = 1105  # the encoder's, which only that header tells
    np.testing.assert_allclose(whole(path)[delay : delay + len(signal)], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["mp3", "ogg", "opus"])
@pytest.mark.parametrize("count", [2, 6])
def test_joined_files_are_read_whole(files, tmp_path, name, count):
    (path := tmp_path / "joined").write_bytes((files / name).read_bytes() * count)
    signal, span = whole(path), audio.read_header(str(path))
    assert 0 <= len(signal) - count * len(SWEEP) < count * 0.1 * RATE
    last = np.correlate(signal[-RATE:], SWEEP[-RATE // 2 : -RATE // 2 + 2000]).max()
    assert last > 0.9 * np.sum(SWEEP[:2000] ** 2)
    part = audio.decode(str(path), span._replace(start=6 * RATE, samples=9000), RATE)
    assert distance(part, signal[6 * RATE :][:9000]) < 0.005


@pytest.mark.parametrize("last_tag", [b"", b"TAG" + bytes(125)], ids=["ID3v2", "both"])
def test_a_picture_between_joined_mp3s_is_no_sound(files, tmp_path, last_tag):
    tag = b"ID3\3\0\0\0\4\0\0" + np.random.default_rng(0).bytes(4 << 14)
    (path := tmp_path / "a.mp3").write_bytes((tag + (files / "mp3").read_bytes() + last_tag) * 2)
    signal = whole(path)
    assert np.sum(signal**2) == pytest.approx(2 * np.sum(whole(files / "mp3") ** 2), rel=0.01)
    assert len(signal) / RATE < 2 * TIME[-1] + 1


@pytest.mark.parametrize("name", ["flac", "m4a", "webm", "recorded webm", "ogg", "opus"])
def test_joined_files_give_each_ones_samples(files, tmp_path, monkeypatch, name):
    data, one = (files / name).read_bytes(), whole(files / name)
    (path := tmp_path / "joined").write_bytes(data * 3)
    for past in (-2, 0, 2, 6):  # a mark at the edge of what is read at once
        monkeypatch.setattr(joined, "_BLOCK_BYTES", len(data) + past)
        assert (span := audio.read_header(str(path))).samples == 3 * len(one)
    np.testing.assert_array_equal(whole(path), np.tile(one, 3))
    across = audio.decode(str(path), span._replace(start=2 * len(one) - 500, samples=9000), RATE)
    slack = 48 * ("webm" in name)
    assert distance(across[500:], one[:8500]) == 0
    assert slack or distance(across[:500], one[-500:]) < 0.005


@pytest.mark.parametrize("format", ["FLAC", "OGG", "CAF", "W64"])
def test_joined_files_may_differ_in_rate_and_channels(tmp_path, format):
    soundfile.write(first := tmp_path / "first", SWEEP, RATE, format=format)
    path = tmp_path / "second"
    soundfile.write(path, np.stack([SWEEP[::3]] * 2, 1), RATE // 3, format=format)
    expected = np.concatenate([whole(first), whole(path)])
    path.write_bytes(first.read_bytes() + path.read_bytes())
    np.testing.assert_allclose(whole(path), expected, atol=1e-6)


@pytest.mark.parametrize("format", ["AIFF", "AU", "NIST", "RF64"])
def test_joined_uncompressed_files_are_not_read_in_part(tmp_path, format):
    soundfile.write(path := tmp_path / "clip", SWEEP[:RATE], RATE, "PCM_16", format=format)
    assert len(whole(path)) == RATE
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(BrokenAudio, match="several files end to end"):
        whole(path)


def test_joined_wavs_are_not_read_in_part(files, tmp_path):
    (tmp_path / "a.wav").write_bytes((files / "wav").read_bytes() * 2)
    with pytest.raises(BrokenAudio, match="several WAV files"):
        whole(tmp_path / "a.wav")


def test_joined_mp3s_may_differ_in_rate_and_channels(files, tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", np.stack([SWEEP[::3]] * 2, 1), RATE // 3)
    path.write_bytes((files / "mp3").read_bytes() + path.read_bytes())
    assert len(whole(path)) / RATE == pytest.approx(2 * TIME[-1], abs=0.2)


@pytest.mark.parametrize("name", ["mp3", "webm", "m4a", "flac", "wav"])
def test_a_file_that_is_cut_short_is_broken(files, tmp_path, name):
    data = (files / name).read_bytes()
    (tmp_path / "cut").write_bytes(data[: len(data) // 2])
    with pytest.raises(BrokenAudio, match="cut short|cannot be read"):
        whole(tmp_path / "cut")


def test_a_playlist_is_not_followed(files, tmp_path, monkeypatch):
    monkeypatch.chdir(files)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile wav\n")
    with pytest.raises(BrokenAudio, match="cannot be read as audio"):
        audio.read_header(str(tmp_path / "list.wav"))
