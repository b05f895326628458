"""Reads JSON Lines and JSON array manifests, an item at a time."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from kerasperf.data.speech.entries import Entry, find_fields, make_entry
from kerasperf.data.speech.text_files import MAX_LINE_CHARACTERS, checked
from kerasperf.runtime.errors import InputError

_BETWEEN_ITEMS = re.compile("(?:#|//).*|[\\s,\ufeff\x1a]*")  # a comment, or else spacing
_find_fields = functools.lru_cache(16)(find_fields)  # most items have the same keys


def read_json(text: TextIO, path: str) -> Iterator[Entry]:
    for line, item in _items(text, path):
        values = _values(item, f"{path}, line {line}")
        if "path" not in values and isinstance(values.get("files"), list):
            copies = [_values(copy, f"{path}, line {line}") for copy in values["files"]]
            originals = (copy for copy in copies if copy.get("speed") in (1, "1", "1.0"))
            values["path"] = next(originals, copies[0] if copies else {}).get("path")
        yield make_entry(path, line, values)


def _values(item: Any, where: str) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise InputError(f"{where}: expected a JSON object for a clip. Received: {item!r:.60}.")
    values = list(item.values())
    return {field: values[places[0]] for field, places in _find_fields(tuple(item)).items()}


def _items(text: TextIO, path: str) -> Iterator[tuple[int, Any]]:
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
            item, end = _decode(decoder, window, start, path, line)
            yield line, item
        line += window.count("\n", start, end)
        start = end
    if in_array:
        raise InputError(f"{path}, line {line}: the array has no closing ]. Is the file cut short?")


def _decode(
    decoder: json.JSONDecoder, window: str, start: int, path: str, line: int
) -> tuple[Any, int]:
    try:
        item, end = decoder.raw_decode(window, start)
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated")
        checked(window[start : None if is_cut else error.pos + 1], path, line)
        last = line + window.count("\n", start, error.pos)
        place = f"line {line}" if last == line else f"line {line} to line {last}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InputError(f"{path}, {place}: this is not valid JSON ({cause}).") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {line}: a value is nested too deep or too long.") from None
    checked(window[start:end], path, line)
    return item, end
