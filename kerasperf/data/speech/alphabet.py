"""The characters that a model writes, and how transcripts are brought to them."""

import collections
import functools
import operator
import os
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.storage.paths import checked, is_url
from kerasperf.runtime.text_files import open_text

ENGLISH = " abcdefghijklmnopqrstuvwxyz'"
MAX_CHARACTERS = 10_000
PADDING = -1

_MAX_FILE_BYTES = 2**20
_APOSTROPHES = "'\u2018\u2019\u201b\u02bc\u02b9\u2032\uff07\u00b4`"
_ZERO_WIDTH_SPACE = "\u200b"
_SPOKEN_PUNCTUATION = "&%@#\u00a7\u2030\u2031\u066a"
_QUOTED = re.compile(r"(?<![^ ])'([^ '].{0,500}?)'(?![^ ])")
_LIKE_A_PATH = re.compile(r"(?!.*abcd)([\w.~/-]*/[\w.-]+|.*\.(txt|csv|json))")


class Alphabet:
    """Numbers the characters from 0 in the order given. The CTC blank comes after the last.

    Args:
        characters: Each once, the space among them.

    Attributes:
        size: The number of classes, with the blank.
    """

    def __init__(self, characters: str = ENGLISH) -> None:
        if not isinstance(characters, str) or " " not in characters or not characters.strip():
            raise InputError(
                f"An alphabet needs the space and another character. Received: {characters!r:.80}."
            )
        if len(characters) > MAX_CHARACTERS:
            raise InputError(f"An alphabet may have at most {MAX_CHARACTERS:,} characters.")
        repeated = [c for c, count in collections.Counter(characters).items() if count > 1]
        if repeated:
            raise InputError(f"The alphabet has {repeated[0]!r} more than once.")
        self.characters = characters
        self.blank = len(characters)
        self.size = self.blank + 1
        self._ids = {character: number for number, character in enumerate(characters)}
        self._is_lower = characters == characters.lower()
        self._replace = functools.cache(self._replacement)

    @classmethod
    def parse(cls, value: str | os.PathLike[str] | None, encoding: str | None = None) -> "Alphabet":
        """English for None, else the characters of the file of that name, or of `value` itself.

        A file has its characters on one line or on many, and a longer line that starts with "# "
        is a comment. The space is put first if it is not given.
        """
        if value is None:
            return cls()
        text = name = os.fspath(value)
        path = checked(name)
        if (
            is_url(path)
            or os.path.isfile(path)
            or not isinstance(value, str)
            or _LIKE_A_PATH.fullmatch(name)
        ):
            with open_text(path, encoding, max_bytes=_MAX_FILE_BYTES) as file:
                lines = (line.rstrip("\n") for line in file.lines())
                text = "".join(line for line in lines if not re.match(r"# +\S", line))
        else:
            name = f"`alphabet` ({name!r:.80}, which names no file)"
        parts = re.split(r"\s+", unicodedata.normalize("NFC", text))
        try:
            # Where spaces only part the characters, none of them marks the space's place.
            return cls(" ".join(parts) if len(parts) == 2 else " " + "".join(parts))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alphabet) and other.characters == self.characters

    def __hash__(self) -> int:
        return hash(self.characters)

    def __repr__(self) -> str:
        return f"Alphabet({self.characters!r})"

    def normalize(self, text: str) -> str:
        """Brings case and apostrophes to the alphabet's, and reads other punctuation as a space.

        Letters and digits that the alphabet lacks stay, for `outside` to find.
        """
        text = unicodedata.normalize("NFC", text.lower() if self._is_lower else text)
        text = _QUOTED.sub(r"\1", "".join(map(self._replace, text)))
        return " ".join(word for word in text.split() if word.strip("'"))

    def outside(self, normalized: str) -> str:
        """The characters that have no number, each once."""
        return "".join(sorted(set(normalized).difference(self._ids)))

    def encode(self, normalized: str) -> np.ndarray:
        try:
            return np.array([self._ids[character] for character in normalized], np.int32)
        except KeyError as error:
            raise InputError(f"{error} is not in the alphabet {self.characters!r:.200}.") from None

    def decode(self, ids: Iterable[int]) -> str:
        """The text of labels, or of a CTC decoder's result. Blanks and padding give nothing."""
        return " ".join("".join(self.characters[i] for i in ids if 0 <= i < self.blank).split())

    def _replacement(self, character: str) -> str:
        if character in self._ids:
            return character
        if character in _APOSTROPHES:
            return next((mark for mark in _APOSTROPHES[:3] if mark in self._ids), "")
        kind = unicodedata.category(character)
        if kind == "Cf" and character != _ZERO_WIDTH_SPACE:  # a soft hyphen, a direction mark
            return ""
        if kind[0] not in "LNM":
            return " "
        plain = unicodedata.normalize("NFKC", character)  # a ligature, a full-width letter
        forms = (plain, plain.lower(), plain.upper())
        return next((form for form in forms if not self.outside(form)), character)


def loses_a_sign(text: str, normalized: str) -> bool:
    """Whether normalising dropped a character that may stand for a word."""
    return any(map(_is_sign, set(unicodedata.normalize("NFC", text)).difference(normalized)))


@functools.cache
def _is_sign(character: str) -> bool:
    """Any symbol, and any character that this Python's Unicode tables cannot classify."""
    kind = unicodedata.category(character)
    is_spoken = unicodedata.normalize("NFKC", character) in _SPOKEN_PUNCTUATION
    return character not in _APOSTROPHES and (is_spoken or kind[0] == "S" or kind in ("Cn", "Co"))


def outputs_needed(normalized: str) -> int:
    """The fewest model outputs that CTC can align: a blank must part doubled characters."""
    return len(normalized) + sum(map(operator.eq, normalized, normalized[1:]))
