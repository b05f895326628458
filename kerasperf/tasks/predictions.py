"""What `predict` prints for inputs that are files."""

from collections.abc import Iterable, Iterator, Sequence

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import printable


def file_lines(results: Iterable[tuple[str, Sequence[str], str | None]]) -> Iterator[str]:
    """A tab-separated line for each path, its fields, and the error that kept it from being read.

    Raises:
        InputError: After the last line, if any file had an error.
    """
    unread = []
    for path, fields, error in results:
        if error is not None:
            unread.append(f"{path}: {error}")
            fields = ("", f"error: {error}")
        yield "\t".join(printable(field).replace("\n", "\\n") for field in (path, *fields))
    if unread:
        others = f" {len(unread) - 1} more could not be read." if len(unread) > 1 else ""
        raise InputError(f"{unread[0].rstrip('.')}.{others}")
