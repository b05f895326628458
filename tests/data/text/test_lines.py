import bz2
import gzip
import io
import lzma
import sys
import tarfile
import types

import pytest
from hypothesis import given, strategies as st

from kerasperf import InputError
from kerasperf.data.text.lines import read_lines
from kerasperf.data.text.pairs import read_pairs
from kerasperf.runtime import text_files

SEPARATORS = "\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
WORD = st.text(st.characters(categories=["L", "N", "P", "So"]), min_size=1, max_size=9)
LINE = st.lists(WORD, max_size=4)


def saved(tmp_path, data, name="text"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


@given(
    words=st.lists(LINE, max_size=8),
    separator=st.sampled_from(SEPARATORS + " "),
    newline=st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    last_newline=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    compress=st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
    block=st.sampled_from([4, 7, 1 << 16]),
)
def test_every_way_of_saving_gives_the_clean_lines(
    tmp_path, monkeypatch, words, separator, newline, last_newline, encoding, compress, block
):
    monkeypatch.setattr(text_files, "_HEAD_BYTES", block)
    words = [*words, ["end"]]
    text = "\ufeff" + newline.join(map(separator.join, words)) + newline * last_newline
    path = saved(tmp_path, compress(text.encode(encoding)))
    assert list(read_lines(path)) == list(map(" ".join, words))


@given(st.binary(max_size=60), st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\xfd7zXZ\0"]))
def test_any_bytes_give_lines_or_an_error_that_names_the_file(tmp_path, data, start):
    path = saved(tmp_path, start + data)
    try:
        assert all(len(line.splitlines()) <= 1 for line in read_lines(path))
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_told_by_a_latin_start_or_else_named(tmp_path, encoding):
    latin, cyrillic = ["one two", "три"], ["собака бежит", "кот спит"]
    assert list(read_lines(saved(tmp_path, "\n".join(latin).encode(encoding)))) == latin
    path = saved(tmp_path, "\n".join(cyrillic).encode(encoding))
    with pytest.raises(InputError, match="line 1: .*--encoding=utf-16"):
        list(read_lines(path))
    assert list(read_lines(path, encoding)) == cyrillic


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "cp850"])
def test_a_named_encoding_is_for_files_with_no_mark(tmp_path, encoding):
    for actual in (encoding, "utf-8-sig", "utf-16"):
        path = saved(tmp_path, gzip.compress("Bär\ncafé\n".encode(actual)))
        assert list(read_lines(path, encoding)) == ["Bär", "café"]


@pytest.mark.parametrize("name", ["utf-9", "rot13", "zlib"])
def test_what_is_no_encoding_of_text_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=f"`encoding` must name one.*{name}"):
        list(read_lines(saved(tmp_path, b"one"), name))


def test_a_replacement_character_is_text(tmp_path):
    assert list(read_lines(saved(tmp_path, "caf\ufffd".encode()))) == ["caf\ufffd"]


def test_a_stray_zero_byte_reads_as_a_space(tmp_path):
    assert list(read_lines(saved(tmp_path, b"one\0two\nthree\n"))) == ["one two", "three"]


def test_standard_input_keeps_its_blank_lines(monkeypatch):
    piped = io.BytesIO(gzip.compress(b"\none\n \n\n"))
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=piped))
    assert list(read_lines("-")) == ["", "one", "", ""]


@pytest.mark.parametrize(
    "data, message",
    [
        (b"fine\n" * 20000 + "café\n".encode("latin-1"), "line 20001: the bytes e9 .* UTF-8"),
        ("one\ntwo\n".encode("utf-16") + b"\x00\xdc", "line 3: .* UTF-16"),
        (b"one\ncaf\xc3", "line 2: the bytes c3"),
        (gzip.compress(b"one\n" * 99)[:-9], "damaged or cut short"),
        (b"PK\x03\x04rest", "zip archive"),
        (tarfile.TarInfo("train.en").tobuf(), "tar archive"),
    ],
    ids=["latin-1", "surrogate", "cut character", "cut gzip", "zip", "tar"],
)
def test_bad_bytes_are_refused_with_their_place(tmp_path, data, message):
    with pytest.raises(InputError, match=f"{tmp_path}/text.*{message}"):
        list(read_lines(saved(tmp_path, data)))


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    with pytest.raises(InputError, match="missing: No such file"):
        list(read_lines(tmp_path / "missing"))
    with pytest.raises(InputError, match="Is a directory"):
        list(read_lines(tmp_path))


def test_an_overlong_line_is_refused_without_reading_it_all(monkeypatch, tmp_path):
    limit = text_files.MAX_LINE_CHARACTERS
    assert len(next(read_lines(saved(tmp_path, b"a" * limit + b"\n")))) == limit
    piped = io.BytesIO(b"short\n" + b"a" * 10 * limit)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=piped))
    with pytest.raises(InputError, match="standard input, line 2: .* 1,000,000 characters"):
        list(read_lines("-"))
    assert piped.tell() < 2 * limit


def test_carriage_returns_alone_make_one_line_and_a_notice(tmp_path, capsys):
    assert list(read_lines(saved(tmp_path, b"one\r\ntwo\r\n"))) == ["one", "two"]
    assert not capsys.readouterr().err
    assert list(read_lines(saved(tmp_path, b"one\rtwo\r"))) == ["one two"]
    assert "no line feed" in capsys.readouterr().err


@pytest.mark.parametrize(
    "source, target, expected",
    [
        (b"a\nb\n\n \n", b"x\ny", [("a", "x"), ("b", "y")]),
        (b"\n\na\nb\n", b"\nx\n\ny\n\n", [("", ""), ("", "x"), ("a", ""), ("b", "y")]),
        (b"a\nb\n", b"x\n\n", [("a", "x"), ("b", "")]),
    ],
)
def test_only_the_blank_lines_at_the_end_are_left_out(tmp_path, source, target, expected):
    paths = saved(tmp_path, source, "en"), saved(tmp_path, target, "de")
    assert list(read_pairs(*paths)) == expected


@pytest.mark.parametrize("target", [b"x\ny\n", b"x\ny\n\n\n\n"])
def test_unequal_counts_are_refused_with_both_names_and_counts(tmp_path, target):
    paths = saved(tmp_path, b"a\nb\nc\n", "en"), saved(tmp_path, target, "de")
    with pytest.raises(InputError, match="/en has 3 lines and .*/de has 2"):
        list(read_pairs(*paths))


@pytest.mark.parametrize("blanks", range(5))
@pytest.mark.parametrize("text, count", [(b"a\nc\nd\n", 3), (b"a\nd\n", 2)])
def test_blank_lines_never_hide_a_lost_line(tmp_path, capsys, text, count, blanks):
    paths = saved(tmp_path, text + b"\n" * blanks, "en"), saved(tmp_path, b"A\nB\nC\nD\n", "de")
    counts = f"{paths[0]} has {count} lines and {paths[1]} has 4"
    if (count, blanks) == (3, 1):  # also how a last pair with an empty side looks
        assert list(read_pairs(*paths))[-1] == ("", "D")
        assert counts in capsys.readouterr().err
    else:
        with pytest.raises(InputError, match=counts):
            list(read_pairs(*paths))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    "text", ["उस घर में\nनमस्ते\n", "Привет", "Привет мир", "مرحبا", "สวัสดี", "नमस्ते", "నమస్తే"]
)
def test_wide_text_that_passes_for_utf8_is_refused(tmp_path, text, encoding):
    with pytest.raises(InputError, match="/text, line 1: .*control character.* as UTF-8"):
        list(read_lines(saved(tmp_path, text.encode(encoding))))


def test_only_a_line_dense_in_control_characters_is_refused(tmp_path):
    fine = b"1\t2\t3\t4\n\x1b[1mbold\x1b[0m\nend\0\0\0\0\n"
    assert list(read_lines(saved(tmp_path, fine))) == ["1\t2\t3\t4", "\x1b[1mbold\x1b[0m", "end"]
    assert list(read_lines(saved(tmp_path, b"\r\n" * 4))) == [""] * 4
    with pytest.raises(InputError, match="line 4: the line is dense"):
        list(read_lines(saved(tmp_path, fine + "Привет".encode("utf-16-le") + b"\nmore\n")))


@pytest.mark.parametrize("plain", [0, 2**17 - 3, 2**17 - 2, 2**18])
@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "für"), ("cp1251", "да"), ("gbk", "你好")]
)
def test_utf8_is_not_garbled_by_the_encoding_of_another_file(tmp_path, encoding, word, plain):
    text, path = f"{'a' * plain}\n{word}\n", tmp_path / "side"
    for saved in (encoding, "utf-8-sig"):
        path.write_bytes(text.encode(saved))
        assert list(read_lines(path, encoding))[-1] == word
    path.write_bytes(text.encode())
    assert list(read_lines(path, "UTF8"))[-1] == word
    with pytest.raises(InputError, match=f"side is UTF-8, which --encoding={encoding} would"):
        list(read_lines(path, encoding))
