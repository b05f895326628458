import csv
import json
import os

import pytest
from audio_files import FORMS, write_corpus
from hypothesis import given, strategies as st

from kerasperf.data import json_items, tables
from kerasperf.data.speech import Alphabet, Recordings
from kerasperf.data.speech.manifests import read_manifest
from kerasperf.runtime.errors import InputError

CLEAN = "wav_filename,wav_filesize,transcript\nwav/a.wav,10,it's one\nb.wav,20,two\n"
ITEMS = [
    {"audio_filepath": "wav/a.wav", "duration": 1.5, "text": "it's one"},
    {"audio_filepath": "b.wav", "duration": 2, "text": "two"},
]
LINES = "".join(json.dumps(item) + "\n" for item in ITEMS)


def read(folder, content):
    path = folder / "manifest"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(str(path))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_clips_from_any_folder(tmp_path, monkeypatch, form):
    texts = ["it's one", "two", "no three"]
    manifest = write_corpus(tmp_path / "data", texts, form)
    monkeypatch.chdir(tmp_path)
    clips = Recordings(manifest.relative_to(tmp_path))
    monkeypatch.chdir("/")
    assert [Alphabet().normalize(clips.text(clip)) for clip in range(len(clips))] == texts
    assert clips.seconds.tolist() == [0.8, 0.3, 0.8]
    assert len(clips.signal(1, 16000)) == 4800


SAVED = {
    "mark and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3]),
    "cr": (CLEAN.replace("\n", "\r"), [2, 3]),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";"), [3, 4]),
    "utf-16 tabs": (CLEAN.replace(",", "\t").encode("utf-16"), [2, 3]),
    "title and empty rows": ("[draft] Clips,,\n,,\n" + CLEAN.replace("e\n", "e\n,,\n\n"), [4, 7]),
    "header and order": ("Transcript , WAV Filename\nit's one, wav/a.wav\ntwo,b.wav", [2, 3]),
    "empty first column": ("\twav_filename\ttext\n\twav/a.wav\tit's one\n1\tb.wav\ttwo\t", [2, 3]),
    "quotes": ('"wav_filename","transcript"\n"wav/a.wav","it\'s\none"\n"b.wav", "two"\n', [2, 4]),
    "backslashes": (CLEAN.replace("/", "\\"), [2, 3]),
    "joined files": (CLEAN.replace("b.wav", "\ufeff" + CLEAN.split("\n")[0] + "\nb.wav"), [2, 4]),
    "json lines": ("\ufeff\n" + LINES.replace("\n", "\r\n\r\n"), [2, 4]),
    "json lines in utf-16": (LINES.encode("utf-16"), [1, 2]),
    "comment lines": ("# Clips\r\n// {\r\n" + LINES.replace("\n", "\n# {}\n"), [3, 5]),
    "comment in an array": ("[ // clips\n" + json.dumps(ITEMS)[1:], [2, 2]),
    "comment above a table": ("# {draft}\n" + CLEAN, [3, 4]),
    "empty last columns": (CLEAN.replace("\n", ",,\n"), [2, 3]),
    "indented array": (json.dumps(ITEMS, indent=1), [2, 7]),
    "array on a line": (json.dumps(ITEMS), [1, 1]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_manifest_as_saved_gives_the_clean_result(tmp_path, name):
    content, lines = SAVED[name]
    found = [(e.line, e.path, e.text.split()) for e in read(tmp_path, content)]
    paths = [str(tmp_path / "wav/a.wav"), str(tmp_path / "b.wav")]
    assert found == list(zip(lines, paths, [["it's", "one"], ["two"]], strict=True))


REFUSED = {
    "": "lists no clips",
    "[]": "lists no clips",
    "wav_filename,transcript\n": "lists no clips",
    "a.wav,one\n": "line 1: there is no header",
    "wav_filename,transcript,Transcript\n": "line 1: two columns are named transcript",
    CLEAN + "c.wav,5,well, then\n": "line 4: the row has 4 cells",
    CLEAN.replace("\n", ",\n") + "c.wav,5,well, then\n": "line 4: .* the header has 3",
    CLEAN.replace("it's", '"it'): "line 2: a quote is left open",
    CLEAN + "c.wav,5\n": "line 4: there is no text",
    CLEAN + ",5,three\n": "line 4: no audio file",
    CLEAN + "c.wav,5," + "a" * 10_001: "line 4: the transcript has over 10,000",
    CLEAN + "a" * 1_000_001: "line 4: it has over 1,000,000",
    (CLEAN + "c.wav,5,café\n").encode("cp1252"): "line 4: .* UTF-8",
    (LINES + '{"audio_filepath": "c", "text": "é"}').encode("cp1252"): "line 3: .* UTF-8",
    b"PK\x03\x04\x14\x00\x06\x00": "is a zip archive",
    LINES + '{"audio_filepath": "c.w': "line 3: this is not valid JSON",
    LINES + "7\n": "line 3: expected a JSON object",
    LINES + '{"audio_filepath": "c.wav", "text": null}': "line 3: there is no text",
    LINES + '{"audio_filepath": "c", "text": "", "offset": -1}': "line 3: `offset` must",
    LINES + '{"audio_filepath": "c", "text": "", "offset": "1,234"}': "line 3: `offset` must",
    LINES + '{"text": ' + "[" * 100_000: "line 3: a value is nested too deep",
    LINES + '{"text": "' + "a" * 3_000_000 + '"}': "line 3: it has over 1,000,000",
    json.dumps(ITEMS)[:-1]: "no closing",
}


@pytest.mark.parametrize("content", REFUSED, ids=list(REFUSED.values()))
def test_a_bad_manifest_is_refused_with_its_line(tmp_path, content):
    with pytest.raises(InputError, match=f"manifest.*{REFUSED[content]}"):
        read(tmp_path, content)


def test_what_is_no_manifest_is_refused(tmp_path):
    with pytest.raises(InputError, match="no .*trans.txt file"):
        read_manifest(str(tmp_path))
    with pytest.raises(InputError, match="Cannot read .*absent.csv"):
        read_manifest(str(tmp_path / "absent.csv"))
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", tables.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 2,048 MiB"):
        read_manifest(str(tmp_path / "huge"))


def test_an_array_item_gives_its_file_at_the_original_speed(tmp_path):
    files = [{"fname": f"{speed}.wav", "speed": speed} for speed in (None, 0.9, 1.0, 1.1)]
    (entry,) = read(tmp_path, json.dumps([{"files": files, "transcript": "a"}]))
    assert entry.path == str(tmp_path / "1.0.wav")


def test_a_chapter_is_found_in_any_case_and_alone(tmp_path):
    chapter = tmp_path / "19-198.TRANS.TXT"
    chapter.write_bytes(b"\xef\xbb\xbf\r\n19-198-0000\tIT'S  ONE\r\n")
    for path in (tmp_path, chapter):
        (entry,) = read_manifest(str(path))
        assert (entry.line, entry.text) == (2, "IT'S ONE")
        assert entry.path == str(tmp_path / "19-198-0000.flac")


def test_decimal_commas(tmp_path):
    (entry,) = read(tmp_path, "audio_filepath;text;offset;duration\na.wav;a;1,234;0,5\n")
    assert (entry.offset, entry.duration) == (1.234, 0.5)


TEXTS = st.lists(st.text("ab ,;\t\"'\\{}[]é", max_size=12), min_size=1, max_size=20)


@given(TEXTS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_written_table_is_read_back(tmp_path, texts, delimiter, quoting):
    with open(tmp_path / "table", "w", newline="", encoding="utf-8") as file:
        rows = [("transcript", "wav_filename"), *((text, "a.wav") for text in texts)]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(rows)
    found = read_manifest(str(tmp_path / "table"))
    assert [entry.text.strip() for entry in found] == [text.strip() for text in texts]


@given(TEXTS, st.booleans(), st.integers(120, 200))
def test_json_items_survive_the_edges_of_the_window(tmp_path, monkeypatch, texts, array, window):
    monkeypatch.setattr(json_items, "MAX_LINE_CHARACTERS", window)
    items = [json.dumps({"audio_filepath": "a.wav", "text": text}) for text in texts]
    found = read(tmp_path, "[" + ",\n".join(items) + "]" if array else "\n".join(items))
    assert [(entry.line, entry.text) for entry in found] == list(enumerate(texts, 1))
