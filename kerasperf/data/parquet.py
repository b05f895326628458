"""Reads a Parquet file a few rows at a time."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from kerasperf.runtime.errors import InputError, import_extra
from kerasperf.runtime.storage.paths import is_file, open_bytes

_BUFFER_BYTES = 2**20


def is_parquet(path: str) -> bool:
    try:
        if not is_file(path):  # a pipe would lose what is read here
            return False
        with open_bytes(path, buffering=8) as file:
            return file.read(5) == b"PAR1\x15"
    except OSError:
        return False


class Parquet:
    """An open file.

    Attributes:
        types: Arrow's type of each column.
    """

    def __init__(self, file: Any) -> None:
        self._file = file
        self.types = {field.name: field.type for field in file.schema_arrow}

    def rows(self, columns: Sequence[str], at_once: int) -> Iterator[dict[str, Any]]:
        for group in range(self._file.num_row_groups):  # or Arrow keeps those that it has read
            for batch in self._file.iter_batches(at_once, [group], columns, use_threads=False):
                yield from batch.to_pylist()

    def class_names(self) -> dict[str, list[str]]:
        """For each column of class numbers, the names that Hugging Face's `datasets` stored."""
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            features = json.loads(self._file.schema_arrow.metadata[b"huggingface"])["info"]
            return {
                column: list(map(str, feature["names"]))
                for column, feature in features["features"].items()
                if isinstance(feature, dict) and "names" in feature
            }
        return {}


@contextlib.contextmanager
def open_parquet(path: str) -> Iterator[Parquet]:
    arrow = import_extra("pyarrow", "parquet", "Reading Parquet")
    library = import_extra("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        with open_bytes(path) as file:
            yield Parquet(library.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False))
    except (arrow.ArrowException, UnicodeDecodeError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        raise InputError(f"{path} is damaged or cut short: {error!s:.200}") from None
