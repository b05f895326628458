"""Reads JSON Lines and JSON array manifests."""

import functools
from collections.abc import Iterator
from typing import Any

from kerasperf.data.json_items import as_object, read_objects
from kerasperf.data.speech.entries import Entry, find_fields, make_entry
from kerasperf.data.tables import Hints
from kerasperf.runtime.text_files import Text

_find_fields = functools.lru_cache(16)(find_fields)  # most items have the same keys


def read_json(text: Text, hints: Hints) -> Iterator[Entry]:
    for line, item in read_objects(text):
        where = f"{text.name}, line {line}"
        if hints.columns:
            hints.require(list(item), where)
        values = _values(item, hints)
        if "path" not in values and isinstance(values.get("files"), list):
            copies = [_values(as_object(copy, where), hints) for copy in values["files"]]
            originals = (copy for copy in copies if copy.get("speed") in (1, "1", "1.0"))
            values["path"] = next(originals, copies[0] if copies else {}).get("path")
        yield make_entry(text.name, line, values)


def _values(item: dict[str, Any], hints: Hints) -> dict[str, Any]:
    keys = tuple(item)
    found = {field: keys[at[0]] for field, at in _find_fields(keys, hints).items()}
    return {
        field: (key, item[key]) if field == "split" else item[key] for field, key in found.items()
    }
