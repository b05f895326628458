import random

import pytest

WORDS = [
    "the",
    "a",
    "red",
    "small",
    "dog",
    "cat",
    "bird",
    "runs",
    "sleeps",
    "sings",
    "here",
    "there",
    "über",
    "café",
    "naïve",
]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def pairs():
    """Different sentences of 2 to 30 words, each with a translation of about its length."""
    chance = random.Random(0)
    sources = [[str(i), *chance.choices(WORDS, k=chance.randint(1, 29))] for i in range(400)]
    return [(" ".join(s), " ".join(s[::-1] + s[: chance.randint(0, 3)]).upper()) for s in sources]


@pytest.fixture(scope="session")
def write_pairs():
    def write(folder, pairs):
        paths = folder / "text.en", folder / "text.de"
        for side, path in enumerate(paths):
            path.write_text("".join(pair[side] + "\n" for pair in pairs), encoding="utf-8")
        return paths

    return write
