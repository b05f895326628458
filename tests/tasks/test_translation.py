import gzip
import io
import itertools
import json
import shutil
import types
from pathlib import Path

import keras
import pytest
import sacrebleu

import kerasperf as kp
from kerasperf.cli import parsing
from kerasperf.data.text import Vocabulary
from kerasperf.data.text.batches import count_tokens
from kerasperf.models import registry
from kerasperf.runs import presets, stored, training
from kerasperf.tasks.translation import Translation

pytestmark = pytest.mark.integration

MODELS = [name for name in registry.names() if registry.entry(name).task == "translation"]
SOURCES = [
    " ".join(words)
    for words in itertools.product(
        ["red", "big"], ["dog", "cat"], ["runs", "eats"], ["here", "now"]
    )
]
GERMAN = {
    "red": "rot",
    "big": "groß",
    "dog": "Hund",
    "cat": "Katze",
    "runs": "läuft",
    "eats": "isst",
    "here": "hier",
    "now": "jetzt",
}
TARGETS = [" ".join(GERMAN[word] for word in source.split()) for source in SOURCES]


def write(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return str(path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run that has learnt its 16 sentences."""
    folder = tmp_path_factory.mktemp("translation")
    config = presets.configure(
        "transformer_tiny",
        precision="float32",
        results_dir=str(folder / "run"),
        cache_dir=str(folder / "cache"),
        train_source=write(folder / "train.en", [*SOURCES, "", "dog " * 200]),
        train_target=write(folder / "train.de", [*TARGETS, "Hund", "Hund"]),
        eval_source=write(folder / "val.en", SOURCES),
        eval_target=write(folder / "val.de", TARGETS),
        batch_size=20,
        steps=120,
        dropout=0.0,
        sharing="embeddings",
    )
    return training.train(config)


def test_training_learns_to_translate_and_records_it(run):
    assert run["metrics"]["bleu"] == pytest.approx(100)
    assert "case:mixed" in run["metrics"]["bleu_signature"]
    assert run["examples"] == {"used": 16, "skipped": 2}
    # 16 sentences of 6 tokens in 20 rows of 8, on both sides.
    assert run["padding_share"] == pytest.approx(1 - 16 * 6 / (20 * 8))
    folder = Path(run["config"]["results_dir"])
    assert json.loads((folder / "summary.json").read_text())["metrics"] == run["metrics"]


def test_predict_reads_standard_input_and_keeps_its_lines(run, monkeypatch):
    data = gzip.compress(f"\r\n{SOURCES[9]}\r\n \r\n{SOURCES[2]}\r\n\r\n".encode("utf-16"))
    stdin = types.SimpleNamespace(buffer=io.BytesIO(data), isatty=lambda: False)
    monkeypatch.setattr("sys.stdin", stdin)
    lines = stored.predict(presets.reconfigure(run, "summary", beam_size=1), None)
    assert list(lines) == ["", TARGETS[9], "", TARGETS[2], ""]


def test_evaluate_scores_every_pair_as_sacrebleu_does(run, tmp_path):
    shutil.copytree(run["config"]["results_dir"], tmp_path / "run")
    references = [target.replace("hier", "da") for target in TARGETS] + ["ein Hund"]
    config = presets.reconfigure(
        run,
        "summary",
        results_dir=str(tmp_path / "run"),
        eval_source=write(tmp_path / "test.en", [*SOURCES, ""]),
        eval_target=write(tmp_path / "test.de", references),
    )
    expected = sacrebleu.corpus_bleu([*TARGETS, ""], [references]).score
    assert stored.evaluate(config)["bleu"] == pytest.approx(expected)


def test_long_lines_are_cut_at_the_runs_max_length(run, tmp_path, monkeypatch):
    lengths = []
    search = lambda sources: lengths.extend(map(len, sources)) or sources  # noqa: E731
    monkeypatch.setattr("kerasperf.models.BeamSearch", lambda *_: search)
    task = Translation(presets.reconfigure(run, "summary"))
    task.restore(Path(run["config"]["results_dir"]))
    size = Vocabulary.load(Path(run["config"]["results_dir"], "vocabulary.model")).size
    model = types.SimpleNamespace(vocabulary_size=size)
    list(task.predict(model, write(tmp_path / "in", ["dog " * 130])))
    assert lengths == [128, 6]


def test_a_vocabulary_from_another_run_is_refused(run, tmp_path):
    Vocabulary.train([("a dog", "ein Hund")], 100).save(tmp_path / "vocabulary.model")
    task = Translation(presets.reconfigure(run, "summary"))
    task.restore(tmp_path)
    with pytest.raises(kp.InputError, match="vocabulary.model has .* trained with 7"):
        task.predict(types.SimpleNamespace(vocabulary_size=7), write(tmp_path / "in", ["dog"]))


@pytest.mark.parametrize(
    "given, message",
    [
        ({"eval_target": None}, "is no table of pairs. Give both files"),
        ({"eval_source": None}, "--eval_target needs --eval_source"),
        ({"eval_target": __file__}, "val.en has 16 lines and"),
        ({"vocabulary": __file__}, "not a SentencePiece model"),
        ({"sequence_length": 32}, "--sequence_length is for synthetic data"),
    ],
)
def test_faults_are_found_before_training(run, given, message):
    with pytest.raises(kp.InputError, match=message):
        Translation(presets.reconfigure(run, "summary", **given)).training_data()


def test_synthetic_batches_fill_the_token_budget():
    task = Translation(presets.configure("transformer_base", sequence_length=16))
    batch = next(iter(task.training_data().dataset))
    assert batch[1].shape == (256, 16)
    assert count_tokens(batch) == (8192, 8192, 256)
    assert count_tokens((([[2, 5, 1], [0, 0, 0]], [[2, 1], [0, 0]]), None)) == (5, 10, 1)


@pytest.mark.parametrize("name", MODELS)
def test_parameter_counts(name):
    with keras.StatelessScope(initialize_variables=False):  # which spares drawing their values
        model = kp.models.create(name)
    published = {"transformer_base": 60_880_896, "transformer_big": 209_842_176}
    count = model.count_params()
    assert count == registry.entry(name).parameters == published.get(name, count)


@pytest.mark.parametrize("command", ["train", "benchmark"])
@pytest.mark.parametrize("name", MODELS)
def test_flagfiles_give_a_valid_config(name, command):
    path = Path(__file__).parents[2] / "models" / name / f"{command}.flags"
    config = presets.configure(**parsing.parse(command, [f"--flagfile={path}"])[0])
    assert config.model == name
    assert (config.batch_size is None) != (config.batch_tokens is None)
