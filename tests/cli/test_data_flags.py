"""`--encoding` and `--columns` reach every reader, and a run's encoding is kept from new files."""

import json
import shutil
from pathlib import Path

import pytest
from audio_files import write_clip
from image_files import make_folders

from kerasperf.cli.main import main
from kerasperf.cli.parsing import parse
from kerasperf.runs import presets
from kerasperf.tasks import task

STORED = Path(__file__).parents[1] / "tasks/stored_runs/format-2/translation/run"


@pytest.mark.parametrize(
    ("flags", "row"),
    [
        ("--model=resnet20 --data_dir=t.csv", "{1};x;train/{0}/0000.jpg"),
        ("--model=jasper_tiny --train_manifest=t.csv --alphabet=abc.txt", "{1};x;{0}.wav"),
        ("--model=transformer_tiny --train_source=t.csv --cache_dir=cache", "{1};x;{0}"),
    ],
)
def test_a_table_in_a_code_page_with_its_own_column_names(tmp_path, monkeypatch, flags, row):
    monkeypatch.chdir(make_folders(tmp_path, ["cat", "bear"], 1, 8, 0))
    for name in ("cat", "bear"):
        write_clip(tmp_path / f"{name}.wav", name)
    rows = ["Zweck;Rest;Quelle", row.format("cat", "kätzchen"), row.format("bear", "bär")]
    Path("t.csv").write_text("\n".join(rows), "cp1252")
    Path("abc.txt").write_text("kätzchenbr", "cp1252")
    given, _ = parse("train", [*flags.split(), "--encoding=cp1252", "--columns=Quelle,Zweck"])
    opened = task.create(presets.configure(**given))
    opened.training_data()
    assert opened.examples() == {"used": 2, "skipped": 0}


@pytest.mark.integration
@pytest.mark.usefixtures("restored_process")
def test_new_files_are_not_read_in_the_encoding_of_the_runs(tmp_path, capsys):
    run = shutil.copytree(STORED, tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    summary["config"]["encoding"] = "cp1252"
    (run / "summary.json").write_text(json.dumps(summary))
    (pairs := tmp_path / "pairs.tsv").write_text("bear\tBär\n", "cp1252")
    for command, flag in [("predict", "input"), ("evaluate", "eval_source")]:
        assert main([command, f"--results_dir={run}", f"--{flag}={pairs}"]) == 2
        assert "line 1: the bytes e4 are not valid UTF-8" in capsys.readouterr().err
