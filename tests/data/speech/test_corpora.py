"""Each layout that speech is published in gives what a plain manifest of the same clips gives."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pytest
import soundfile
from audio_files import spoken, write_clip, write_corpus

from kerasperf import InputError
from kerasperf.data import tables
from kerasperf.data.speech import Recordings, manifests

TEXTS = ['"It is late, he said.', '"Good" day.', '"Go home.', 'He said "no"']
RAMP = np.arange(24000, dtype="float32") / 2**15


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Recordings(write_corpus(tmp_path_factory.mktemp("plain"), TEXTS)).digest


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def texts_of(clips):
    return [clips.text(clip) for clip in range(len(clips))]


def test_common_voice(tmp_path, plain, capsys):
    folder = tmp_path / "cv-corpus-17.0/en"
    (folder / "clips").mkdir(parents=True)
    rows = []
    for number, text in enumerate(TEXTS):
        soundfile.write(folder / f"clips/{number}.mp3", spoken(text), 8000)
        rows.append(f"abc\t{number}.mp3\tf00\t{text}\t\t2\t0\t\t\t\t\ten\t")
    header = "client_id path sentence_id sentence sentence_domain up_votes down_votes age gender"
    header = f"{header} accents variant locale segment".replace(" ", "\t")
    for name, own in {"train": rows, "dev": rows[1:2], "test": rows[3:], "other": []}.items():
        write_lines(folder / f"{name}.tsv", [header, *own])
    for path in (folder / "train.tsv", folder, tmp_path):
        assert Recordings(path).digest == plain
    assert texts_of(Recordings(folder, held_out=True)) == TEXTS[1:2]
    said = capsys.readouterr().err
    assert "For scoring, it is read from dev.tsv" in said and "all of its clips" not in said
    (folder / "train.tsv").unlink()
    with pytest.raises(InputError, match="has no train.tsv"):
        Recordings(folder)


@pytest.mark.parametrize("row", ["LJ-{0}|In 1850|{1}", "LJ-{0}|{1}", "wavs/LJ-{0}.wav|{1}||"])
def test_ljspeech(tmp_path, plain, row, capsys):
    for number, text in enumerate(TEXTS):
        write_clip(tmp_path / f"LJSpeech-1.1/wavs/LJ-{number}.wav", text)
    rows = [row.format(*numbered) for numbered in enumerate(TEXTS)]
    table = write_lines(tmp_path / "LJSpeech-1.1/metadata.csv", rows)
    assert Recordings(tmp_path).digest == Recordings(table).digest == plain
    assert Recordings(tmp_path / "LJSpeech-1.1", held_out=True).digest == plain
    assert "all of its clips are scored" in capsys.readouterr().err
    assert Recordings(table, columns="1,2").text(0) == rows[0].split("|")[1]


def test_librispeech_keeps_its_splits_apart(tmp_path):
    subsets = ["train-clean-100", "train-other-500", "dev-clean", "test-clean"]
    for subset, text in zip(subsets, ["a", "b", "c", "d"], strict=True):
        write_corpus(tmp_path / "LibriSpeech" / subset, [text], "librispeech")
    write_lines(tmp_path / "LibriSpeech/SPEAKERS.TXT", ["; readers"])
    assert texts_of(Recordings(tmp_path)) == ["A", "B"]
    assert texts_of(Recordings(tmp_path, held_out=True)) == ["C"]
    assert texts_of(Recordings(tmp_path / "LibriSpeech/test-clean")) == ["D"]


@pytest.mark.parametrize(
    "source",
    [
        "{root}/audio/{n}.flac",
        "audio/{n}.flac",
        "flac -c -d -s {root}/audio/{n}.flac |",
        "/usr/bin/sox 'audio/{n}.flac' -r 16000 -c 1 -t wav - |",
        "ffmpeg -i audio/{n}.flac -f wav -ar 16000 -ab 16 -ac 1 - |",
    ],
)
def test_kaldi(tmp_path, plain, source):
    for number, text in enumerate(TEXTS):
        write_clip(tmp_path / f"audio/{number}.flac", text)
    folder = tmp_path / "data/train"
    lines = [f"u{n} {source.format(root=tmp_path, n=n)}" for n in (3, 2, 1, 0)]
    write_lines(folder / "wav.scp", lines)
    write_lines(folder / "text", [f"u{n}\t{text}" for n, text in enumerate(TEXTS)])
    assert Recordings(folder).digest == Recordings(folder / "wav.scp").digest == plain


@pytest.fixture
def call(tmp_path):
    """A Kaldi folder with two segments of each side of a telephone call."""
    soundfile.write(tmp_path / "c.sph", np.stack([RAMP, -RAMP], 1), 8000, "PCM_16", format="NIST")
    sides = [f"{side} sph2pipe -f wav -p -c {n} c.sph |" for n, side in enumerate("AB", 1)]
    write_lines(tmp_path / "wav.scp", sides)
    write_lines(tmp_path / "segments", ["a A 0.5 1", "b B 2.00 -1", "c B 0 1"])
    write_lines(tmp_path / "text", ["a one", "b"])
    return tmp_path


def test_kaldi_segments_and_channels(call, capsys):
    clips = Recordings(call)
    assert texts_of(clips) == ["one", ""]
    np.testing.assert_array_equal(clips.signal(0, 8000), RAMP[4000:8000])
    np.testing.assert_array_equal(clips.signal(1, 8000), -RAMP[16000:])
    assert "no line for 1 clips, such as c" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "lines", "message"),
    [
        ("wav.scp", ["A touch ran |"], "wav.scp, line 1: .*No command is run"),
        ("wav.scp", ["A sox c.sph -t wav - speed 0.9 |"], "wav.scp, line 1: .*No command is run"),
        ("wav.scp", ["A all.ark:12"], "wav.scp, line 1: .*no archive"),
        ("wav.scp", ["A c.sph", "A c.sph"], "line 2: 'A' is on line 1 already"),
        ("wav.scp", ["A c.sph"], "segments, line 2: .* no recording 'B'"),
        ("segments", ["a A 1"], "segments, line 1: expected"),
        ("text", ["a one", "z two"], "text, line 2: 'z' is not in .*segments"),
    ],
)
def test_a_bad_kaldi_line_is_refused(call, monkeypatch, file, lines, message):
    monkeypatch.chdir(call)
    write_lines(call / file, lines)
    with pytest.raises(InputError, match=message):
        Recordings(call)
    assert not (call / "ran").exists()


def segments(folder, header, *rows):
    soundfile.write(folder / "talk.flac", RAMP, 8000)
    lines = [f"path,text,{header}", *(f"talk.flac,t{n},{row}" for n, row in enumerate(rows))]
    return Recordings(write_lines(folder / "m.csv", lines))


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("start,end", ["0,0.5", "1.25,3"]),
        ("End Time (s),Start Time (s)", ["0.5,0", "3,1.25"]),
        ("begin_time,stop,duration", ["0,0.5,0.5", "1.25,3,1.75"]),
        ("start_ms,end_ms", ["0,500", "1250,3000"]),
        ("segment_start,duration", ["0,0.5", "1.25,1.75"]),
        ("offset,end", ["0,0.5", "1.25,"]),
        ("start,end", ['00:00:00,"00:00:00,500"', "0:01.25,0:03"]),
    ],
)
def test_start_and_end_select_what_offset_and_duration_do(tmp_path, header, rows):
    clips = segments(tmp_path, header, *rows)
    assert clips.digest == segments(tmp_path, "offset,duration", "0,0.5", "1.25,1.75").digest
    np.testing.assert_array_equal(clips.signal(1, 8000), RAMP[10000:])
    item = {"audio_filepath": "talk.flac", "text": "a", "start": 1.25, "end": 2}
    assert Recordings(write_lines(tmp_path / "m.json", [json.dumps(item)])).seconds == [0.75]
    item = {"audio_filepath": "talk.flac", "text": "a b", "starts": [0, 1], "ends": [1, 2]}
    assert Recordings(write_lines(tmp_path / "m.json", [json.dumps(item)])).seconds == [3]


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("start,end", "2,1", "not after `start`"),
        ("start,end", "8000,16000", "it is 3.00 s long"),
        ("start,stop,duration", "0,8000,1", "`duration` is 1"),
        ("start_sample,end_sample", "0,8000", "in samples or frames"),
        ("onset,offset", "1,2", "If `offset` is where it ends"),
        ("start,end", "soon,1", "`start` must be a number"),
    ],
)
def test_unclear_times_are_refused(tmp_path, header, row, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        segments(tmp_path, header, row)


def test_times_that_are_not_used_get_a_notice(tmp_path, capsys):
    assert segments(tmp_path, "start,end", "60,63").seconds == [3]
    assert "are read whole (line 2)" in capsys.readouterr().err
    segments(tmp_path, "von,bis", "0,1", "1,2")
    assert "paired with the whole file (line 3)" in capsys.readouterr().err


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_compressed_manifest(tmp_path, plain, form, compress, monkeypatch):
    manifest = write_corpus(tmp_path, TEXTS, form)
    manifest.write_bytes(compress(manifest.read_bytes() + b"\n" * 5000))
    assert Recordings(manifest).digest == plain
    monkeypatch.setattr(manifests, "MAX_FILE_BYTES", 4000)
    with pytest.raises(InputError, match="over the limit"):
        Recordings(manifest)


def test_named_columns_and_encoding(tmp_path):
    write_clip(tmp_path / "é.wav", "a")
    (tmp_path / "m.csv").write_bytes("Datei;text;Satz\né.wav;no;Bär\n".encode("cp1252"))
    clips = Recordings(tmp_path / "m.csv", columns="Datei,Satz", encoding="cp1252")
    assert texts_of(clips) == ["Bär"]
    with pytest.raises(InputError, match="`columns` must be two"):
        tables.Hints.of(None, "Datei")
