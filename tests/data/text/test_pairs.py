"""Each form that pairs are published in gives what two plain files give."""

import csv
import gzip
import json

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st

from kerasperf import InputError
from kerasperf.data.tables import Hints
from kerasperf.data.text import ParallelCorpus
from kerasperf.data.text.pairs import read_pairs

PAIRS = [
    ("A dog runs, fast.", "Ein Hund läuft; schnell."),
    ('"Stop," he said.', '"Halt!"'),
    ('"A lone quote', ""),
    ("12", "12"),
]


def read(path, columns=None, **options):
    return list(read_pairs(path, None, Hints.of(None, columns), **options))


def lines(template, header=""):
    return header + "".join(template.format(*pair) + "\n" for pair in PAIRS)


def objects(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in PAIRS)


def frame(*names):
    return pandas.DataFrame(PAIRS, columns=names)


FORMS = {
    "plain.tsv": (lines("{}\t{}"), None),
    "languages.tsv": (lines("{}\t{}", "Title\n\nen\tde\n"), None),
    "roles.tsv": (lines("7\t{1}\t{0}", "id\tTarget Text\tsource_text\n"), None),
    "turned.tsv": (lines("{1}\t{0}"), "2,1"),
    "named.tsv": (lines("{1}\tx\t{0}", "de\tfr\ten\n"), "en,de"),
    "anki.txt": (lines("{}\t{}\tCC-BY 2.0 (France) Attribution: tatoeba.org"), None),
    "tatoeba.tsv": (lines("1276\t{}\t77\t{}"), None),
    "pandas.tsv": (frame("English", "German").to_csv(sep="\t"), None),
    "pandas.csv": (frame("src", "tgt").to_csv(), None),
    "bare.csv": (frame("a", "b").to_csv(sep=";", header=False, index=False), None),
    "roles.jsonl": (objects(lambda en, de: {"id": 1, "target": de, "source": en}), None),
    "hub.jsonl": (objects(lambda en, de: {"translation": {"de": de, "en": en}}), "en,de"),
    "array.json": (frame("input", "output").to_json(orient="records", indent=1), None),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_gives_its_pairs(tmp_path, name):
    content, columns = FORMS[name]
    (path := tmp_path / name).write_text(content, "utf-8")
    assert read(path, columns) == PAIRS
    path.write_bytes(gzip.compress(content.replace("\n", "\r\n").encode("utf-16")))
    assert list(read_pairs(path, tmp_path / "." / name, Hints.of(None, columns))) == PAIRS


def test_a_guess_at_the_direction_is_told(tmp_path, capsys):
    (tmp_path / "pairs").write_text(lines("{}\t{}"), "utf-8")
    read(tmp_path / "pairs")
    assert "from column 1 ('A dog runs, fast.') to column 2" in capsys.readouterr().err


def write_parquet(path, pairs):
    table = pa.table({"translation": [{"de": de or None, "en": en} for en, de in pairs]})
    pq.write_table(table, path, row_group_size=1)


def test_a_folder_of_parquet_shards(tmp_path, capsys):
    write_parquet(first := tmp_path / "train-00000-of-00002.parquet", PAIRS[:3])
    write_parquet(last := tmp_path / "train-00001-of-00002.parquet", PAIRS[3:])
    write_parquet(tmp_path / "validation-00000-of-00001.parquet", PAIRS[:1])
    assert read(tmp_path, "en,de") == PAIRS
    assert read(tmp_path, "en,de", held_out=True) == PAIRS[:1]
    assert read(first, "en,de") == PAIRS[:3] and "one shard of 2" in capsys.readouterr().err
    with pytest.raises(InputError, match="row 1: of 'de', 'en', .* --columns=de,en"):
        read(tmp_path)
    last.unlink()
    with pytest.raises(InputError, match=f"missing, the first being {last.name}"):
        read(tmp_path, "en,de")


def test_a_downloaded_folder_tells_what_is_read_of_it(tmp_path, capsys):
    root = tmp_path / "opus"
    (folder := root / "data").mkdir(parents=True)
    (root / "dataset_infos.json").write_text("{}")
    (folder / "train.json").write_text(FORMS["roles.jsonl"][0])
    assert read(root) == PAIRS and not capsys.readouterr().err
    (folder / "train-small.json").write_text('{"source": "a", "target": "b"}')
    assert read(root) == [("a", "b"), *PAIRS]
    assert "one corpus: 'train-small.json', 'train.json'" in capsys.readouterr().err
    (root / "all.jsonl").write_text(FORMS["roles.jsonl"][0])
    assert read(root, held_out=True) == PAIRS
    assert "all of its pairs are scored" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_named_encoding_wins_over_a_guess_from_the_first_letter(tmp_path, encoding):
    (path := tmp_path / "pairs").write_bytes("一只狗\tA dog\n".encode(encoding))
    assert list(read_pairs(path, None, Hints(encoding))) == [("一只狗", "A dog")]


def test_a_table_is_the_same_corpus_as_its_two_files(tmp_path):
    for name, template in {"en": "{0}", "de": "{1}", "tsv": "{}\t{}"}.items():
        (tmp_path / name).write_text(lines(template), "utf-8")
        (tmp_path / f"old.{name}").write_text(lines(template), "cp1252")

    def digest(*names, **options):
        paths = (tmp_path / name for name in names)
        return ParallelCorpus(*paths, vocabulary_size=60, cache_dir=tmp_path, **options).digest

    assert digest("tsv") == digest("tsv", "tsv") == digest("en", "de") != digest("de", "en")
    assert digest("old.en", "old.de", encoding="cp1252") == digest("en", "de")
    assert digest("tsv", columns=(2, 1)) == digest("de", "en")


def test_a_copy_of_the_source_is_no_target(tmp_path, capsys):
    for name in ("a.tsv", "b.tsv"):
        (tmp_path / name).write_text("dog\tHund\n" * 10)
    with pytest.raises(InputError, match="the same text for both sides"):
        list(read_pairs(tmp_path / "a.tsv", tmp_path / "b.tsv"))
    assert "every line of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("One, two\nthree\n", None, "is given for both sides, but has no tabs"),
        ("One\tEins\nTwo\n", None, "line 2: the row has 1 of 2 cells"),
        ("One\tEins\nTwo\tZwei\tDeux\n", None, "line 2: the row has 3 cells"),
        ("One\tEins\tUn\n", None, "line 1: .* which two are the pair"),
        ("en\tde\nOne\tEins\n", "en,fr", "--columns=en,fr does not fit .* 'en', 'de'"),
        ('src,tgt\n"One,Eins\n"Two",Zwei\n', None, "line 2: .* quote left open"),
        ('{"en": "One", "de": "Eins"}', None, "line 1: .* which is the source"),
        ('{"src": "a", "tgt": "b"}\n{"src": "c"}', None, "line 2: there is no text for 'tgt'"),
        ('{"src": "a", "tgt": ["b"]}', None, "line 1: there is no text for 'tgt'"),
        ('{"src": "a", "tgt": "\\ud83d"}', None, "line 1: .* surrogate"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(tmp_path, content, columns, message):
    (tmp_path / "pairs").write_text(content)
    with pytest.raises(InputError, match=f"pairs.*{message}"):
        read(tmp_path / "pairs", columns)


SENTENCE = st.text("ab ,;\"'é", max_size=8).map(lambda text: f"{text}.".strip())


@given(
    st.lists(st.tuples(SENTENCE, SENTENCE), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_written_table_is_read_back(tmp_path, pairs, delimiter, quoting):
    pairs = [*pairs, ("One", "Eins")]
    with open(tmp_path / "table", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("src", "tgt"), *pairs])
    assert read(tmp_path / "table") == pairs
