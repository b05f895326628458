"""Text in, text out: batches lines for the search, and scores the result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kerasperf.data.text.cutting import cut
from kerasperf.data.text.vocabulary import BOS, EOS, Vocabulary, normalise
from kerasperf.runtime.errors import import_extra
from kerasperf.runtime.notices import notice

Search = Callable[[list[list[int]]], list[list[int]]]

_WINDOW_LINES = 2048  # sorted by length together, so that batches have little padding
_WINDOW_CHARACTERS = 1 << 20


def translate(
    lines: Iterable[str],
    vocabulary: Vocabulary,
    search: Search,
    *,
    max_length: int,
    batch_size: int = 128,
    batch_tokens: int = 4096,
) -> Iterator[str]:
    """Yields one line for each of `lines`, in order. A blank line gives a blank line.

    The model has seen no sentence of over `max_length` tokens, BOS and EOS included, so a longer
    line is translated in parts.
    """
    for window in _windows(lines):
        parts: list[tuple[int, list[int]]] = []  # the line's number, and some of its ids
        for number, (_, *ids, _) in enumerate(vocabulary.encode(window)):
            if len(ids) > max_length - 2:
                notice(f"lines of over {max_length - 2} tokens are translated in parts.")
            runs = cut(ids, vocabulary.spell, max_length - 2)
            parts += ((number, [BOS, *run, EOS]) for run in runs)

        results: dict[int, list[int]] = {}
        order = sorted(range(len(parts)), key=lambda part: -len(parts[part][1]))
        while order:
            rows = max(1, min(batch_size, batch_tokens // len(parts[order[0]][1])))
            batch, order = order[:rows], order[rows:]
            results.update(zip(batch, search([parts[part][1] for part in batch]), strict=True))

        texts: list[list[str]] = [[] for _ in window]
        for part, (number, _) in enumerate(parts):
            texts[number].append(vocabulary.decode(results[part]))
        yield from (" ".join(filter(None, text)) for text in texts)


def sacrebleu() -> Any:
    return import_extra("sacrebleu", "text", "Scoring translations")


def bleu(hypotheses: Sequence[str], references: Sequence[str], tokenizer: str) -> tuple[float, str]:
    """Cased SacreBLEU from 0 to 100, and the signature that says how it was computed.

    Both sides are normalised as training text is, since a model can print no other form.
    """
    metric = sacrebleu().BLEU(tokenize=tokenizer)
    hypotheses, references = (list(map(normalise, side)) for side in (hypotheses, references))
    score = metric.corpus_score(hypotheses, [references]).score
    return score, str(metric.get_signature())


def _windows(lines: Iterable[str]) -> Iterator[list[str]]:
    window: list[str] = []
    characters = 0
    for line in lines:
        window.append(line)
        characters += len(line)
        if len(window) == _WINDOW_LINES or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window
