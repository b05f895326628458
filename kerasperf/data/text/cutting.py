"""Cuts a line that is too long for a model into parts, between sentences where it can."""

import itertools
import re
from collections.abc import Callable, Iterator

_CLOSERS = "\"')\\]\u00ab\u00bb\u2019\u201c\u201d\u300d\u300f\uff09"
_WIDE_STOPS = "\u3002\uff01\uff1f"  # Chinese and Japanese put no space after these
# Where to cut a long line, best first: between sentences, then between words or clauses.
_CUTS = (
    re.compile(
        f"[.!?\u2026\u061f\u06d4\u0964][{_CLOSERS}]*(?= )"
        f"|[{_WIDE_STOPS}]+[\u2019\u201d\u300d\u300f\uff09]*"
    ),
    re.compile("(?= )|[\u3001\uff0c\uff1a\uff1b]"),
)


def cut(ids: list[int], spell: Callable[[list[int]], list[str]], limit: int) -> Iterator[list[int]]:
    """Runs of at most `limit` ids. Only a word that is longer than that is cut inside.

    `spell` gives the text of each id, with a space before one that begins a word.
    """
    start = 0
    while len(ids) - start > limit:
        pieces = spell(ids[start : start + limit + 1])
        text = "".join(pieces)
        ends = itertools.accumulate(map(len, pieces[:limit]))
        tokens_before = {end: count for count, end in enumerate(ends, 1)}
        places = (
            {match.end() for match in rule.finditer(text)} & tokens_before.keys() for rule in _CUTS
        )
        best = next(filter(None, places), None)
        length = tokens_before[max(best)] if best else limit
        yield ids[start : start + length]
        start += length
    if ids:
        yield ids[start:]
