import pytest

from kerasperf.data.text import Vocabulary
from kerasperf.tasks import translation_text
from kerasperf.tasks.translation_text import bleu, translate

LINES = ["", "a dog", "a cat and a dog and a bird", "", "cat", "a bird and a cat", "", ""]


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train([(line, line) for line in LINES], 100)


def test_order_and_blank_lines_survive_sorting_and_windows(vocabulary, monkeypatch):
    monkeypatch.setattr(translation_text, "_WINDOW_LINES", 6)
    batches = []

    def copy(sources):
        batches.append([len(source) for source in sources])
        return sources

    assert list(translate(LINES, vocabulary, copy, max_length=256, batch_size=3)) == LINES
    assert batches == [[10, 7, 4], [3]]  # a token a word, with BOS and EOS


def test_a_long_line_is_translated_in_parts_and_stays_one_line(vocabulary, capsys):
    def copy(sources):
        assert max(map(len, sources)) <= 128 and sum(map(len, sources)) <= 4096
        return sources

    lines = ["cat", " ".join(["a dog and a cat"] * 2000), "a bird"]
    assert list(translate(lines, vocabulary, copy, max_length=128)) == lines
    assert "in parts" in capsys.readouterr().err


def test_bleu_is_cased_and_comes_with_its_signature():
    score, signature = bleu(["a b c d E"], ["a b c d e"], "13a")
    assert score == pytest.approx(100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)
    assert signature.startswith("nrefs:1|case:mixed|eff:no|tok:13a|")


@pytest.mark.parametrize(
    "line, limit, expected",
    [
        ("ab cd. ef gh ij", 14, ["ab cd.", "ef gh ij"]),
        ('a. "b!" c 1.5 d', 13, ['a. "b!"', "c 1.5 d"]),
        ("abc def ghi", 10, ["abc def", "ghi"]),
        ("abc def ghi", 8, ["abc def", "ghi"]),
        ("abc def ghi", 12, ["abc def ghi"]),
        ("一二。三四、五六七", 8, ["一二。", "三四、五六七"]),
        ("一二三四、五六七", 8, ["一二三四、", "五六七"]),
        ("abcdefg", 5, ["abcd", "efg"]),
    ],
)
def test_a_cut_falls_after_a_sentence_or_else_a_word(line, limit, expected):
    letters = Vocabulary.train([(line, line)], 4 + len({*line, " "}))  # a token a character
    parts = []

    def copy(sources):
        parts.extend(map(letters.decode, sources))
        return sources

    assert list(translate([line], letters, copy, max_length=limit + 2)) == [" ".join(expected)]
    assert sorted(parts) == sorted(expected)


def test_references_saved_in_nfd_give_the_clean_score():
    assert bleu(["un caf\u00e9 au lait"], ["un cafe\u0301 au lait"], "13a")[0] == pytest.approx(100)
