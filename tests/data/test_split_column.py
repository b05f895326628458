"""A column of splits keeps held-out rows from training, in manifests and in tables of pairs."""

import pandas
import pytest

from kerasperf import InputError
from kerasperf.data.speech.manifests import read_manifest
from kerasperf.data.tables import Hints
from kerasperf.data.text.pairs import read_pairs

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(params=["speech.csv", "speech.jsonl", *(f"pairs.{form}" for form in WRITERS)])
def read(request, tmp_path):
    """Writes a row for each value, and gives the numbers of those that are read."""
    kind, form = request.param.split(".")

    def rows(column, values, held_out=False):
        names = ("path", "text") if kind == "speech" else ("source", "target")
        cells = [(value, f"{n}.wav", f"row {n}") for n, value in enumerate(values)]
        path = str(tmp_path / request.param)
        WRITERS[form](pandas.DataFrame(cells, columns=[column, *names]), path)
        if kind == "speech":
            return [int(entry.text[4:]) for entry in read_manifest(path, held_out=held_out)]
        return [int(target[4:]) for _, target in read_pairs(path, held_out=held_out)]

    return rows


@pytest.mark.parametrize("column", ["split", "Set", "subset"])
def test_each_use_reads_its_own_rows(read, column, capsys):
    values = ["train", "test", "Validation", "train-clean", "test", "val"]
    assert read(column, values) == [0, 3]
    assert read(column, values, held_out=True) == [2, 5]
    assert "the val rows are read, and not those of test, train" in capsys.readouterr().err
    assert read(column, values[:2], held_out=True) == [1]


def test_a_column_with_one_split_or_none(read, capsys):
    assert read("subset", ["news", "books"]) == read("subset", ["news", "books"], True) == [0, 1]
    assert read("is_valid", [True, False]) == [1]
    assert read("split", ["train", "train"], held_out=True) == [0, 1]
    assert "only train rows" in capsys.readouterr().err
    with pytest.raises(InputError, match="no train rows, only test"):
        read("split", ["test"])


@pytest.mark.parametrize(("column", "value"), [("split", "holdout"), ("set", ""), ("set", None)])
def test_a_row_of_no_split_is_refused(read, column, value):
    with pytest.raises(InputError, match=r"(line|row) [23]: .* is none of train, val"):
        read(column, ["train", value])


@pytest.mark.parametrize(("header", "columns"), [("en\tde\tset", None), ("a\tb\tsplit", "1,2")])
def test_pairs_under_other_headers_in_a_folder(tmp_path, capsys, header, columns):
    (tmp_path / "all.tsv").write_text(f"{header}\nyes\tja\ttrain\nno\tnein\tdev\n")
    hints = Hints.of(None, columns)
    assert list(read_pairs(tmp_path, None, hints)) == [("yes", "ja")]
    assert list(read_pairs(tmp_path, None, hints, held_out=True)) == [("no", "nein")]
    assert "all of its pairs" not in capsys.readouterr().err
