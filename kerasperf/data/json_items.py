"""Reads JSON Lines and JSON arrays, an item at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.text_files import MAX_LINE_CHARACTERS, Text

_BETWEEN_ITEMS = re.compile("(?:#|//).*|[\\s,\ufeff\x1a]*")  # a comment, or else spacing
_SKIPPED = r"(?:\s|(?:#|//)[^\r\n]*[\r\n])*"
# A table's title may begin with [, and a sentence with {.
_JSON = re.compile(rf"""{_SKIPPED}(\{{{_SKIPPED}["'}}]|\[{_SKIPPED}([{{\["\]]|$))""")


def is_json(text: Text) -> bool:
    return bool(_JSON.match(text.head))


def read_items(text: Text) -> Iterator[tuple[int, Any]]:
    """Yields the values of the file, or of the array that it holds, with their first lines."""
    decoder = json.JSONDecoder(strict=False)
    window, start, line, in_array = "", 0, 1, False
    while True:
        if len(window) - start <= MAX_LINE_CHARACTERS and (more := text.read(MAX_LINE_CHARACTERS)):
            window, start = window[start:] + more, 0
            continue
        if start == len(window):
            break
        end = _BETWEEN_ITEMS.match(window, start).end()  # type: ignore[union-attr]
        if end == start and window[start] == "[]"[in_array]:
            in_array, end = not in_array, start + 1
        elif end == start:
            item, end = _decode(decoder, window, start, text, line)
            yield line, item
        line += window.count("\n", start, end)
        start = end
    if in_array:
        raise InputError(
            f"{text.name}, line {line}: the array has no closing ]. Is the file cut short?"
        )


def read_objects(text: Text) -> Iterator[tuple[int, dict[str, Any]]]:
    """The same, where each must be an object."""
    for line, item in read_items(text):
        yield line, as_object(item, f"{text.name}, line {line}")


def as_object(item: Any, where: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise InputError(f"{where}: expected a JSON object. Received: {item!r:.60}.")
    return item


def _decode(
    decoder: json.JSONDecoder, window: str, start: int, text: Text, line: int
) -> tuple[Any, int]:
    try:
        item, end = decoder.raw_decode(window, start)
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated")
        text.checked(window[start : None if is_cut else error.pos + 1], line)
        last = line + window.count("\n", start, error.pos)
        place = f"line {line}" if last == line else f"line {line} to line {last}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InputError(f"{text.name}, {place}: this is not valid JSON ({cause}).") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{text.name}, line {line}: a value is nested too deep or too long."
        ) from None
    text.checked(window[start:end], line)
    return item, end
